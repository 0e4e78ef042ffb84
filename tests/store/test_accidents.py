"""Test that an interruption or a damaged file loses only unfinished cells, and never gives a wrong number."""

import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from workspace import make_method_source

import bench

SIGNALING_METHOD = """
    for images in stream:
        yield model(images)
        if signal_number := os.environ.get("SIGNAL"):
            os.kill(os.getpid(), int(signal_number))
"""
# Neither run's cell ends until both runs are inside it.
BARRIER_METHOD = """
    import time
    os.makedirs(f"inside/{os.getpid()}")
    while len(os.listdir("inside")) < 2:
        time.sleep(0.01)
    yield from map(model, stream)
"""


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_an_interrupted_run_keeps_its_finished_cells_and_resumes(workspace, name, monkeypatch):
    workspace.write_plugin(make_method_source("mine", SIGNALING_METHOD))
    with monkeypatch.context() as patch:
        patch.setenv("SIGNAL", str(getattr(signal, name).value))
        with workspace.start_run_process("natural,mine,tent") as process:
            _, messages = process.communicate()
    assert process.returncode != 0 and "Traceback" not in messages
    assert name == "SIGKILL" or "Finished cells are stored" in messages
    assert workspace.get_statuses() == [("natural", "ok"), ("mine", "missing"), ("tent", "missing")]
    assert "missing" in workspace.invoke_cli("report").stdout
    assert workspace.run_and_list_computed("natural,mine,tent") == ["mine", "tent"]
    assert bench.load().equals(workspace.run_sweep("natural,mine,tent", results="uninterrupted"))


def test_two_runs_may_write_one_cell_at_once(workspace):
    workspace.write_plugin(make_method_source("mine", BARRIER_METHOD))
    with workspace.start_run_process("natural,mine,bn") as first, workspace.start_run_process("mine,tent,bn") as second:
        messages = [run.communicate()[1] for run in (first, second)]
    assert first.returncode == second.returncode == 0, messages
    assert sorted(workspace.get_statuses()) == [(name, "ok") for name in ("bn", "mine", "natural", "tent")]
    assert workspace.run_and_list_computed("natural,mine,bn,tent") == []


def test_a_full_disk_stops_the_run_and_leaves_no_partial_file(workspace, monkeypatch):
    def fsync(_):
        if list(Path("results").glob("cells/tent/.*")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        result = workspace.invoke_run("natural,tent,bn")
    assert result.exit_code == 1 and "No space left on device. Free disk space" in result.stderr
    assert not list(Path("results/cells/tent").iterdir())
    assert workspace.run_and_list_computed("natural,tent,bn") == ["bn", "tent"]


def test_a_store_that_cannot_be_written_is_refused_before_any_work(workspace):
    workspace.write_plugin(make_method_source("mine", "os.mkdir('ran')\nyield from map(model, stream)"))
    with pytest.raises(bench.BenchError, match="Cannot write in"):
        workspace.run_sweep("mine", results="mine.py")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "damage",
    [
        lambda content, other_content: b"",
        lambda content, other_content: content[: len(content) // 2],
        lambda content, other_content: content[:300] + bytes(600) + content[900:],
        lambda content, other_content: other_content,
    ],
    ids=["empty", "truncated", "zeroed", "another cell's"],
)
def test_only_a_damaged_cell_is_computed_again(workspace, damage):
    rows = workspace.run_sweep("natural,tent")
    other_path, path = (result.path for result in workspace.store.read_results())
    path.write_bytes(damage(path.read_bytes(), other_path.read_bytes()))
    assert workspace.run_and_list_computed("natural,tent") == ["tent"]
    assert bench.load().equals(rows)


def test_no_flipped_bit_gives_other_rows_or_metrics(workspace):
    workspace.run_sweep("tent")
    (expected,) = workspace.store.read_results()
    content, rows, detected_count = expected.path.read_bytes(), expected.read_rows(), 0
    for bit in np.random.default_rng(0).choice(8 * len(content), 400):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        expected.path.write_bytes(damaged)
        result = workspace.store.read_result(expected.cell)
        assert result.status == "missing" or result.metrics == expected.metrics
        if workspace.store.is_cached(expected.cell):
            np.testing.assert_equal(result.read_rows(), rows)
        else:
            detected_count += 1
    assert detected_count > 100


def test_a_damaged_record_of_a_run_and_stray_files_lose_no_cell(workspace, capsys):
    rows = workspace.run_sweep("natural,tent")
    (record,), (path, _) = Path("results/runs").iterdir(), workspace.get_file_signatures()
    record.write_text(record.read_text()[:50])
    shutil.copy(path, path.with_stem(path.stem + " copy"))
    for stray_name in (".0123.part", "._resource-fork.parquet", ".DS_Store"):
        path.with_name(stray_name).write_bytes(b"PAR1")
    assert bench.load().equals(rows) and f"{record} is damaged" in capsys.readouterr().err


def test_predictions_are_stored_though_a_metric_crashes(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bench.store.metrics.compute_calibration_bins", lambda _: 1 / 0)
        assert len(workspace.run_sweep("natural")) == 20
    (result,) = workspace.store.read_results()
    assert "ece" not in result.metrics and 0 < result.get_metric("ece") < 100
