"""Compare batched episodic adaptation with reference loops that adapt to one image at a time."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from method_runner import build_small_model, draw_uniform, run_method
from torch.testing import assert_close

from bench.methods.shared.copies import PerSampleParameters, map_in_chunks

NETWORKS = ["wrn10-1-gn", "wrn10-1"]  # GroupNorm, and BatchNorm on its running statistics
IMAGES = draw_uniform(5, 3, 16, 16)
STEPS, LR = 3, 0.05
FIXED_VIEWS = {"steps": STEPS, "copies": 2, "lr": LR, "augment": False, "rotations": "cycle"}
TOLERANCE = {"atol": 1e-4, "rtol": 0}


def make_rotated_views(image, step):
    turns = torch.tensor([2 * step, 2 * step + 1]) % 4
    return torch.stack([image.rot90(int(turn), (1, 2)) for turn in turns]), turns


def step_on_rotation(model, modules, views, turns):
    optimizer = torch.optim.SGD([parameter for module in modules for parameter in module.parameters()], LR)
    logits = model.predict_rotation(model.encode(views))
    optimizer.zero_grad()
    F.cross_entropy(logits, turns).backward()
    optimizer.step()
    return logits.argmax(1) == turns


def run_reference_ttt(model, image):
    for step in range(STEPS):
        step_on_rotation(model, [model.trunk, model.rotation], *make_rotated_views(image, step))
    return model(image[None])[0]


def run_reference_ttcp(model, image, reading):
    """Return the predicted label, the mean of the valid votes, and their count."""
    votes = []
    for step in range(STEPS):
        views, turns = make_rotated_views(image, step)
        probabilities = model(image.expand_as(views) if reading == "upright" else views).softmax(1)
        votes += probabilities[step_on_rotation(model, [model.trunk], views, turns)]
    mean = torch.stack(votes).mean(0) if votes else model(image[None])[0].softmax(0)
    class_counts = Counter(int(vote.argmax()) for vote in votes)
    return max(range(len(mean)), key=lambda label: (class_counts[label], mean[label])), mean, len(votes)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", ["ttt", "ttt-online"])
def test_ttt_matches_reference_loop(method, network):
    model = build_small_model(network)
    online_model = deepcopy(model)
    expected = torch.stack(
        [run_reference_ttt(deepcopy(model) if method == "ttt" else online_model, image) for image in IMAGES]
    )
    assert (expected - model(IMAGES)).abs().amax(1).min() > 10 * TOLERANCE["atol"]
    assert_close(run_method(method, model, IMAGES, 3, **FIXED_VIEWS).logits, expected, **TOLERANCE)


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("reading", ["upright", "literal", "rotation-trained"])
@pytest.mark.parametrize("method", ["ttcp", "ttcp++"])
def test_ttcp_matches_reference_loop(method, reading, network):
    model = build_small_model(network)
    inputs = model.reconstruct(IMAGES) if method == "ttcp++" else IMAGES
    labels, means, counts = zip(*(run_reference_ttcp(deepcopy(model), image, reading) for image in inputs), strict=True)
    actual = run_method(method, model, IMAGES, reading=reading, **FIXED_VIEWS)
    assert 0 < sum(counts) < len(IMAGES) * STEPS * 2
    assert (actual.labels.tolist(), actual.notes["ballots"].tolist()) == (list(labels), list(counts))
    assert_close(actual.logits.exp(), torch.stack(means), atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", ["ttt", "ttt-online", "ttcp"])
def test_batch_size_affects_only_rounding_with_random_views(method):
    model = build_small_model()
    full_batch, *others = (run_method(method, model, IMAGES, size, steps=2, copies=3, lr=LR) for size in (5, 2, 1))
    for other in others:
        assert_close(other.logits, full_batch.logits, **TOLERANCE)


@pytest.mark.parametrize("network", ["resnet18", "resnet50", "resnet18-gn", "wrn16-2"])
def test_rotation_methods_run_on_other_architectures(network):
    model, images = build_small_model(network, image_size=32), draw_uniform(2, 3, 32, 32)
    no_adaptation = {"steps": 1, "copies": 2, "lr": 0, "augment": False}
    baseline = run_method("jt", model, images)
    assert_close(run_method("ttt", model, images, **no_adaptation).logits, baseline.logits, atol=1e-3, rtol=1e-4)
    assert not torch.allclose(run_method("ttt", model, images, **no_adaptation | {"lr": 1e-4}).logits, baseline.logits)
    assert torch.equal(run_method("ttcp", model, images, **no_adaptation).labels, baseline.labels)
    assert torch.equal(
        run_method("ttcp++", model, images, **no_adaptation).labels, model(model.reconstruct(images)).argmax(1)
    )


@pytest.mark.parametrize("count", [1, 2])
def test_tied_weights_stay_tied_and_parameters_are_restored_after_an_error(count):
    # In fp32, on some CPUs, rounding activates one ReLU of this deep network in only one of the two runs.
    model, images = build_small_model("resnet26").double(), IMAGES[:count].double()
    model.trunk.stage1[1].conv1.weight = model.trunk.stage1[0].conv1.weight
    expected = torch.stack([run_reference_ttt(deepcopy(model), image) for image in images])
    assert_close(run_method("ttt", model, images, **FIXED_VIEWS).logits, expected)
    parameter_ids = list(map(id, model.parameters()))
    with pytest.raises(ZeroDivisionError):
        PerSampleParameters(model, [model.trunk], count).step(lambda image: 1 / 0, images, lr=LR)
    assert list(map(id, model.parameters())) == parameter_ids


def make_chunked_doubler(max_size, error, chunk_sizes):
    def double(images, indices):
        chunk_sizes.append(len(images))
        if len(images) > max_size:
            raise error
        return 2 * images, indices

    return map_in_chunks(double, build_small_model(), views=1)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("MPS backend out of memory")])
def test_chunk_size_shrinks_after_out_of_memory_and_is_retained(error):
    images, indices, chunk_sizes = draw_uniform(11, 3, 4, 4), torch.arange(11), []
    double = make_chunked_doubler(3, error, chunk_sizes)
    assert_close(double(images, indices), (2 * images, indices))
    assert chunk_sizes[0] == 11
    chunk_sizes.clear()
    double(images, indices)
    assert max(chunk_sizes) <= 3 and sum(chunk_sizes) == 11


@pytest.mark.parametrize(("error", "last_size"), [(MemoryError(), 1), (RuntimeError("unrelated error"), 5)])
def test_unrecoverable_errors_are_raised(error, last_size):
    chunk_sizes = []
    with pytest.raises(type(error)):
        make_chunked_doubler(0, error, chunk_sizes)(IMAGES, torch.arange(5))
    assert chunk_sizes[-1] == last_size
