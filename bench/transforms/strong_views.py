"""SimCLR's augmentation and loss, for contrastive training and adaptation."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.transforms import color_ops
from bench.transforms.augment import RESIZED_CROP_DRAWS, crop_and_resize, pad_and_crop
from bench.transforms.color_ops import to_grayscale
from bench.transforms.pixel_ops import apply_masked

JITTER_RANGES: color_ops.JitterRanges = {
    color_ops.adjust_brightness: (0.6, 1.4),
    color_ops.adjust_contrast: (0.6, 1.4),
    color_ops.adjust_saturation: (0.6, 1.4),
    color_ops.adjust_hue: (-0.1, 0.1),
}
BLUR_RADIUS = 6  # Three times the largest sigma.
_jitter_colors = partial(color_ops.jitter_colors, ranges=JITTER_RANGES)
_DRAW_COUNTS = [RESIZED_CROP_DRAWS, 2 * len(JITTER_RANGES), 4]
STRONG_VIEW_DRAWS = sum(_DRAW_COUNTS)


def make_strong_view(images: Tensor, draws: Tensor, *, flips: bool, blur: bool, crop: bool = True) -> Tensor:
    """Crop and flip, then apply color jitter to 80% of the images, grayscale to 20% and blur to 50%.

    `draws` holds `STRONG_VIEW_DRAWS` numbers per image. `flips`, `blur` and `crop` enable those steps.
    """
    crop_draws, jitter_draws, other_draws = draws.split(_DRAW_COUNTS, 1)
    jitter_gate, grayscale_gate, blur_gate, sigma_draws = other_draws.unbind(1)
    if crop:
        images = crop_and_resize(images, crop_draws, area=(0.2, 1.0), flips=flips).clamp(0, 1)
    else:
        images = pad_and_crop(images, crop_draws, 0, flips)
    images = apply_masked(jitter_gate < 0.8, _jitter_colors, images, jitter_draws)
    images = torch.where(grayscale_gate.reshape(-1, 1, 1, 1) < 0.2, to_grayscale(images), images)
    return apply_masked(blur_gate < 0.5, _blur_images, images, sigma_draws) if blur else images


def _blur_images(images: Tensor, draws: Tensor) -> Tensor:
    padded, sigma = F.pad(images, (BLUR_RADIUS,) * 4, mode="replicate"), color_ops.scale_draws(draws, 0.1, 2.0)
    return color_ops.apply_gaussian_blur(padded, sigma, BLUR_RADIUS).clamp(0, 1)


def simclr_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """Return the NT-Xent loss of two batches of embeddings, whose rows pair up as views of one image."""
    embeddings = F.normalize(torch.cat([first, second]).float(), dim=1)
    rows = torch.arange(len(embeddings), device=embeddings.device)
    similarity = (embeddings @ embeddings.T / temperature).masked_fill(rows[:, None] == rows, -torch.inf)
    return F.cross_entropy(similarity, rows.roll(len(first)))
