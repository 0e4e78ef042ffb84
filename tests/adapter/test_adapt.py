"""`bench.adapt` on a user's own module."""

import gc
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from method_runner import draw_uniform
from support import CLASSIFICATION_METHODS
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bench
from bench.config.sweep_config import build_sweep_config
from bench.methods.tent import tent
from bench.models.loaders.in_memory import load_module_components
from bench.plugins import find_method, load_plugins
from bench.streams.batch_loader import load_input_batches
from bench.sweep import plan_sweep

IMAGES = draw_uniform(12, 3, 16, 20)
MEAN, STD = torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1), torch.tensor([0.2, 0.25, 0.3]).view(3, 1, 1)
SMALL_SETTINGS = {"steps": 1, "copies": 4, "views": 2, "source_images": 128, "warmup": 16}


def build_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 4, stride=4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(80, 5))


def compute_logits(adapter, images=IMAGES):
    return torch.cat([adapter(batch) for batch in images.split(4)])


class BranchedNetwork(nn.Module):
    def __init__(self, pretext_task_count=1):
        super().__init__()
        self.trunk = nn.Sequential(nn.Conv2d(1, 4, 7, stride=7), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.classifier, self.rotation = nn.Linear(64, 10), nn.Linear(64, 4 * pretext_task_count)

    def forward(self, images):
        return self.classifier(self.trunk(images))


@pytest.mark.parametrize("name", CLASSIFICATION_METHODS)
def test_every_method_gives_the_rows_of_its_cell(workspace, monkeypatch, name):
    torch.manual_seed(0)
    network = BranchedNetwork(2 if name == "ttcp++-rot+crop" else 1)
    extras = {"autoencoder": nn.Conv2d(1, 1, 1), "projection": nn.Linear(64, 8)}
    load_plugins()
    method = find_method(name)
    settings = {key: value for key, value in SMALL_SETTINGS.items() if key in method.parameters}
    source_set = TensorDataset((draw_uniform(128, 1, 28, 28, seed=1) * 255).byte(), torch.arange(128) % 10)
    test_set = TensorDataset((draw_uniform(22, 1, 28, 28) * 255).byte(), torch.arange(22) % 10)

    def load_with_extras(*arguments):
        return replace(load_module_components(*arguments), **deepcopy(extras))

    monkeypatch.setattr("bench.planning.source_models.load_module_components", load_with_extras)
    options = {"models": network, "datasets": test_set, "source_data": source_set, "order": "file", "device": "cpu"}
    rows = bench.run(methods=name, set={name: settings}, batch_size=8, seeds=3, **options)

    source_images = source_set.tensors[0] / 255
    adapter = bench.adapt(name, network, source_data=source_images, stream_length=22, seed=3, **extras, **settings)
    with torch.inference_mode():
        predictions = [adapter.predict(images / 255) for images in test_set.tensors[0].split(8)]
    labels = torch.cat([prediction.chosen for prediction in predictions])
    probabilities = torch.cat([prediction.logits for prediction in predictions]).log_softmax(1).exp()
    assert labels.tolist() == rows.prediction.tolist()
    assert probabilities[torch.arange(22), labels].tolist() == rows.confidence.tolist()


def test_a_model_spec_gives_the_rows_of_a_named_dataset(workspace):
    rows = workspace.run_sweep("tent", corruptions="clean", severities=None, order="file")
    plan = plan_sweep(build_sweep_config(**workspace.build_options("tent", corruptions="clean", severities=None)))
    job = plan.build_job(plan.cell_specs[0])
    adapter = bench.adapt("tent", "network.py:tiny", dataset="mnist-demo")
    batches = load_input_batches(job.images, job.model.preprocess, torch.device("cpu"), 8)
    confidences = torch.cat([adapter(images).log_softmax(1).exp().amax(1) for images, _ in batches])
    assert confidences.tolist() == rows.confidence.tolist() and isinstance(adapter.model, bench.Model)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_no_logit(context):
    expected = compute_logits(bench.adapt("tent", build_network(), lr=0.1))
    with context():
        assert torch.equal(compute_logits(bench.adapt(tent, build_network(), lr=0.1), IMAGES.clone()), expected)


def test_the_callers_module_images_and_generator_are_unchanged():
    def overwrite(model, stream):
        for images in stream:
            model.network[0].weight.data.normal_()
            yield model.train()(images.zero_())

    network, images = build_network().requires_grad_(False), IMAGES.clone()
    weights, rng_state = deepcopy(network.state_dict()), torch.get_rng_state()
    compute_logits(bench.adapt(overwrite, network), images)
    torch.testing.assert_close(network.state_dict(), weights, rtol=0, atol=0)
    assert network.training and not any(parameter.requires_grad for parameter in network.parameters())
    assert torch.equal(images, IMAGES) and torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("name", ["tent", "cotta", "ttt-online"])
def test_model_has_the_adapted_weights_and_reset_discards_them(name):
    torch.manual_seed(0)
    network, images = BranchedNetwork(), draw_uniform(8, 1, 28, 28)
    adapter = bench.adapt(name, network, lr=0.1)
    logits = compute_logits(adapter, images)
    assert type(adapter.model) is BranchedNetwork
    assert not torch.equal(adapter.model.trunk[1].bias, network.trunk[1].bias)
    adapter.reset()
    assert torch.equal(adapter.model.trunk[1].bias, network.trunk[1].bias)
    assert torch.equal(compute_logits(adapter, images), logits)


def test_normalized_images_are_augmented_as_their_pixels():
    class Normalize(nn.Module):
        def forward(self, images):
            return (images - MEAN) / STD

    network, normalized = build_network(), (IMAGES - MEAN) / STD
    expected = compute_logits(bench.adapt("cotta", nn.Sequential(Normalize(), network)))
    actual = compute_logits(bench.adapt("cotta", network, mean=MEAN, std=STD), normalized)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_logits(bench.adapt("natural", network), normalized), network.eval()(normalized))


