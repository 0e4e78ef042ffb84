"""Failure messages, --fail-fast, --pdb, and the early stop on NaN."""

import io
import re
from collections import deque
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from workspace import make_method_source

import bench
from bench.engine import scheduler
from bench.engine.logit_checks import CUDA_LAG_STEPS, LogitChecks
from bench.utils.errors import ContractError

LOOP = "for step, images in enumerate(stream):\n    "
COUNTED_LOOP = LOOP + "open('steps', 'a').write('.')\n    "
BREAKPOINT_BODY = LOOP + "breakpoint()\n    yield model(images)"
RAISING_BODY = LOOP + "marker = 40 + 2\n    yield model(images[:, :, :9])"


def type_commands(monkeypatch, *commands):
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(f"{command}\n" for command in commands)))


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_prints_the_users_frames_once_and_the_path_of_the_rest(workspace, workers):
    workspace.write_plugin(make_method_source("mine", RAISING_BODY))
    output = workspace.invoke_run("mine", seeds="0,1", workers=workers).stderr
    assert output.count("Failed: mine") == 2 and output.count("yield model(images[:, :, :9])") == 1
    assert "driver.py" not in output and "linear.py" not in output
    full_traceback = Path(re.search("The full traceback is in (.*)", output)[1]).read_text()
    assert "driver.py" in full_traceback and "linear.py" in full_traceback


def test_fail_fast_stops_at_the_first_failure(workspace):
    workspace.write_plugin(make_method_source("mine", RAISING_BODY))
    with pytest.raises(bench.CellsFailed, match="--fail-fast stopped the run"):
        workspace.run_sweep("natural,mine,bn", fail_fast=True)
    assert workspace.get_statuses() == [("natural", "ok"), ("mine", "failed"), ("bn", "missing")]


def test_fail_fast_stops_the_workers(workspace):
    slow_method = make_method_source("slow", LOOP + "__import__('time').sleep(600)\n    yield model(images)")
    workspace.write_plugin(make_method_source("mine", RAISING_BODY), slow_method)
    with pytest.raises(bench.CellsFailed, match="--fail-fast stopped the run"):
        workspace.run_sweep("mine,slow", fail_fast=True, workers=2)
    assert workspace.get_statuses() == [("mine", "failed"), ("slow", "missing")]


def test_fail_fast_stops_the_cells_on_other_threads(workspace, monkeypatch):
    monkeypatch.setattr(scheduler, "uses_single_thread", lambda method, model, device: True)
    monkeypatch.setattr(scheduler, "get_usable_core_count", lambda: 2)
    body = "is_faulty = next(counter) == 0\n" + LOOP + "time.sleep(0.1)\n    yield None if is_faulty else model(images)"
    workspace.write_plugin("import time\ncounter = iter(range(9))", make_method_source("mine", body))
    with pytest.raises(bench.CellsFailed):
        workspace.run_sweep("mine", seeds="0,1", limit=1000, batch_size=1, fail_fast=True)
    assert sorted(workspace.get_statuses()) == [("mine", "failed"), ("mine", "missing")]


@pytest.mark.parametrize(
    "body",
    [
        RAISING_BODY,
        LOOP + "marker = 42\n    yield model(images) * torch.nan",
        "optimizer = bench.optimizers.make_optimizer('adam', [*model.parameters()], 0.1)\n"  # restarts on plain PyTorch
        + LOOP
        + "bench.optimizers.descend(optimizer, model(images).sum())\n    marker = 42\n    yield 1 / 0",
    ],
    ids=["library-error", "nan", "restart"],
)
def test_pdb_opens_once_in_the_methods_frame_and_continues_with_the_next_cell(workspace, monkeypatch, capsys, body):
    workspace.write_plugin("import bench.optimizers", make_method_source("mine", body))
    type_commands(monkeypatch, "p 'marker', marker, len(images)", "continue")
    with pytest.raises(bench.CellsFailed):
        workspace.run_sweep("mine,natural", pdb=True, workers=2)
    assert capsys.readouterr().out.count("('marker', 42, 8)") == 1
    assert workspace.get_statuses() == [("mine", "failed"), ("natural", "ok")]


def test_quitting_pdb_ends_the_run(workspace, monkeypatch):
    workspace.write_plugin(make_method_source("mine", RAISING_BODY))
    type_commands(monkeypatch, "quit")
    with pytest.raises(bench.BenchError, match="The debugger was quit"):
        workspace.run_sweep("mine,natural", pdb=True)
    assert workspace.get_statuses() == [("mine", "failed"), ("natural", "missing")]


def test_quitting_at_a_breakpoint_ends_the_run_without_a_failure(workspace):
    workspace.write_plugin(make_method_source("mine", BREAKPOINT_BODY))
    with workspace.start_run_process("mine", seeds="0,1", workers=1, input="quit\ny\n") as process:
        assert "The debugger was quit" in process.communicate()[1] and process.returncode == 1
    assert workspace.get_statuses() == [("mine", "missing")] * 2


def test_a_breakpoint_in_a_worker_ends_the_run_without_a_failure(workspace):
    workspace.write_plugin(make_method_source("mine", BREAKPOINT_BODY))
    result = workspace.invoke_run("mine", seeds="0,1", workers=2)
    assert "Add --pdb" in result.stderr and result.exit_code == 1
    assert workspace.get_statuses() == [("mine", "missing")] * 2


@pytest.mark.parametrize("options", [{}, {"protocol": "multi-pass"}, {"stream": "episodic"}])
def test_nan_stops_the_cell_in_the_same_step(workspace, options):
    body = COUNTED_LOOP + "yield model(images) * (torch.nan if os.path.getsize('steps') > 2 else 1)"
    workspace.write_plugin(make_method_source("mine", body))
    with pytest.raises(bench.CellsFailed, match=r"non-finite logits .* at step 2\."):
        workspace.run_sweep("mine", batch_size=2, **options)
    assert Path("steps").read_text() == "..."


def test_nan_on_cuda_is_reported_with_its_own_step_after_a_fixed_lag(monkeypatch):
    class FakeCudaTensor(torch.Tensor):
        device = torch.device("cuda")

    event = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda: event))
    checks, batches = LogitChecks(), deque(torch.tensor([0, torch.nan, *[0] * 9]).as_subclass(FakeCudaTensor))
    for step in range(1 + CUDA_LAG_STEPS):
        checks.check_finite(batches.popleft(), step)
    with pytest.raises(ContractError, match=r"at step 1\."):
        checks.check_finite(batches.popleft(), 1 + CUDA_LAG_STEPS)


def test_a_note_for_a_whole_batch_is_stored_on_each_of_its_rows(workspace):
    notes = "{'rate': step / 2 if step else 0, 'count': torch.tensor(len(images)), 'mean': images.numpy().max() * 0}"
    workspace.write_plugin(make_method_source("mine", LOOP + f"yield bench.Prediction(model(images), notes={notes})"))
    rows = workspace.run_sweep("mine")
    assert rows.note_rate.tolist() == [0] * 8 + [0.5] * 8 + [1] * 4
    assert rows.note_count.tolist() == [8] * 16 + [4] * 4 and rows.note_mean.tolist() == [0] * 20
