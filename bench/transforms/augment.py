"""Batched resizing, random crops, flips and quarter turns.

Random transforms take `draws`, uniform numbers in [0, 1) with one row per image. The caller therefore controls
what the randomness depends on, and a step can be replayed as a CUDA graph.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

CROP_ATTEMPTS = 10
RESIZED_CROP_DRAWS = 2 * CROP_ATTEMPTS + 3
PADDED_CROP_DRAWS = 3


@dataclass(frozen=True)
class Augmentation:
    """A dataset's training augmentation.

    Attributes:
        padding: The padding of a random padded crop, in pixels. 0 selects a random resized crop instead.
        flips: Whether to apply a random horizontal flip.
    """

    padding: int
    flips: bool

    @property
    def draw_count(self) -> int:
        """The number of draws per image."""
        return PADDED_CROP_DRAWS if self.padding else RESIZED_CROP_DRAWS

    def __call__(self, images: Tensor, draws: Tensor, size: tuple[int, int] | None = None) -> Tensor:
        """Return the augmented `images`. `size` is the output size of a resized crop."""
        if self.padding:
            return pad_and_crop(images, draws, self.padding, self.flips)
        return crop_and_resize(images, draws, area=(0.08, 1.0), flips=self.flips, size=size)


def draws_to_indices(draws: Tensor, choice_count: int | Tensor) -> Tensor:
    """Convert uniform `draws` to integers in [0, `choice_count`)."""
    return (draws * choice_count).long().clamp(max=choice_count - 1)


def expand_draws(draws: Tensor, count: int) -> Tensor:
    """Hash each draw into `count` uniform numbers in (0, 1), for example one per pixel or weight.

    The result is the same on every device and inside a CUDA graph.
    """
    bits = (draws[..., None] * 2**24).long() * 0x9E3779B1 + torch.arange(count, device=draws.device)
    bits &= 0xFFFFFFFF
    for _ in range(2):
        bits = (bits ^ (bits >> 16)) * 0x45D9F3B & 0xFFFFFFFF
    return ((bits >> 9) + 0.5) / 2**23


def repeat_images(images: Tensor, count: int) -> Tensor:
    """Repeat each image `count` times consecutively along the batch dimension."""
    return images[:, None].expand(-1, count, -1, -1, -1).flatten(0, 1)


def pad_and_crop(images: Tensor, draws: Tensor, padding: int, flips: bool) -> Tensor:
    """Zero-pad by `padding` pixels, crop to the input size at a random offset and, if `flips`, flip at random."""
    height, width = images.shape[2:]
    offsets = draws_to_indices(draws[:, :2], 2 * padding + 1)
    rows = offsets[:, :1] + torch.arange(height, device=images.device)
    columns = offsets[:, 1:] + torch.arange(width, device=images.device)
    if flips:
        columns = torch.where(draws[:, 2:3] < 0.5, columns.flip(1), columns)
    pixel_indices = rows[:, :, None] * (width + 2 * padding) + columns[:, None, :]
    return _gather_pixels(F.pad(images, (padding,) * 4), pixel_indices)


def rotate_quarter_turns(images: Tensor, turns: Tensor) -> Tensor:
    """Rotate each square image counterclockwise by its entry of `turns` (0 to 3) times 90 degrees."""
    image_size = images.shape[2]
    pixel_indices = torch.arange(image_size**2, device=images.device).view(image_size, image_size)
    return _gather_pixels(images, torch.stack([pixel_indices.rot90(turn) for turn in range(4)])[turns])


def _gather_pixels(images: Tensor, pixel_indices: Tensor) -> Tensor:
    """Read each image at its flat `pixel_indices`, which have the shape (images, height, width)."""
    flat_indices = pixel_indices.flatten(1)[:, None].expand(-1, images.shape[1], -1)
    return images.flatten(2).gather(2, flat_indices).unflatten(2, pixel_indices.shape[1:])


def resize_images(images: Tensor, size: Sequence[int]) -> Tensor:
    """Resize to `size` as torchvision's `resize` does. Importing torchvision takes a second."""
    if images.shape[2:] == tuple(size):
        return images
    return F.interpolate(images, tuple(size), mode="bilinear", antialias=True)


def crop_and_resize(
    images: Tensor,
    draws: Tensor,
    *,
    area: tuple[float, float],
    flips: bool,
    size: tuple[int, int] | None = None,
    max_aspect: float = 4 / 3,
) -> Tensor:
    """Apply torchvision's `RandomResizedCrop` (bilinear, antialiased), then a random horizontal flip.

    Args:
        images: The batch.
        draws: `RESIZED_CROP_DRAWS` numbers per image.
        area: The range of the crop's area, as a fraction of the image.
        flips: Whether to flip.
        size: The output height and width. The default is the input size.
        max_aspect: The largest factor between the aspect ratios of the crop and the image.
    """
    height, width = images.shape[-2:]
    areas = height * width * (area[0] + draws[:, :CROP_ATTEMPTS] * (area[1] - area[0]))
    ratios = width / height * torch.exp((2 * draws[:, CROP_ATTEMPTS : 2 * CROP_ATTEMPTS] - 1) * math.log(max_aspect))
    heights = (areas / ratios).sqrt().round().clamp(min=1)
    widths = (areas * ratios).sqrt().round().clamp(min=1)
    is_valid = (heights <= height) & (widths <= width)
    first_valid = is_valid.float().argmax(1, keepdim=True)
    heights = torch.where(is_valid, heights, height).gather(1, first_valid).long()
    widths = torch.where(is_valid, widths, width).gather(1, first_valid).long()
    output_height, output_width = size or (height, width)
    tops = draws_to_indices(draws[:, -3:-2], height - heights + 1)
    lefts = draws_to_indices(draws[:, -2:-1], width - widths + 1)
    rows = _build_resampling_matrices(tops, heights, height, output_height)
    columns = _build_resampling_matrices(lefts, widths, width, output_width)
    if flips:
        columns = torch.where(draws[:, -1, None, None] < 0.5, columns.flip(1), columns)
    return rows[:, None] @ images @ columns.mT[:, None]


def _build_resampling_matrices(start: Tensor, length: Tensor, input_size: int, output_size: int) -> Tensor:
    """Return (images, output_size, input_size) matrices that resample `length` pixels from `start` on one axis."""
    scale = (length / output_size)[:, :, None]
    centers = (torch.arange(output_size, device=start.device)[:, None] + 0.5) * scale
    positions = torch.arange(input_size, device=start.device) + 0.5 - start[:, :, None]
    weights = (1 - (positions - centers).abs() / scale.clamp(min=1)).clamp(min=0)
    weights = weights * ((positions > 0) & (positions < length[:, :, None]))
    return weights / weights.sum(2, keepdim=True)
