"""Compare the online methods with reference implementations, on the same weights and images.

For each method, online_reference.json holds the reference's accuracy per seed, and its predictions and mean
confidence with the views of `fix_views`. The documentation of the methods names the implementations.
"""

import json
from importlib import import_module
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from support import compute_accuracy
from torch import nn

import bench

REFERENCE = json.loads(Path(__file__).with_name("online_reference.json").read_text())
STOCHASTIC_METHODS = [name for name, reference in REFERENCE.items() if len(reference["accuracies"]) > 1]
HYPERPARAMETERS = {
    "eata": {"source_images": 200},
    "santa": {"source_images": 200},
    "rmt": {"source_images": 200, "warmup": 100},
    "rdumb": {"reset_every": 5},
    "memo": {"test_share": 0.1, "lr": 0.0095, "fill": 0},
    "tta": {"test_share": 0.1, "fill": 0},
}
# RMT amplifies rounding: the reference keeps 97.8% of its predictions when only the memory layout changes.
# NOTE's reservoir stays random.
MIN_AGREEMENT = {"rmt": 0.96, "note": 0.97}


def flip_horizontally(images, *_, **__):
    return images.flip(-1)


def make_rolled_views(images, count):
    return torch.stack([images.roll((view % 5 - 2, view // 5 - 3), (-2, -1)) for view in range(count)], 1)


def seed_linear_layers(monkeypatch):
    """Make a new projection head's weights independent of earlier random draws."""
    reset = nn.Linear.reset_parameters
    monkeypatch.setattr(
        nn.Linear, "reset_parameters", lambda layer: (torch.manual_seed(layer.in_features), reset(layer))
    )


def fix_views(monkeypatch):
    for name in ("rotta", "rmt", "santa", "shared.weighted_self_training"):
        monkeypatch.setattr(import_module(f"bench.methods.{name}"), "make_cotta_view", flip_horizontally)
    deyo, views = import_module("bench.methods.deyo"), import_module("bench.methods.shared.views")
    shuffle, reversed_draws = deyo.shuffle_tiles, -torch.arange(16.0).view(4, 4)
    monkeypatch.setattr(deyo, "shuffle_tiles", lambda images, draws: shuffle(images, reversed_draws.expand_as(draws)))
    monkeypatch.setattr(
        views.AugMixViews, "__call__", lambda _, images, draws: make_rolled_views(images, draws.shape[1])
    )
    seed_linear_layers(monkeypatch)


@pytest.fixture
def run_method(oracle_data, checkpoints, tmp_path):
    return lambda method: bench.run(
        methods=method,
        datasets="cifar10-c",
        models=checkpoints / "cifar10-resnet20.safetensors",
        corruptions="gaussian_noise",
        severities=5,
        limit=len(REFERENCE[method]["predictions"]),
        batch_size=50,
        order="file",
        set={method: HYPERPARAMETERS.get(method, {})},
        data_dir=oracle_data,
        results=tmp_path,
        device="cpu",
    )


def assert_accuracy_within_seed_spread(rows, method):
    accuracies = REFERENCE[method]["accuracies"]
    assert compute_accuracy(rows) == pytest.approx(fmean(accuracies), abs=max(3 * stdev(accuracies), 0.3))


@pytest.mark.parametrize("method", REFERENCE)
def test_predictions_match_with_fixed_views(method, run_method, monkeypatch):
    fix_views(monkeypatch)
    rows, reference = run_method(method), REFERENCE[method]
    assert (rows.prediction == list(map(int, reference["predictions"]))).mean() >= MIN_AGREEMENT.get(method, 0.99)
    if reference["confidence"]:  # the reference's ROID and CMF return no probabilities
        assert rows.confidence.mean() == pytest.approx(reference["confidence"], abs=0.004 if method == "rmt" else 0.001)
    if method not in STOCHASTIC_METHODS:
        assert compute_accuracy(rows) == pytest.approx(reference["accuracies"][0], abs=0.3)
    elif method == "note":  # it has no views, so this is also its run with random views
        assert_accuracy_within_seed_spread(rows, method)


@pytest.mark.parametrize("method", [name for name in STOCHASTIC_METHODS if name != "note"])
def test_accuracy_matches_with_random_views(method, run_method):
    assert_accuracy_within_seed_spread(run_method(method), method)