@pytest.mark.parametrize(
    ("name", "needs_pixels"),
    [*((name, False) for name in ("bn", "tent", "sar", "deyo")), *((name, True) for name in ("cotta", "memo", "roid"))],
)
def test_only_a_method_that_transforms_images_requires_the_normalization(name, needs_pixels):
    adapter = bench.adapt(name, build_network())
    with pytest.raises(bench.BenchError, match="Pass the mean and std") if needs_pixels else nullcontext():
        assert adapter(IMAGES * 4 - 2).shape == (12, 5)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda images: images,
        TensorDataset,
        lambda images: DataLoader(TensorDataset(images, torch.arange(12)), 5, shuffle=True),
        lambda images: iter(images.split(7)),
    ],
)
def test_source_data_is_rebatched_in_the_same_order_on_every_pass(wrap):
    passes = []

    @bench.method("read-source", needs=["source-images"])
    def read_source(model, stream):
        passes.extend(list(stream.source_images(limit)) for limit in (10, None))
        yield from map(model, stream)

    compute_logits(bench.adapt(read_source, build_network(), source_data=wrap(IMAGES)))
    assert [[len(batch) for batch in batches] for batches in passes] == [[4, 4, 2], [4, 4, 4]]
    assert torch.equal(torch.cat(passes[0]), torch.cat(passes[1])[:10])
    assert sorted(torch.cat(passes[1]).flatten(1).tolist()) == sorted(IMAGES.flatten(1).tolist())


def test_the_argmax_is_the_label_that_the_method_chose():
    def vote(model, stream):
        for images in stream:
            yield bench.Prediction(model(images), torch.arange(4))

    assert compute_logits(bench.adapt(vote, build_network())).argmax(1).tolist() == [0, 1, 2, 3] * 3


def test_segmentation_returns_logits_for_each_pixel():
    network = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 3, 1))
    assert bench.adapt("tent", network, task="segmentation")(IMAGES).shape == (12, 3, 16, 20)


def test_a_discarded_adapter_leaves_the_grad_mode_unchanged():
    def frozen(model, stream):
        with torch.no_grad():
            yield from map(model, stream)

    with torch.no_grad():
        bench.adapt(frozen, build_network())(IMAGES)
        gc.collect()
        assert not torch.is_grad_enabled()


def test_a_failed_adapter_works_again_after_reset():
    adapter = bench.adapt("tent", build_network())
    with pytest.raises(bench.BenchError, match="non-finite"):
        adapter(IMAGES * torch.nan)
    with pytest.raises(bench.BenchError, match=r"Call reset\(\)"):
        adapter(IMAGES)
    adapter.reset()
    assert adapter(IMAGES).isfinite().all()


@pytest.mark.parametrize(
    ("name", "options", "images", "message"),
    [
        ("tnet", {}, None, "Did you mean 'tent'"),
        ("tent", {"lrr": 1}, None, "Did you mean 'lr'"),
        ("tent", {"mean": 0.5}, None, "both mean and std"),
        ("tent", {"stream_length": 0}, None, "stream_length must be"),
        ("eata", {}, None, "as source_data"),
        ("ttt", {}, None, "needs a rotation head"),
        ("shot", {}, IMAGES, "as stream_length"),
        ("tent", {"stream_length": 10}, IMAGES, "ends at image 12"),
        ("tent", {}, IMAGES[0], r"shape \[3, 16, 20\]"),
        ("tent", {}, [IMAGES, IMAGES], "got <class 'list'>"),
    ],
)
def test_invalid_input_names_the_remedy(name, options, images, message):
    with pytest.raises(bench.BenchError, match=message):
        bench.adapt(name, build_network(), **options)(images)


def test_calling_a_method_on_a_module_and_a_loader_points_to_adapt():
    with pytest.raises(bench.BenchError, match=r"got \(Sequential, DataLoader\).*bench.adapt\('tent', model\)"):
        tent(build_network(), DataLoader(IMAGES))
