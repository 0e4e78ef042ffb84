"""Compare the batched augmentations with torchvision's at equal parameters, and test the shared losses."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from method_runner import draw_uniform
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as TF

from bench.methods.shared import losses
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view
from bench.transforms.augment import expand_draws
from bench.transforms.color_ops import jitter_colors
from bench.transforms.strong_views import JITTER_RANGES, STRONG_VIEW_DRAWS, make_strong_view, simclr_loss

TORCHVISION_OPERATIONS = [
    TF.adjust_brightness,
    TF.adjust_contrast,
    TF.adjust_saturation,
    TF.adjust_hue,
    TF.adjust_gamma,
]


def jitter_with_torchvision(images, draws, ranges):
    for index in draws[len(ranges) :].argsort():
        low, high = ranges[index]
        images = TORCHVISION_OPERATIONS[index](images, low + float(draws[index]) * (high - low))
    return images


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_matches_torchvision_with_parameters_and_order_per_image(channels):
    images, draws = draw_uniform(32, channels, 9, 7), draw_uniform(32, 8, seed=1)
    images[0] = 0.5
    expected = [
        jitter_with_torchvision(*pair, list(JITTER_RANGES.values())) for pair in zip(images, draws, strict=True)
    ]
    torch.testing.assert_close(jitter_colors(images, draws, JITTER_RANGES), torch.stack(expected), atol=5e-4, rtol=0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("padding", "padding_mode", "blur"), [("edge", "border", True), ("reflect", "reflection", False)]
)
def test_cotta_view_matches_torchvision_pipeline(seed, padding, padding_mode, blur):
    images, draws = draw_uniform(8, 3, 32, 32), draw_uniform(8, COTTA_DRAWS, seed=seed)
    rotation, x, y, zoom = (2 * draws[0, 10:14] - 1).tolist()
    sigma, flip = draws[0, 14:16].tolist()
    ranges = [(0.6, 1.4), (0.7, 1.3), (0.5, 1.5), (-0.06, 0.06), (0.7, 1.3)]
    expected = TF.pad(jitter_with_torchvision(images, draws[0, :10], ranges), 16, padding_mode=padding)
    shift = [round(4 * x), round(4 * y)]
    expected = TF.affine(expected, 15 * rotation, shift, 1 + zoom / 10, 0, InterpolationMode.BILINEAR)
    expected = TF.center_crop(TF.gaussian_blur(expected, 5, 0.001 + 0.499 * sigma) if blur else expected, 32)
    view = make_cotta_view(images, draws, flips=True, padding_mode=padding_mode, blur_and_noise=blur)
    noise = view - (expected.flip(3) if flip < 0.5 else expected)
    assert noise.std() == pytest.approx(0.005 if blur else 0, abs=2e-4)


def test_20_percent_of_strong_views_are_grayscale():
    views = make_strong_view(
        draw_uniform(2000, 3, 8, 8), draw_uniform(2000, STRONG_VIEW_DRAWS, seed=1), flips=True, blur=True
    )
    assert (views.std(1).amax((1, 2)) < 1e-6).float().mean() == pytest.approx(0.2, abs=0.03)


@given(st.integers(1, 3), st.sampled_from([1, 3]), st.integers(1, 12), st.integers(1, 12), st.integers(0, 99))
def test_views_keep_shape_and_range(count, channels, height, width, seed):
    images = draw_uniform(count, channels, height, width)
    draws = draw_uniform(count, STRONG_VIEW_DRAWS, seed=seed)
    strong_views = make_strong_view(images, draws, flips=True, blur=True)
    for view in strong_views, make_cotta_view(images, draws[:, :COTTA_DRAWS], flips=True):
        assert view.shape == images.shape
        assert 0 <= view.min() <= view.max() <= 1
    torch.testing.assert_close(make_strong_view(images[:1], draws[:1], flips=True, blur=True), strong_views[:1])


def test_expanded_draws_are_uniform_and_uncorrelated():
    first, second = expand_draws(torch.tensor([0.25, 0.25 + 2**-24]), 200_000)
    assert (first.histc(100, 0, 1) / 2000 - 1).abs().max() < 0.1
    correlations = torch.stack([first, second, first.roll(1), first.roll(32)]).corrcoef()
    assert (correlations - torch.eye(4)).abs().max() < 0.01


def test_simclr_loss_matches_closed_form():
    # Each embedding has similarity 1 with its other view, and 0 with the other two embeddings.
    expected = -torch.tensor([2.0, 0, 0]).log_softmax(0)[0]
    torch.testing.assert_close(simclr_loss(torch.eye(2), 3 * torch.eye(2), 0.5), expected)


def test_symmetric_cross_entropy_of_equal_logits_is_entropy():
    logits = draw_uniform(5, 4)
    torch.testing.assert_close(losses.symmetric_cross_entropy(logits, logits), losses.entropy(logits))
