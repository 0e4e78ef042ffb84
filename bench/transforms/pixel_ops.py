"""Batched versions of Pillow's image operations.

Images have values in [0, 1]. An operation's parameter has the shape (images, 1, 1, 1).
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.transforms.warps import sample_pixels

ImageOperation = Callable[[Tensor, Tensor], Tensor]


def smooth_images(images: Tensor) -> Tensor:
    """Apply Pillow's 3 × 3 `SMOOTH` filter."""
    padded = F.pad(images, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * images) / 13


def autocontrast(images: Tensor, _: Tensor) -> Tensor:
    """Rescale each channel of each image to span [0, 1]."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def equalize(images: Tensor, _: Tensor) -> Tensor:
    """Equalize the histogram of each channel of each image."""
    levels = (images * 255).long().flatten(2)
    counts = levels.new_zeros(*levels.shape[:2], 256).scatter_add_(2, levels, torch.ones_like(levels))
    step = (levels.shape[2] - counts.gather(2, levels.amax(2, keepdim=True))) // 255
    lookup_table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, lookup_table.gather(2, levels), levels).view(images.shape) / 255


def solarize(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above `threshold`."""
    return torch.where(images < threshold, images, 1 - images)


def posterize(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the highest `bits` of each 8-bit value."""
    step = torch.exp2(8 - bits.floor())
    return (images * 255 / step).floor() * step / 255


def apply_affine(images: Tensor, parameters: Tensor, fill: float, mode: str = "bilinear") -> Tensor:
    """Shear from the top left corner, translate, or rotate about the center.

    Args:
        images: The batch.
        parameters: Per image, the shear in x and y, the shift in x and y (pixels), and degrees counterclockwise.
        fill: The value of pixels that are read from outside the image.
        mode: The interpolation mode of `grid_sample`.
    """
    height, width = images.shape[2:]
    shear_x, shear_y, shift_x, shift_y, degrees = parameters.view(-1, 5, 1, 1).unbind(1)
    cos, sin = degrees.deg2rad().cos(), degrees.deg2rad().sin()
    x = torch.arange(width, device=images.device) + (1 - width) / 2
    y = torch.arange(height, device=images.device)[:, None] + (1 - height) / 2
    source_x = (cos * x + shift_x) + (shear_x * (y + height / 2) - sin * y)
    source_y = (cos * y + shift_y) + (shear_y * (x + width / 2) + sin * x)
    sampled = sample_pixels(images - fill, source_x * (2 / width), source_y * (2 / height), mode=mode)
    return (sampled + fill).clamp(0, 1)


def apply_masked(mask: Tensor, operation: ImageOperation, images: Tensor, values: Tensor) -> Tensor:
    """Return `images` with `operation(images, values)` applied to the rows where `mask` is true."""
    if not images.is_cpu:  # Synchronizing for `nonzero` would cost more than processing every image.
        return torch.where(mask.view(-1, 1, 1, 1), operation(images, values), images)
    rows = mask.nonzero()[:, 0]
    if not len(rows):
        return images
    return images.index_copy(0, rows, operation(images.index_select(0, rows), values.index_select(0, rows)))
