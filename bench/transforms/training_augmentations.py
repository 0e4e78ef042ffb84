"""Batched AutoAugment, Cutout and Patch Gaussian. `draws` has one row of uniform random numbers per image."""

from functools import cache, partial

import torch
from torch import Tensor

from bench.transforms import color_ops
from bench.transforms.augment import draws_to_indices
from bench.transforms.pixel_ops import (
    apply_affine,
    apply_masked,
    autocontrast,
    equalize,
    posterize,
    smooth_images,
    solarize,
)

AUTOAUGMENT_DRAWS = 5  # One selects the sub-policy. Each of its two operations takes one to apply and one for its sign.
PATCH_GAUSSIAN_DRAWS = 4
FILL_VALUE = 128 / 255
AFFINE_OPERATIONS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
# Each takes images and a signed magnitude from -1 to 1.
COLOR_OPERATIONS = {
    "Brightness": lambda images, magnitude: color_ops.adjust_brightness(images, 1 + 0.9 * magnitude),
    "Color": lambda images, magnitude: color_ops.adjust_saturation(images, 1 + 0.9 * magnitude),
    "Contrast": lambda images, magnitude: color_ops.adjust_contrast(images, 1 + 0.9 * magnitude),
    "Sharpness": lambda images, magnitude: torch.lerp(smooth_images(images), images, 1 + 0.9 * magnitude),
    "Posterize": lambda images, magnitude: posterize(images, 8 - (4 * magnitude.abs()).round()),
    "Solarize": lambda images, magnitude: solarize(images, 1 - magnitude.abs()),
    "AutoContrast": autocontrast,
    "Equalize": equalize,
    "Invert": lambda images, _: 1 - images,
}


@cache
def _load_sub_policies(policy: str, device: torch.device) -> Tensor:
    """Return torchvision's policy table, of shape (sub-policies, 2, 3): operation index, probability and magnitude."""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    names, table = [*AFFINE_OPERATIONS, *COLOR_OPERATIONS], AutoAugment(AutoAugmentPolicy(policy)).policies
    rows = [[(names.index(name), prob, (level or 0) / 9) for name, prob, level in steps] for steps in table]
    return torch.tensor(rows, device=device)


def apply_autoaugment(images: Tensor, draws: Tensor, policy: str) -> Tensor:
    """Apply AutoAugment (Cubuk et al. 2019) to each image. `policy` is "cifar10" or "imagenet"."""
    table = _load_sub_policies(policy, images.device)
    height, width = images.shape[2:]
    images, affine_limits = images.clamp(0, 1), (0.3, 0.3, 150 / 331 * width, 150 / 331 * height, 30)
    sub_policies = table[draws_to_indices(draws[:, 0], len(table))]
    for step, step_draws in zip(sub_policies.unbind(1), draws[:, 1:].chunk(2, 1), strict=True):
        selected = torch.where(step_draws[:, 0] < step[:, 1], step[:, 0], -1)
        magnitudes = torch.where(step_draws[:, 1] < 0.5, -step[:, 2], step[:, 2])
        affine = torch.stack([(selected == index) * magnitudes * limit for index, limit in enumerate(affine_limits)], 1)
        affine[:, 2:4].trunc_()  # Translate by whole pixels.
        images = apply_masked(affine.any(1), partial(apply_affine, fill=FILL_VALUE, mode="nearest"), images, affine)
        for index, operation in enumerate(COLOR_OPERATIONS.values(), len(AFFINE_OPERATIONS)):
            images = apply_masked(selected == index, operation, images, magnitudes.view(-1, 1, 1, 1))
        images = images.clamp(0, 1)
    return images


def apply_cutout(images: Tensor, draws: Tensor) -> Tensor:
    """Fill a random square of half the image size with gray."""
    return images.masked_fill(_make_square_mask(images, draws, images.shape[2] // 2), FILL_VALUE)


def apply_patch_gaussian(images: Tensor, draws: Tensor, *, random_size: bool) -> Tensor:
    """Add Gaussian noise with a standard deviation of up to 1 to a random square (Lopes et al. 2019).

    The square measures 25/32 of the image size or, with `random_size`, anything up to the image size.
    """
    image_size = images.shape[2]
    patch_size = 1 + draws_to_indices(draws[:, 3:], image_size) if random_size else round(image_size * 25 / 32)
    mask = _make_square_mask(images, draws, patch_size)
    return (images + mask * draws[:, 2].view(-1, 1, 1, 1) * torch.randn_like(images)).clamp(0, 1)


def _make_square_mask(images: Tensor, draws: Tensor, size: int | Tensor) -> Tensor:
    """Return a square mask centered on the pixel that the first two draws select, clipped at the image borders."""
    rows, columns = (
        torch.arange(length, device=images.device) - draws_to_indices(draws[:, axis, None], length) + size // 2
        for axis, length in enumerate(images.shape[2:])
    )
    return ((rows >= 0) & (rows < size))[:, None, :, None] & ((columns >= 0) & (columns < size))[:, None, None, :]
