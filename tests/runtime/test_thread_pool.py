"""Methods that run each instance on one CPU thread."""

import signal
import time
from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from workspace import SMALL_SWEEP_OPTIONS, make_method_source

import bench

BARRIER_SOURCE = "import threading\nBARRIER = threading.Barrier(2, timeout=30)"
SCORES = ["corruption", "severity", "sample", "prediction", "confidence"]


@pytest.fixture(autouse=True)
def two_threads(minimally_trained_models, monkeypatch):
    monkeypatch.setitem(SMALL_SWEEP_OPTIONS, "models", "lenet-bn")  # it declares its input size
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.parametrize(("state", "images"), [("episodic", 4), ("online", 8)])
def test_two_instances_run_at_once_on_a_thread_each(workspace, state, images):
    body = """
    for images in stream:
        BARRIER.wait()
        notes = {"threads": torch.get_num_threads(), "images": len(images)}
        yield bench.Prediction(model(images), notes={k: torch.full([len(images)], v) for k, v in notes.items()})
    """
    workspace.write_plugin(
        BARRIER_SOURCE, make_method_source("mine", body, decorator_arguments=f"state={state!r}, one_core=True")
    )
    rows = workspace.run_sweep("mine", severities="4,5", limit=16)
    assert set(rows.note_threads) == {1} and set(rows.note_images) == {images}
    assert torch.get_num_threads() == 2


@pytest.mark.parametrize("stream", ["reset", "continual", "timed"])
def test_sharding_a_batch_preserves_each_images_draws_and_position(workspace, stream):
    body = (
        "for images in stream:\n    yield model(images) + stream.draws(10) + stream.ids[:, None] % torch.arange(1, 11)"
    )
    workspace.write_plugin(
        *(
            make_method_source(f"m{one_core}", body, decorator_arguments=f"state='episodic', one_core={one_core}")
            for one_core in (True, False)
        )
    )
    sharded, unsharded = (workspace.run_sweep(name, limit=17, stream=stream)[SCORES] for name in ("mTrue", "mFalse"))
    assert_frame_equal(sharded, unsharded, atol=1e-5)


def test_a_concurrent_cell_has_the_same_rows_as_a_single_cell(tmp_path):
    options = {"methods": "ttt-online", "corruptions": "gaussian_noise", "limit": 24, "device": "cpu"}
    concurrent_rows = bench.run(**options, severities="3,4,5", results=tmp_path / "concurrent_rows")
    for severity in (4, 5):
        expected = bench.run(**options, severities=severity, results=tmp_path / str(severity))
        actual = concurrent_rows[concurrent_rows.severity == severity].reset_index(drop=True)
        assert_frame_equal(actual[SCORES], expected[SCORES], check_exact=True)


def test_the_callers_random_state_is_preserved(workspace):
    workspace.write_plugin(make_method_source("mine", decorator_arguments="one_core=True"))
    workspace.run_sweep("mine")
    initial_state = torch.get_rng_state()
    workspace.run_sweep("mine", severities="1,2,3,4")
    assert torch.equal(torch.get_rng_state(), initial_state)


@pytest.mark.parametrize("state", ["episodic", "online"])
def test_a_failure_affects_only_its_cell(workspace, state):
    body = "for images in stream:\n    assert images.quantile(0.6) == 0, 'too noisy'\n    yield model(images)"
    workspace.write_plugin(make_method_source("mine", body, decorator_arguments=f"state={state!r}, one_core=True"))
    with pytest.raises(bench.BenchError, match=r"1 cell of 2 failed.*too noisy"):
        workspace.run_sweep("mine", corruptions="gaussian_noise,clean")
    assert sorted(status for _, status in workspace.get_statuses()) == ["failed", "ok"]


@pytest.mark.parametrize("state", ["episodic", "online"])
def test_ctrl_c_stops_every_thread_at_its_next_step(workspace, state, monkeypatch):
    body = """
    for images in stream:
        open("started", "w").close()
        while True:
            bench.graphed(model)(images)
        yield
    """
    workspace.write_plugin(make_method_source("mine", body, decorator_arguments=f"state={state!r}, one_core=True"))
    workspace.run_sweep("natural")  # trains the model
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with workspace.start_run_process("mine", severities="4,5") as process:
        while not Path("started").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert "Finished cells are stored" in process.communicate()[1]
    assert "failed" not in dict(workspace.get_statuses()).values()
