"""Test the online methods on each kind of network, and the edge cases of their sample selection and memories."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from method_runner import draw_uniform
from torchvision.transforms.v2.functional import resize
from workspace import workspace  # noqa: F401

from bench.methods.deyo import shuffle_tiles
from bench.methods.note import Reservoir
from bench.methods.rotta import BalancedMemory
from bench.methods.shared.conditional import ConditionalOptimizer
from bench.methods.shared.moments import (
    BatchNormOverride,
    compute_batch_moments,
    compute_masked_logits,
    compute_masked_logits_static,
)
from bench.transforms.augment import resize_images

METHODS = "eata,eta,rdumb,sar,deyo,rotta,roid,memo,lame,t3a,cmf,rmt,santa,rpl,note,tta"
NETWORKS = """
import timm.models, torch
from torch import nn

def make_group_norm_network():
    layers = nn.Conv2d(1, 4, 5, stride=4), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)
    return nn.Sequential(*layers)

def make_transformer():
    vit = timm.models.VisionTransformer(28, 14, 1, 10, embed_dim=16, depth=4, num_heads=2)
    nn.init.normal_(vit.head.weight, std=0.3)
    return vit
"""
# Untrained networks have high entropy, so relax the selection thresholds.
RELAXED_THRESHOLDS = {name: {"margin": 1, "similarity": 1} for name in ("eata", "eta", "rdumb")} | {
    "sar": {"margin": 1},
    "deyo": {"margin": 1, "least_drop": 0},
    "rotta": {"update_every": 8, "momentum": 0.5},
}


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("network", ["make_group_norm_network", "make_transformer"])
def test_all_but_note_adapt_without_batchnorm(workspace, network):  # noqa: F811
    workspace.write_file("others.py", NETWORKS)
    rows = workspace.run_sweep(f"natural,{METHODS}", models=f"others.py:{network}", limit=17, set=RELAXED_THRESHOLDS)
    confidences = rows.groupby("method", observed=True).confidence.agg(list)
    assert [name for name, status in workspace.get_statuses() if status != "ok"] == ["note"]
    unadapted = pytest.approx(confidences["natural"], abs=1e-6)
    assert [name for name, confidence in confidences.items() if confidence == unadapted] == ["natural"]


def test_empty_selection_skips_the_step(workspace):  # noqa: F811
    selective_methods = ["eata", "eta", "rdumb", "sar", "deyo"]
    rows = workspace.run_sweep(["bn", *selective_methods], set={name: {"margin": 0} for name in selective_methods})
    confidences = rows.groupby("method", observed=True).confidence.agg(list)
    assert all(confidences[name] == confidences["bn"] for name in selective_methods)


def test_rdumb_resets_to_the_source_model(workspace):  # noqa: F811
    rows = workspace.run_sweep("bn,rdumb", limit=24, set={"rdumb": RELAXED_THRESHOLDS["rdumb"] | {"reset_every": 2}})
    steps = rows.groupby(["method", "step"], observed=True).confidence.agg(list)
    assert [steps["rdumb", step] == steps["bn", step] for step in range(3)] == [True, False, True]


@pytest.mark.parametrize("optimizer_name", ["adam", "sgd", "nesterov"])
def test_step_skipped_on_the_device_changes_no_state(optimizer_name, monkeypatch):
    def train_weight(conditions):
        weight = torch.ones(3, requires_grad=True)
        optimizer = ConditionalOptimizer(optimizer_name, [weight], 0.1)
        for condition in conditions:
            optimizer.step(weight.square().sum(), condition=torch.tensor(condition))
            optimizer.reset(condition=torch.tensor(False))
        return weight.tolist()

    expected = train_weight([True, True])
    monkeypatch.setattr("bench.methods.shared.conditional.is_known_false", lambda _: False)  # as on a GPU
    assert train_weight([False, True, False, True]) == pytest.approx(expected)


def test_static_masking_matches_indexing():
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Conv2d(1, 3, 3), torch.nn.BatchNorm2d(3), torch.nn.Flatten()).double()
    images, mask = torch.rand(6, 1, 5, 5).double(), torch.tensor([True, False, True, True, False, False])
    outputs = [run(network, images, mask) for run in (compute_masked_logits, compute_masked_logits_static)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(logits.pow(3).sum(), network[1].weight) for logits in outputs))


@pytest.mark.parametrize("optimizer_name", ["adam", "sgd", "nesterov"])
@pytest.mark.parametrize("invalid_value", [torch.nan, torch.inf])
def test_reset_recovers_from_non_finite_weights(optimizer_name, invalid_value):
    def train_weights(diverges):
        weights = [draw_uniform(2, 3).requires_grad_(), draw_uniform(4).requires_grad_()]
        optimizer, always = ConditionalOptimizer(optimizer_name, weights, 0.1), torch.tensor(True)
        if diverges:
            optimizer.step(invalid_value * sum(weight.sum() for weight in weights), condition=always)
            assert not weights[0].isfinite().any()
        optimizer.reset(condition=always)
        optimizer.step(sum(weight.square().sum() for weight in weights), condition=always)
        return [weight.tolist() for weight in weights]

    assert train_weights(diverges=True) == train_weights(diverges=False)


@given(st.lists(st.integers(1, 40), min_size=4, max_size=4))
def test_resize_matches_torchvision(sizes):
    images = draw_uniform(2, 3, *sizes[:2])
    torch.testing.assert_close(resize_images(images, sizes[2:]), resize(images, sizes[2:]))


def test_shuffle_preserves_the_content_of_tiles():
    images = torch.arange(32.0).view(2, 1, 4, 4)
    shuffled = shuffle_tiles(images, torch.tensor([[[0.0, 1], [2, 3]], [[1, 0], [3, 2]]]))
    assert torch.equal(shuffled, torch.stack([images[0], images[1].roll(2, -1)]))


@given(st.lists(st.integers(0, 3), max_size=60), st.randoms(use_true_random=False))
def test_memories_respect_capacity_and_balance_a_sorted_stream(labels, random):
    memory, reservoir = BalancedMemory(8, 4), Reservoir(8)
    for label in [*labels, *sorted(list(range(4)) * 20)]:
        memory.add_candidate(torch.zeros(1), label, 0.5)
        reservoir.add_candidate(torch.zeros(1), label, [0.99 * random.random(), 0.99 * random.random()])
        assert max(len(memory.entries), len(reservoir.entries)) <= 8
    assert [len(memory.get_class_entries(label)) for label in range(4)] == [2] * 4
    assert all(1 <= len(reservoir.get_class_entries(label)) <= 3 for label in range(4))


@pytest.mark.parametrize("shape", [(5, 6, 4, 3), (7, 6)])
def test_gradients_flow_through_overridden_moments(shape):
    layer = (torch.nn.BatchNorm2d if len(shape) == 4 else torch.nn.BatchNorm1d)(6)
    layer.weight.data, inputs = draw_uniform(6) + 0.5, (3 + draw_uniform(*shape)).requires_grad_()

    def compute_output_and_gradients():
        output = layer(inputs)
        return output, *torch.autograd.grad(output, [inputs, *layer.parameters()], draw_uniform(*shape, seed=1))

    expected = compute_output_and_gradients()
    with BatchNormOverride(lambda inputs, running_moments, eps: compute_batch_moments(inputs)):
        torch.testing.assert_close(compute_output_and_gradients(), expected, atol=1e-4, rtol=1e-4)
