"""Test the estimate of a sweep's remaining time."""

from dataclasses import replace
from pathlib import Path

import pytest
from workspace import make_method_source

from bench.config.sweep_config import build_sweep_config
from bench.planning.time_estimate import TimeEstimate
from bench.store.result import Result
from bench.sweep import plan_sweep

LOGGING_METHOD = """
    with open("order.txt", "a") as file:
        file.write("{}")
    yield from map(model, stream)
"""


@pytest.fixture
def jobs(workspace):
    """Three cells of natural and then three of bn, each with 20 images."""
    plan = plan_sweep(build_sweep_config(**workspace.build_options("natural,bn", seeds="0,1,2")))
    return [plan.build_job(spec) for spec in plan.cell_specs]


def test_each_method_is_extrapolated_from_its_own_cells(jobs):
    estimate = TimeEstimate(jobs, [])
    assert estimate.format_remaining() == ""
    estimate.finish_cell(jobs[0].cell, 2)
    assert estimate.format_remaining() == "at least 0:00:04"
    estimate.finish_cell(jobs[3].cell, 600)
    assert estimate.format_remaining() == "about 0:20:04"
    estimate.worker_count = 2
    assert estimate.format_remaining() == "about 0:10:02"
    estimate.finish_cell(jobs[4].cell)  # a failure has no time
    assert estimate.format_remaining() == "about 0:05:02"


def test_the_running_cell_measures_its_method(jobs, monkeypatch):
    monkeypatch.setattr("bench.planning.time_estimate.time.monotonic", lambda: now)
    now = 100
    estimate = TimeEstimate(jobs[:3], [])
    now = 110
    estimate.add_samples(5)
    assert estimate.format_remaining() == "about 0:01:50"


def test_local_stored_cells_apply_until_the_sweep_has_its_own(jobs):
    history = [
        Result(replace(jobs[0].cell, n=10), "ok", "", run={"seconds": 1}),
        Result(replace(jobs[3].cell, overrides={"prior": 1}), "ok", "", run={"seconds": 60}),
        Result(jobs[3].cell, "ok", "", run={"seconds": 9999}, is_local=False),
    ]
    estimate = TimeEstimate(jobs, history)
    assert estimate.format_remaining() == "about 0:03:06"
    estimate.finish_cell(jobs[3].cell, 10)
    assert estimate.format_remaining() == "about 0:00:26"


def test_one_cell_of_each_unmeasured_method_runs_first(workspace, capsys, monkeypatch):
    monkeypatch.setattr("bench.utils.console.LOG_INTERVAL_SECONDS", -1)
    workspace.write_plugin(*(make_method_source(name, LOGGING_METHOD.format(name)) for name in "ab"))
    assert workspace.run_sweep("a,b", seeds="0,1,2").method.is_monotonic_increasing
    messages = capsys.readouterr().err
    assert Path("order.txt").read_text() == "abaabb"
    assert "Judging" not in messages and "Running 6 cells: 13%, at least 0:" in messages
    assert "Running 6 cells: 40%, about 0:" in messages
    workspace.run_sweep("a,b", seeds="3,4")
    assert Path("order.txt").read_text() == "abaabb" + "aabb"
    assert "Judging by the stored cells of the same methods, this takes about 0:" in capsys.readouterr().err
