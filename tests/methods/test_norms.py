"""Test `natural`, `bn` and `tent` against direct reference implementations."""

from copy import deepcopy

import pytest
import torch
from method_runner import CLASS_COUNT, draw_uniform, run_method
from torch import nn
from torch.testing import assert_close

import bench
from bench.data.base import Preprocess
from bench.models.loaders.dispatch import seed_global_rngs

IMAGES = draw_uniform(12, 3, 8, 8)
NORMS = {"batch": lambda: nn.BatchNorm2d(4), "group": lambda: nn.GroupNorm(2, 4), "layer": lambda: nn.LayerNorm(6)}
TRAIN_MODE_FACTORY = """
import torch
from torch import nn

def make():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 5, stride=4), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(144, 10)
    return nn.Sequential(*layers).train()
"""


def make_model(norm):
    with seed_global_rngs():
        layers = nn.Conv2d(3, 4, 3), NORMS[norm](), nn.ReLU(), nn.Dropout(), nn.Flatten(), nn.Linear(144, CLASS_COUNT)
    return bench.Model(nn.Sequential(*layers), preprocess=Preprocess(8)).eval()


@pytest.mark.parametrize("prior", [0, 4, 16, 1e9])
def test_bn_blends_batch_and_source_moments(prior):
    model, expected = make_model("batch"), []
    for batch in IMAGES.split(5):
        activations, batch_weight = model.network[0](batch), len(batch) / (prior + len(batch))
        mean = batch_weight * activations.mean((0, 2, 3), keepdim=True)  # the source has mean 0 and variance 1
        variance = batch_weight * activations.var((0, 2, 3), correction=0, keepdim=True) + 1 - batch_weight
        expected.append(model.network[2:]((activations - mean) / (variance + 1e-5).sqrt()))
    assert_close(run_method("bn", model, IMAGES, 5, prior=prior).logits, torch.cat(expected))


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("optimizer", "steps"), [("adam", 1), ("sgd", 2)])
def test_tent_matches_reference_loop_with_dropout_disabled(norm, optimizer, steps):
    model, expected = make_model(norm), []
    network = deepcopy(model.network)
    affine = network[1].train().parameters()
    reference_optimizer = (
        torch.optim.Adam(affine, 0.05) if optimizer == "adam" else torch.optim.SGD(affine, 0.05, momentum=0.9)
    )
    for batch in IMAGES.split(4):
        for _ in range(steps):
            logits = network(batch)
            reference_optimizer.zero_grad()
            torch.distributions.Categorical(logits=logits).entropy().mean().backward()
            reference_optimizer.step()
        expected.append(logits)
    actual = run_method("tent", model, IMAGES, 4, lr=0.05, optimizer=optimizer, steps=steps)
    assert_close(actual.logits, torch.cat(expected), atol=1e-4, rtol=0)


def test_tent_equals_bn_only_on_the_first_batch():
    tent, bn = (run_method(method, make_model("batch"), IMAGES, 6).logits for method in ("tent", "bn"))
    assert torch.equal(tent[:6], bn[:6]) and not torch.equal(tent[6:], bn[6:])


@pytest.fixture
def train_mode_options(tmp_path):
    (tmp_path / "network.py").write_text(TRAIN_MODE_FACTORY)
    stream_options = {"corruptions": "shot_noise", "severities": 5, "limit": 129}
    return stream_options | {"models": f"{tmp_path / 'network.py'}:make", "results": tmp_path, "device": "cpu"}


def test_natural_is_independent_of_batch_size_for_a_model_in_train_mode(train_mode_options):
    first, *others = (bench.run(methods="natural", batch_size=size, **train_mode_options) for size in (1, 7, 64))
    for rows in others:
        assert rows.prediction.tolist() == first.prediction.tolist()
        assert rows.confidence.tolist() == pytest.approx(first.confidence.tolist(), abs=1e-5)


@pytest.mark.parametrize("method", ["natural", "bn", "tent", "tesla"])
def test_last_batch_of_one_image_is_scored(method, train_mode_options):
    rows = bench.run(methods=method, batch_size=64, **train_mode_options)
    assert rows["sample"].nunique() == len(rows) == 129
    assert rows.groupby("step").size().tolist() == [64, 64, 1]
