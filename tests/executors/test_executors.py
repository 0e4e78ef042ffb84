"""Test real worker processes under each executor. Dask listens on the loopback address only."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import dask
import psutil
import pytest
from forking import ForkedProcess, fork_local_workers
from pandas.testing import assert_frame_equal

import bench
from bench.executors.dask_cluster import start_local_cluster
from bench.store.store import Store

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")


def get_fault_pids(trigger):
    return [int(path.suffix[1:]) for path in Path().glob(f"{trigger}.*")]


def has_exited(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("sweep_options", "executor_options"),
    [
        ("tent", {}),
        ("bn", {"executor": "dask"}),
        pytest.param("bn", {"executor": "slurm", "slurm": {"launcher": "local"}}, marks=posix_only),
    ],
    ids=["local", "dask", "submitit"],
    indirect=["sweep_options"],
)
def test_a_worker_killed_during_a_cell_changes_no_row(executor_options, sweep_options, serial_rows, capsys):
    Path("kill-worker").touch()
    assert_frame_equal(bench.run(**sweep_options, **executor_options, workers=2), serial_rows, check_exact=True)
    assert get_fault_pids("kill-worker") and capsys.readouterr().err.count("was lost") == 1
    assert all(result.run["hardware"].endswith("2 threads") for result in Store("results").read_results())


def test_a_running_dask_cluster_may_lose_its_own_worker(sweep_options, serial_rows, wait_until):
    Path("kill-supervisor").touch()
    with start_local_cluster(1) as cluster:
        rows = bench.run(**sweep_options, executor="dask", scheduler=cluster.scheduler_address)
        connections = []
        for process in psutil.Process(), *psutil.Process().children():
            with suppress(psutil.NoSuchProcess):  # Dask is replacing the killed worker
                connections += process.net_connections()
    assert_frame_equal(rows, serial_rows, check_exact=True)
    assert {entry.laddr.ip for entry in connections if entry.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    (orphan_pid,) = get_fault_pids("kill-supervisor")
    wait_until(lambda: has_exited(orphan_pid))


def test_the_error_names_an_unreachable_scheduler(sweep_options):
    with socket.socket() as unlistening_socket, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unlistening_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        with pytest.raises(bench.BenchError, match=f"Cannot reach a Dask scheduler at '{address}'"):
            bench.run(**sweep_options, executor="dask", scheduler=address)
    assert not list(Path("results/workers").iterdir())


def test_a_worker_that_exits_with_status_0_during_a_cell_is_replaced(sweep_options, capsys, monkeypatch):
    fork_local_workers(monkeypatch)
    Path("exit-zero").touch()
    assert len(bench.run(**sweep_options | {"methods": "faulty", "severities": 5}, workers=2)) == 48
    assert "exited with status 0" in capsys.readouterr().err


@pytest.mark.parametrize("executor", ["local", "dask"])
def test_a_key_mismatch_ends_the_run_and_fails_no_cell(executor, sweep_options, monkeypatch):
    def edit_plugin(*_):
        path = Path("my plugin/faulty.py")
        path.write_text(path.read_text().replace("/ 2", "/ 3"))

    if executor == "local":
        fork_local_workers(monkeypatch)
    monkeypatch.setattr("bench.sweep.check_source_models", edit_plugin)  # the stage after the keys are computed
    with pytest.raises(bench.BenchError, match=r"Worker 1 .* the method's code changed.*\n1 cell did not run"):
        bench.run(
            **sweep_options | {"methods": "faulty", "severities": 5},
            executor=executor,
            workers=1 + (executor == "local"),
        )
    assert [result.status for result in Store("results").read_results()] == ["missing"]


def test_a_cell_that_always_kills_its_worker_fails_alone(sweep_options, monkeypatch):
    fork_local_workers(monkeypatch)
    Path("always-crash").touch()
    with pytest.raises(bench.CellsFailed, match=r"1 cell of 2 .* lost 3 times\. Exit status 7\. last output"):
        bench.run(**sweep_options | {"methods": ["faulty", "bn"], "severities": 5}, workers=2)
    assert [result.status for result in Store("results").read_results()] == ["failed", "ok"]


def test_a_job_array_continues_after_a_failing_cell(sweep_options, serial_rows, fake_slurm, capsys):
    Path("raise").touch()
    with pytest.raises(bench.CellsFailed, match=r"1 cell of 4 .* ValueError: injected fault"):
        bench.run(**sweep_options, executor="slurm", workers=2, slurm={"partition": "short", "time": "0:30:00"})
    assert "Failed: faulty" in capsys.readouterr().err
    (script,) = [path.read_text() for path in fake_slurm.glob("*.sh")]
    for option in ("array=0-1%2", "partition=short", "time=0:30:00", "cpus-per-task=2"):
        assert f"#SBATCH --{option}\n" in script
    assert not list(Path("results/workers").iterdir())
    assert_frame_equal(bench.run(**sweep_options), serial_rows, check_exact=True)
    assert "1 to run, 3 cached" in capsys.readouterr().err


def test_the_error_of_sbatch_is_shown(sweep_options, fake_slurm):
    with pytest.raises(bench.BenchError, match="invalid partition specified: absent"):
        bench.run(**sweep_options, executor="slurm", slurm={"partition": "absent"})


def test_gpu_jobs_are_submitted_without_a_gpu_and_canceled_by_ctrl_c(sweep_options, fake_slurm, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("bench.executors.task_queue.TaskQueue.pop_tasks", raise_interrupt)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(KeyboardInterrupt):
        bench.run(**sweep_options | {"device": "cuda"}, executor="slurm", workers=2, slurm={"partition": "full"})
    (script,) = fake_slurm.glob("*.sh")
    assert "#SBATCH --gres=gpu:1\n" in script.read_text()
    assert {path.stem for path in fake_slurm.glob("*.cancelled")} == {f"{script.stem}_0", f"{script.stem}_1"}
    assert {result.cell.device for result in Store("results").read_results()} == {"cuda"}


@posix_only
@pytest.mark.parametrize("executor", ["local", "dask"])
def test_ctrl_c_stops_the_workers_and_keeps_finished_cells(executor, sweep_options, wait_until):
    def list_cell_files():
        return list(Path("results").glob("cells/*/*.parquet"))

    Path("hang").touch()
    source = f"import bench; bench.run(**{sweep_options!r}, workers=2, executor={executor!r})"
    with ForkedProcess("-c", source, is_group_leader=True) as coordinator:
        try:
            wait_until(
                lambda: coordinator.poll() is not None or (get_fault_pids("hang") and len(list_cell_files()) == 3)
            )
        finally:
            assert coordinator.poll() is None, coordinator.communicate()[1]
            os.killpg(coordinator.pid, signal.SIGINT)  # as a terminal does
        assert coordinator.communicate()[1].count("Traceback") == 1
    assert has_exited(*get_fault_pids("hang"))
    assert sorted(result.status for result in Store("results").read_results()) == ["missing", "ok", "ok", "ok"]


SCRIPT = """
import bench, torch
from dataclasses import dataclass
print("started")

@dataclass
class Blend:
    weight: float = 0.3
    def mix(self, first, second): return torch.lerp(first, second, self.weight)
    def dim(self, images): return images / 2

@bench.corruption("dim", severities=1)
def dim(image, severity, rng):
    return image * rng.random()

@bench.method("mine")
def adapt(model, stream, *, views: bench.Count = 2):
    for images in stream:
        yield Blend().mix(model(images), model(Blend().dim(images)))

options = dict(methods="mine", corruptions="dim", limit=20, device="cpu")
print(bench.run(**options, executor="dask").equals(bench.run(**options, results="serial")))
"""


def test_a_script_needs_no_main_guard_and_its_definitions_reach_the_workers(sweep_options):
    Path("script.py").write_text(SCRIPT)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.stdout.split() == ["started", "True"], process.stderr
