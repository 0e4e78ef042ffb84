"""On a CUDA device, graphs, kernels and concurrent cells do not change the results."""

import numpy as np
import pytest
import torch
from support import CLASSIFICATION_METHODS

import bench
from bench.api.declarations import read_builtin_declarations
from bench.runtime import cuda_graphs
from bench.store.store import Store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
OPTIONS = {"corruptions": "gaussian_noise", "limit": 105, "batch_size": 20}
METHODS = [name for name in CLASSIFICATION_METHODS if read_builtin_declarations()[name].get("recipe", "jt") == "jt"]


def assert_no_fallback(results_directory):
    """A restart on plain PyTorch would hide a broken fast path from the comparison."""
    assert {result.run.get("fallback_reason") for result in Store(results_directory).read_results()} == {None}


@pytest.mark.parametrize("method", METHODS)
def test_concurrent_graphs_match_one_eager_cell(method, one_epoch_models, tmp_path, monkeypatch):
    concurrent_rows = bench.run(methods=method, severities="3-5", device="cuda", results=tmp_path / "graphs", **OPTIONS)
    assert_no_fallback(tmp_path / "graphs")
    monkeypatch.setattr("bench.runtime.cuda_graphs.MAX_GRAPHS", 0)
    eager_rows = bench.run(methods=method, severities=5, device="cuda", results=tmp_path / "plain", **OPTIONS)
    # Some of cuDNN's kernels sum in a nondeterministic order.
    assert (
        np.abs(
            concurrent_rows[concurrent_rows.severity == 5].confidence.to_numpy() - eager_rows.confidence.to_numpy()
        ).mean()
        < 2e-3
    )


@pytest.mark.parametrize("method", ["natural", "bn", "tent", "ttt", "ttt-online", "ttcp", "tesla"])
def test_cuda_matches_the_cpu(method, one_epoch_models, tmp_path):
    cpu, cuda = (
        bench.run(methods=method, severities=5, device=device, results=tmp_path, **OPTIONS)
        for device in ("cpu", "cuda")
    )
    assert_no_fallback(tmp_path)
    assert (cpu.prediction == cuda.prediction).mean() >= 0.98


def test_online_cells_share_the_device(one_epoch_models, tmp_path):
    bench.run(methods="tent", severities="1-5", device="cuda", results=tmp_path, **OPTIONS)
    assert {result.run["side_by_side"] for result in Store(tmp_path).read_results()} == {5}


def test_a_step_that_synchronizes_runs_without_a_graph():
    step = bench.graphed(lambda values: values[values > 0].sum())
    assert [step(torch.tensor([-1.0, n], device="cuda")).item() for n in range(5)] == [0, 1, 2, 3, 4]


def test_cells_restart_after_an_invalidated_capture(one_epoch_models, tmp_path, monkeypatch):
    capture_step = cuda_graphs._capture_step
    monkeypatch.setattr(
        cuda_graphs, "_capture_step", lambda step, inputs: capture_step(lambda *x: x[0].sum().item(), inputs)
    )
    actual = bench.run(methods="tent", severities="4,5", device="cuda", results=tmp_path / "restarted", **OPTIONS)
    assert {result.run["execution_path"] for result in Store(tmp_path / "restarted").read_results()} == {"plain"}
    monkeypatch.undo()
    expected = bench.run(methods="tent", severities="4,5", device="cuda", results=tmp_path / "fast", **OPTIONS)
    assert_no_fallback(tmp_path / "fast")
    assert (actual.prediction == expected.prediction).mean() >= 0.98
