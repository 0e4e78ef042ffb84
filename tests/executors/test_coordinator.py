"""Test the coordinator, the task queue and the worker loop without starting worker processes."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from workspace import NETWORK_SOURCE

import bench
from bench.api.method import METHODS
from bench.config.sweep_config import build_sweep_config
from bench.corruptions.registry import bind_corruption, unregister_corruptions
from bench.executors import slurm, worker_devices
from bench.executors.coordinator import split_into_tasks
from bench.executors.task_queue import MAX_ATTEMPTS, Task, TaskQueue
from bench.executors.worker import WorkerSpec, supervise_worker
from bench.executors.worker_payload import WorkerPayload, pack_definitions
from bench.store.store import Store
from bench.sweep import plan_sweep

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def build_jobs(**options):
    plan = plan_sweep(build_sweep_config(**options))
    return [plan.build_job(spec) for spec in plan.cell_specs]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheduler": "tcp://127.0.0.1:1"}, "Add --executor dask"),
        ({"slurm": "time=5"}, "Add --executor slurm"),
        ({"workers": 5000}, "at most 1,000"),
        ({"executor": "slurm"}, "no sbatch"),
        ({"executor": "slurm", "slurm": "launcher=locl"}, "Did you mean 'local'"),
        ({"executor": "slurm", "slurm": "array=0-9"}, "sets sbatch's array itself"),
        ({"executor": "slurm", "slurm": "--time=5"}, "without its dashes"),
        ({"executor": "slurm", "slurm": {"comment": "two\nlines"}}, "one line"),
        ({"executor": "slurm", "slurm": "launcher=local", "device": "cuda:0,cuda:1"}, "accepts cpu, cuda or mps"),
    ],
)
def test_invalid_executor_options_are_rejected_first(options, message, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(bench.BenchError, match=message):
        bench.run(**options, results=tmp_path / "results")
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("executor", ["dask", "slurm"])
def test_a_missing_extra_is_named(executor, monkeypatch):
    monkeypatch.setattr(worker_devices, "find_spec", lambda _: None)
    with pytest.raises(bench.BenchError, match=rf"pip install 'ttabench\[{executor}\]'"):
        bench.run(executor=executor)


def test_each_gpu_is_selected_once(monkeypatch):
    def get_indices(**options):
        return [device.index for device in worker_devices.resolve_devices(build_sweep_config(**options)).workers]

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert get_indices(device="cuda:0,cuda:2") == [0, 2]
    assert get_indices(device="cuda,cuda:0") == [0]
    with pytest.raises(bench.BenchError, match="too few for 3 devices"):
        get_indices(device="cuda:0,cuda:1,cuda:2", workers=2)
    with pytest.raises(bench.BenchError, match="mixes device types"):
        get_indices(device="cpu,cuda")


def test_gpus_of_slurm_jobs_and_the_device_imply_each_other():
    assert worker_devices.resolve_devices(
        build_sweep_config(executor="slurm", slurm=["launcher=local", "gpus=a100:1"])
    ).workers == (CUDA,)
    assert "gres" not in slurm.build_sbatch_options({"gpus-per-node": "1"}, CUDA)
    assert slurm.build_sbatch_options({"gres": "scratch:9"}, CUDA)["gres"] == "scratch:9,gpu:1"
    assert slurm.build_sbatch_options({"job-name": "x", "exclusive": ""}, CPU).items() >= {
        ("job_name", "x"),
        ("exclusive", True),
    }


def test_a_gpu_gets_whole_groups_of_online_cells(one_epoch_models):
    def get_task_sizes(device, worker_count):
        return [task.stop - task.start for task in split_into_tasks(jobs, device, worker_count)]

    jobs = build_jobs(methods="tent,natural", corruptions="gaussian_noise", limit=8)
    assert get_task_sizes(CUDA, 2) == [5, 1, 1, 1, 1, 1]
    assert get_task_sizes(CUDA, 4) == [3, 2, 1, 1, 1, 1, 1]
    assert get_task_sizes(CPU, 2) == [1] * 10


@given(st.integers(0, 50), st.integers(1, 20))
def test_every_cell_of_a_task_gets_every_attempt_and_runs_alone_in_the_last(start, size):
    tasks = [Task(MAX_ATTEMPTS, start, start + size)]
    for _ in range(MAX_ATTEMPTS):
        assert [cell for task in tasks for cell in range(task.start, task.stop)] == list(range(start, start + size))
        last_tasks, tasks = tasks, [retry for task in tasks for retry in task.create_retries()]
    assert not tasks and len(last_tasks) == size


def test_each_task_is_claimed_by_one_worker(tmp_path):
    queue, tasks = TaskQueue(tmp_path), [Task(MAX_ATTEMPTS, cell, cell + 1) for cell in range(300)]
    queue.open()
    queue.add_tasks(tasks)
    with ThreadPoolExecutor(6) as threads:
        claims = threads.map(lambda worker_id: list(queue.claim_tasks(worker_id)), range(6))
    assert sorted(task for claimed in claims for task in claimed) == queue.pop_tasks("done") == tasks


def test_workers_are_assigned_to_the_gpus_round_robin(sweep_options, monkeypatch):
    device_names = {}

    def fail_to_start(spec):
        device_names[spec.worker_id] = spec.device_name
        return "No such GPU."

    devices = worker_devices.SweepDevices((torch.device("cuda:0"), torch.device("cuda:2")), CPU)
    monkeypatch.setattr("bench.sweep.resolve_devices", lambda _: devices)
    monkeypatch.setattr("bench.executors.coordinator.supervise_worker", fail_to_start)
    with pytest.raises(bench.BenchError, match="do not start"):
        bench.run(**sweep_options, workers=3)
    assert [device_names[worker_id] for worker_id in (1, 2, 3)] == ["cuda:0", "cuda:2", "cuda:0"]


def prepare_worker(options, task):
    """Return the payload of the sweep `options` after a round trip through pickle, and a queue with only `task`."""
    plan, queue = plan_sweep(build_sweep_config(**options)), TaskQueue(Path("queue"))
    payload = WorkerPayload(plan.builder.config, [(spec, plan.build_job(spec).cell) for spec in plan.cell_specs], [])
    queue.open()
    queue.add_tasks([task])
    return pickle.loads(pickle.dumps(payload)), queue


def test_a_worker_builds_only_the_jobs_that_it_claims(workspace):
    second_model = workspace.write_file("second.py", NETWORK_SOURCE.replace("seed(0)", "seed(1)"))
    options = workspace.build_options("bn", models="second.py:tiny,network.py:tiny")
    payload, queue = prepare_worker(options, Task(MAX_ATTEMPTS, 1, 2))
    second_model.unlink()
    payload.process_tasks(queue, 1, "cpu")
    assert [workspace.store.is_cached(cell) for _, cell in payload.cells] == [False, True]


@pytest.mark.parametrize(("filename", "edit"), [("faulty.py", ("/ 2", "/ 3")), ("fault_injection.py", ("600", "700"))])
def test_a_worker_rejects_code_that_was_edited_after_planning(sweep_options, filename, edit):
    payload, queue = prepare_worker(sweep_options, Task(MAX_ATTEMPTS, 3, 4))
    path = Path("my plugin", filename)
    path.write_text(path.read_text().replace(*edit))
    with pytest.raises(bench.BenchError, match="differs from the plan: the method's code changed"):
        payload.process_tasks(queue, 1, "cpu")
    assert "the method's code changed" in queue.error_path.read_text() and not Path("results/cells").exists()


def test_a_method_that_cannot_be_sent_is_rejected_first(sweep_options):
    lock = threading.Lock()

    @bench.method("locked")
    def adapt(model, stream):
        with lock:
            yield from map(model, stream)

    try:
        with pytest.raises(bench.BenchError, match=r"'locked' cannot be sent .* pass that as a plugin"):
            bench.run(**sweep_options | {"methods": "locked"}, workers=2)
    finally:
        del METHODS["locked"]
    assert not Path("results").exists()


def test_workers_that_never_start_end_the_run_and_fail_no_cell(sweep_options, monkeypatch):
    monkeypatch.setattr("bench.executors.coordinator.supervise_worker", lambda _: "No such GPU.")
    with pytest.raises(bench.BenchError, match=r"do not start\. No such GPU\. .*\n4 cells did not run"):
        bench.run(**sweep_options, workers=2)
    assert {result.status for result in Store("results").read_results()} == {"missing"}


def test_a_worker_reports_an_inaccessible_store(tmp_path):
    assert "Put --results on a shared file system" in supervise_worker(
        WorkerSpec(TaskQueue(tmp_path / "absent"), 1, "cpu")
    )


def test_a_corruption_of_the_calling_script_stays_geometric_in_a_worker(workspace):
    bench.corruption("mirror", severities=2, geometric=True)(lambda image, severity, rng: image[:, ::-1])
    definitions = pack_definitions(build_sweep_config(methods="natural", corruptions="mirror"))
    unregister_corruptions(lambda module_name: module_name == __name__)
    try:
        for definition in definitions:
            pickle.loads(definition)()
        corruption = bind_corruption("mirror", 2, "cifar")
    finally:
        unregister_corruptions(lambda module_name: module_name == __name__)
    assert (corruption.is_geometric, corruption.severity_count) == (True, 2)
