"""Augmented views of test images: weak views, torchvision's policies, MEMO's AugMix views and CoTTA's views."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.transforms import color_ops
from bench.transforms.augment import RESIZED_CROP_DRAWS, crop_and_resize, expand_draws, pad_and_crop, repeat_images
from bench.transforms.augmix import AUGMIX_DRAWS, apply_augmix
from bench.transforms.warps import sample_pixels

WeakView = Literal["resized-crop", "crop", "shift", "flip"]
AugMixStrength = Annotated[float, Range(0.1, 10)]
PaddingMode = Literal["border", "reflection"]

WEAK_VIEW_DRAWS = RESIZED_CROP_DRAWS
WEAK_VIEW_UPSCALE = 8 / 7  # 32 pixels become 36, and 224 become 256.
COTTA_JITTER_RANGES: color_ops.JitterRanges = {
    color_ops.adjust_brightness: (0.6, 1.4),
    color_ops.adjust_contrast: (0.7, 1.3),
    color_ops.adjust_saturation: (0.5, 1.5),
    color_ops.adjust_hue: (-0.06, 0.06),
    color_ops.adjust_gamma: (0.7, 1.3),
}
COTTA_BLUR_RADIUS = 2
COTTA_NOISE_STD = 0.005
_COTTA_DRAW_COUNTS = [2 * len(COTTA_JITTER_RANGES), 4, 1, 1, 1]
COTTA_DRAWS = sum(_COTTA_DRAW_COUNTS)


def make_weak_view(images: Tensor, draws: Tensor, kind: WeakView, flips: bool) -> Tensor:
    """Crop at random and, if `flips`, flip at random. `draws` holds `WEAK_VIEW_DRAWS` numbers per image.

    The `kind` "resized-crop" or "crop" crops the upscaled image, "shift" crops the padded image, and "flip" only flips.
    """
    if kind in ("shift", "flip"):
        return pad_and_crop(images, draws, 4 if kind == "shift" else 0, flips)
    size = images.shape[-2], images.shape[-1]
    upscaled = F.interpolate(images, [int(length * WEAK_VIEW_UPSCALE) for length in size], mode="bilinear")
    area_ratio = images[0, 0].numel() / upscaled[0, 0].numel()
    area, max_aspect = ((0.8, 1.0), 4 / 3) if kind == "resized-crop" else ((area_ratio, area_ratio), 1.0)
    return crop_and_resize(upscaled, draws, area=area, max_aspect=max_aspect, flips=flips, size=size)


def apply_torchvision_policy(images: Tensor, name: Literal["randaugment", "autoaugment"]) -> Tensor:
    """Augment each image with torchvision's policy `name`, which samples from torch's global generator."""
    from torchvision.transforms import v2

    policy = v2.AutoAugmentPolicy.CIFAR10 if images.shape[-1] <= 64 else v2.AutoAugmentPolicy.IMAGENET
    transform = v2.RandAugment() if name == "randaugment" else v2.AutoAugment(policy)
    return torch.stack([transform(image) for image in (images * 255).round().byte().cpu()]).to(images.device) / 255


@dataclass(frozen=True)
class AugMixViews:
    """MEMO's `count` views of an image: the dataset's training augmentation, then `augmix`."""

    stream: bench.Stream
    count: int
    strength: float
    fill: float

    def sample_draws(self) -> Tensor:
        """Return the draws for the stream's current batch."""
        return self.stream.draws(self.count, self.stream.augmentation.draw_count + AUGMIX_DRAWS)

    def __call__(self, images: Tensor, draws: Tensor) -> Tensor:
        """Return views of the shape (images, count, channels, height, width)."""
        draws = draws.flatten(0, 1)
        cropped = self.stream.augmentation(repeat_images(images, self.count), draws[:, :-AUGMIX_DRAWS])
        views = apply_augmix(cropped, draws[:, -AUGMIX_DRAWS:], strength=self.strength, fill=self.fill)
        return views.unflatten(0, (-1, self.count))


def make_cotta_view(
    images: Tensor, draws: Tensor, *, flips: bool, padding_mode: PaddingMode = "border", blur_and_noise: bool = True
) -> Tensor:
    """Apply CoTTA's augmentation: color jitter, a small affine transform, blur, noise and a flip.

    Args:
        images: The batch.
        draws: `COTTA_DRAWS` numbers per image. As in the released code, the first row applies to the whole batch.
        flips: Whether to apply a random horizontal flip.
        padding_mode: How `grid_sample` extends the image for the affine transform.
        blur_and_noise: Whether to apply Gaussian blur and Gaussian noise.
    """
    jitter, affine, sigma, flip, noise = draws[:1].expand(len(images), -1).split(_COTTA_DRAW_COUNTS, 1)
    images = color_ops.jitter_colors(images.clamp(0, 1), jitter, COTTA_JITTER_RANGES)
    images = _apply_cotta_affine(images, 2 * affine[0] - 1, padding_mode, COTTA_BLUR_RADIUS if blur_and_noise else 0)
    if blur_and_noise:
        images = color_ops.apply_gaussian_blur(images, color_ops.scale_draws(sigma, 0.001, 0.5), COTTA_BLUR_RADIUS)
        noise_draws = expand_draws(noise[0], images.numel()).view(images.shape)
        images = images + COTTA_NOISE_STD * 2**0.5 * (2 * noise_draws - 1).erfinv()
    if flips:
        images = torch.where(flip[0] < 0.5, images.flip(3), images)
    return images.clamp(0, 1)


def _apply_cotta_affine(images: Tensor, parameters: Tensor, padding_mode: PaddingMode, margin: int) -> Tensor:
    """Pad by half the image size, apply torchvision's `affine` and crop the center plus `margin`, in one resampling."""
    height, width = images.shape[2:]
    rotation, shift_x, shift_y, zoom = parameters  # Each is in [-1, 1].
    angle, scale = (rotation * 15).deg2rad(), 1 + zoom * 0.1
    cos, sin = angle.cos() / scale, angle.sin() / scale
    x, y = (
        torch.arange(-margin, length + margin, device=images.device) - (length - 1) / 2 - (shift * length / 8).round()
        for length, shift in ((width, shift_x), (height, shift_y))
    )
    source_x = (cos * x + sin * y[:, None]) / max(width - 1, 1) * 2
    source_y = (cos * y[:, None] - sin * x) / max(height - 1, 1) * 2
    return sample_pixels(images, source_x, source_y, padding_mode=padding_mode, align_corners=True)


def predict_multiscale(predict: Callable[[Tensor], Tensor], images: Tensor, view_count: int, *, flips: bool) -> Tensor:
    """Average per-pixel logits over `view_count` / 2 scales from 0.5 to 2 and, if `flips`, their mirror images."""
    size, outputs = images.shape[2:], []
    for scale in np.linspace(0.5, 2, (view_count + 1) // 2) if view_count > 2 else [1]:
        scaled = F.interpolate(images, [max(1, round(scale * length)) for length in size], mode="bilinear")
        for flip_dims in ([], [3]) if flips else ([],):
            outputs.append(F.interpolate(predict(scaled.flip(flip_dims)).flip(flip_dims), size, mode="bilinear"))
    return torch.stack(outputs).mean(0)
