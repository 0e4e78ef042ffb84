"""Test TeSLA's components. test_oracles.py compares the complete method with its authors' code."""

import math
from collections import deque
from copy import deepcopy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from method_runner import build_small_model, draw_uniform, run_method
from PIL import Image, ImageOps
from scipy import ndimage
from torch.testing import assert_close
from torchvision.transforms import functional as TF

from bench.methods.shared import tesla_trainer
from bench.methods.shared.operations import OPERATIONS
from bench.methods.shared.policy import AugmentationPolicy
from bench.methods.shared.queue import FeatureBank

CPU = torch.device("cpu")
IMAGES = draw_uniform(12, 3, 16, 16)


def warp_with_scipy(image, matrix, shift=(0, 0)):
    """Map centered output (row, column) to input coordinates by `matrix`. `shift` is in units of half_size the size."""
    half_size = image.shape[1] / 2
    offset = (np.eye(2) - matrix) @ np.full(2, half_size - 0.5) + half_size * np.array(shift)
    planes = [ndimage.affine_transform(plane, matrix, offset, order=1, mode="reflect") for plane in image.numpy()]
    return torch.from_numpy(np.stack(planes))


def sharpen_with_scipy(image, factor):
    kernel = np.array([[[1, 1, 1], [1, 5, 1], [1, 1, 1]]]) / 13
    smooth = torch.from_numpy(ndimage.convolve(image.numpy(), kernel, mode="nearest"))
    return smooth + factor * (image - smooth)


def wrap_pillow_operation(operation):
    def apply(image, value):
        pillow_image = Image.fromarray((image * 255).byte().permute(1, 2, 0).numpy())
        return TF.to_tensor(operation(pillow_image, value))

    return apply


# Each operation's parameter range and its reference implementation for one image.
REFERENCES = {
    "shear-x": (-0.3, 0.3, lambda image, value: warp_with_scipy(image, np.array([[1, 0], [value, 1]]))),
    "shear-y": (-0.3, 0.3, lambda image, value: warp_with_scipy(image, np.array([[1, value], [0, 1]]))),
    "translate-x": (-0.45, 0.45, lambda image, value: warp_with_scipy(image, np.eye(2), (0, value))),
    "translate-y": (-0.45, 0.45, lambda image, value: warp_with_scipy(image, np.eye(2), (value, 0))),
    "contrast": (0.1, 1.9, lambda image, value: image.mean() + value * (image - image.mean())),
    "colour": (0.1, 1.9, TF.adjust_saturation),
    "brightness": (0.1, 1.9, TF.adjust_brightness),
    "sharpness": (0.1, 1.9, sharpen_with_scipy),
    "rotate": (
        -math.pi / 6,
        -math.pi / 6,
        lambda image, value: warp_with_scipy(
            image, np.array([[math.cos(value), -math.sin(value)], [math.sin(value), math.cos(value)]])
        ),
    ),
    "autocontrast": (0, 1, lambda image, _: TF.autocontrast(image)),
    "invert": (0, 1, lambda image, _: TF.invert(image)),
    "equalize": (0, 1, wrap_pillow_operation(lambda pillow_image, _: ImageOps.equalize(pillow_image))),
    "solarize": (0, 1, TF.solarize),
    "posterize": (
        4,
        8,
        wrap_pillow_operation(lambda pillow_image, value: ImageOps.posterize(pillow_image, int(value))),
    ),
}


@pytest.mark.parametrize("index", range(14), ids=REFERENCES)
def test_operation_matches_reference_with_a_sign_per_image(index):
    low, high, reference = list(REFERENCES.values())[index]
    policy, images = AugmentationPolicy(list(OPERATIONS.values()), 1, 0.1, CPU), 0.1 + 0.7 * draw_uniform(2, 3, 32, 32)
    policy.magnitudes.data.fill_(torch.tensor(0.8).logit())
    draws = torch.tensor([[0.9], [0.1]]).expand(-1, policy.draw_count)
    value, is_geometric = low + 0.8 * (high - low), index in (0, 1, 2, 3, 8)
    expected = torch.stack([reference(images[0], value), reference(images[1], -value if is_geometric else value)])
    assert_close(policy.apply(images, torch.tensor([index, index]), draws), expected.clamp(0, 1), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "image_gradients"),
    [("autocontrast", [1, 1]), ("invert", [-1, -1]), ("equalize", [1, 1]), ("solarize", [2, 0]), ("posterize", [1, 1])],
)
def test_straight_through_gradients_match_released_code(name, image_gradients):
    image, value = torch.tensor([[[[0.2, 0.8]]]], requires_grad=True), torch.full((1, 1, 1, 1), 0.5, requires_grad=True)
    OPERATIONS[name].apply(image, value).sum().backward()
    assert (image.grad.flatten().tolist(), value.grad.item()) == (image_gradients, 2)


