"""Cells share the frozen model's outputs without a change in their rows or in their reported cost."""

import pytest
import torch
from method_runner import build_small_model, draw_uniform
from pandas.testing import assert_frame_equal
from torch import nn

import bench
from bench.engine.frozen_outputs import FrozenOutputCache, can_share_outputs
from bench.models import outputs
from bench.models.model import provide_outputs
from bench.store.store import Store

OPTIONS = {"corruptions": "clean,gaussian_noise", "severities": 3, "limit": 30, "batch_size": 8, "device": "cpu"}


@pytest.fixture
def run_sweep(minimally_trained_models, tmp_path, monkeypatch):
    """A function that returns a sweep's rows, its `run` metadata, and the number of images in its forward passes."""
    image_counts, run_layers = [], outputs.run_layers
    monkeypatch.setattr(outputs, "run_layers", lambda *args: image_counts.append(len(args[1])) or run_layers(*args))

    def run(name, **options):
        image_counts.clear()
        rows = bench.run(results=tmp_path / name, **OPTIONS | options)
        runs = [result.run for result in Store(tmp_path / name).read_results()]
        return (
            rows.drop(columns="key"),
            runs,
            sum(count for count in image_counts if count in (8, 6)),
        )  # the batches of 30 images

    return run


def test_rows_are_equal_with_and_without_the_cache(run_sweep, monkeypatch):
    options = {"methods": "natural,lame,t3a", "seeds": [0, 1], "stream": "reset,mixed"}
    actual, runs, image_count = run_sweep("shared", **options)
    probe_count = 6 * 2 * 30  # each mixed cell measures its clean accuracy twice
    assert image_count == probe_count + 3 * 30  # the clean images, and each seed's noise
    assert sum(run.get("saved_seconds", 0) > 1e-9 for run in runs) == len(runs) - 3
    assert all(run["seconds"] > run.get("saved_seconds", 0) for run in runs)
    monkeypatch.setattr(FrozenOutputCache, "add_entry", lambda *_: None)
    expected, _, image_count = run_sweep("separate", **options)
    assert image_count == probe_count + len(expected)
    assert_frame_equal(actual, expected, check_exact=True)


def test_outputs_are_those_of_the_streams_own_batches(run_sweep, monkeypatch):
    options = {"methods": "natural,t3a", "stream": "mixed"}
    actual, *_ = run_sweep("shared", **options)
    monkeypatch.setattr("bench.engine.frozen_outputs.MAX_CACHE_BYTES", 0)
    expected, runs, _ = run_sweep("direct", **options)
    assert not any("saved_seconds" in run for run in runs)
    assert_frame_equal(actual, expected, atol=1e-5)


def test_changing_a_frozen_model_fails_the_cell(run_sweep):
    @bench.method("not-frozen", frozen=True)
    def adapt(model, stream):
        model.head.bias.data.add_(1)
        yield from map(model, stream)

    with pytest.raises(bench.BenchError, match="declares frozen=True, but it changed its model"):
        run_sweep("changed", methods="not-frozen")


def test_only_the_unmodified_batch_without_gradients_has_known_outputs():
    model, images, logits = build_small_model(), draw_uniform(2, 3, 16, 16), torch.ones(2, 10)
    with provide_outputs(images, logits, logits):
        assert model(images).requires_grad
        with torch.no_grad():
            assert torch.equal(model(images), logits)
            assert not torch.equal(model(images.flip(3)), logits)
            assert not torch.equal(model(images.mul_(0.5)), logits)


def test_a_model_whose_images_can_interact_is_not_shared():
    class Centering(nn.Module):
        def forward(self, x):
            return x - x.mean(0)

    model, images = build_small_model(rotation=0), range(10)
    assert can_share_outputs(model, images, 10)
    for layer in Centering(), nn.BatchNorm2d(64, track_running_stats=False):
        model.network.relu = layer.eval()
        assert not can_share_outputs(model, images, 10)
