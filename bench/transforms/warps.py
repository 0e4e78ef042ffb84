"""Batched geometric resampling, and invertible crops and flips for images, masks and dense predictions.

A warp is one 2 × 3 affine matrix per image. It maps output to input coordinates, both normalized to [-1, 1].
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CROP_DRAWS = 3


def sample_pixels(images: Tensor, x: Tensor, y: Tensor, *, align_corners: bool = False, **options: Any) -> Tensor:
    """Call `grid_sample` with `options` at normalized coordinates `x` and `y`, of shape ([images,] height, width)."""
    grid = torch.stack([x, y], -1).expand(len(images), -1, -1, -1)
    return F.grid_sample(images, grid, align_corners=align_corners, **options)


def apply_warps(images: Tensor, warps: Tensor, *, align_corners: bool = False, **options: Any) -> Tensor:
    """Resample `images` through `warps`. `align_corners` and `options` are arguments of `grid_sample`."""
    grid = F.affine_grid(warps, list(images.shape), align_corners=align_corners)
    return F.grid_sample(images, grid, align_corners=align_corners, **options)


def make_crop_warps(scale: Tensor, draws: Tensor, *, flips: bool, max_shift: float = 1.0) -> Tensor:
    """Return the warps of random crops.

    Args:
        scale: The crop's width and height as a fraction of the image's.
        draws: `CROP_DRAWS` numbers per image.
        flips: Whether to apply a random horizontal flip.
        max_shift: The maximum offset from the center. At 1, a crop can touch the image's edge.
    """
    shifts = max_shift * (1 - scale) * (2 * draws[:, :2] - 1)
    scale_x, scale_y = scale.expand_as(shifts).unbind(1)
    if flips:
        scale_x = torch.where(draws[:, 2] < 0.5, -scale_x, scale_x)
    return torch.cat([torch.stack([scale_x, scale_y], 1).diag_embed(), shifts[..., None]], 2)


def invert_warps(warps: Tensor) -> Tensor:
    """Invert `warps` in closed form, because a solver would synchronize the host with the device."""
    a, b, x, c, d, y = warps.flatten(1).unbind(1)
    entries = torch.stack([d, -b, b * y - d * x, -c, a, c * x - a * y], 1)
    return (entries / (a * d - b * c)[:, None]).view(-1, 2, 3)