def test_batch_with_all_91_sub_policies_matches_single_images():
    policy = AugmentationPolicy(list(OPERATIONS.values()), 2, 0.1, CPU)
    policy.magnitudes.data = draw_uniform(91, 14) - 0.5
    inputs = draw_uniform(91, 3, 8, 8), torch.arange(91), draw_uniform(91, policy.draw_count, seed=1)
    expected = [policy.apply(*row) for row in zip(*(tensor.split(1) for tensor in inputs), strict=True)]
    assert_close(policy.apply(*inputs), torch.cat(expected))


@pytest.mark.parametrize("network", ["wrn10-1", "wrn10-1-gn"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_policy_update_increases_teacher_entropy(network, unbiased):
    teacher = build_small_model(network).requires_grad_(False)
    teacher.head.weight.mul_(30)
    policy = AugmentationPolicy([OPERATIONS["brightness"], OPERATIONS["contrast"]], 1, 0.1, CPU)
    draws = draw_uniform(len(IMAGES), policy.draw_count)

    def compute_entropy():
        return torch.distributions.Categorical(logits=teacher(policy.augment(IMAGES, draws))).entropy().mean()

    initial_entropy = compute_entropy()
    for _ in range(5):
        policy.update(teacher, IMAGES, draws, severity_weight=0, unbiased=unbiased)
    assert compute_entropy() > initial_entropy and policy.logits.any()


@given(
    st.integers(0, 99),
    st.integers(1, 4),
    st.integers(1, 6),
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
)
def test_feature_bank_matches_reference_queues(seed, length, neighbor_count, sizes):
    queue, reference_queues = FeatureBank(length, CPU, class_count=3), [deque(maxlen=length) for _ in range(3)]
    for step, size in enumerate(sizes):
        features, probabilities = (draw_uniform(size, 7, seed=10 * seed + step) - 0.5).split([4, 3], 1)
        for entry in zip(features, probabilities, strict=True):
            reference_queues[entry[1].argmax()].append(entry)
        stored_features, stored_probabilities = map(
            torch.stack, zip(*(entry for entries in reference_queues for entry in entries), strict=True)
        )
        nearest = (
            F.cosine_similarity(features[:, None], stored_features, 2)
            .topk(min(neighbor_count, len(stored_features)))
            .indices
        )
        queue.add_features(features, probabilities)
        assert_close(queue.average_neighbors(features, neighbor_count), stored_probabilities[nearest].mean(1))


@pytest.mark.parametrize("score", ["teacher", "teacher-running", "pseudo-label"])
def test_tesla_without_augmentation_matches_reference_loop(score):
    model, expected = build_small_model(rotation=0), []
    student, teacher = deepcopy(model).train(), deepcopy(model).train().requires_grad_(False)
    student.head.requires_grad_(False)
    optimizer = torch.optim.SGD(student.network.parameters(), 0.1, momentum=0.9)
    for batch in IMAGES.split(4):
        target, probabilities = teacher(batch).softmax(1), student(batch).softmax(1)
        optimizer.zero_grad()
        (
            -(probabilities * target.log()).sum(1).mean() + (probabilities.mean(0) * probabilities.mean(0).log()).sum()
        ).backward()
        optimizer.step()
        for teacher_weight, student_weight in zip(teacher.parameters(), student.parameters(), strict=True):
            teacher_weight.copy_(0.6 * teacher_weight + 0.4 * student_weight.detach())
        scoring_model = deepcopy(teacher).train(score == "teacher")
        expected.append(target.log() if score == "pseudo-label" else scoring_model(batch))
    actual = run_method(
        "tesla", model, IMAGES, 4, score=score, views=0, kl_weight=0, optimizer="sgd", lr=0.1, momentum=0.6
    )
    assert_close(actual.logits, torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("flips", [False, True])
def test_weak_views_are_flipped_only_if_the_dataset_allows_it(flips, monkeypatch):
    views = []

    def record_view(*arguments, original=tesla_trainer.make_weak_view):
        views.append(original(*arguments))
        return views[-1]

    monkeypatch.setattr(tesla_trainer, "make_weak_view", record_view)
    run_method("tesla", build_small_model(rotation=0), torch.linspace(0, 1, 16).expand(8, 3, 16, 16), flips=flips)
    assert len(views) == 4
    assert any((view[..., 0] > view[..., -1]).any() for view in views) == flips
