"""Batched AugMix (Hendrycks et al. 2020), driven by uniform draws with one row per image."""

from functools import partial

import torch
from torch import Tensor

from bench.transforms.augment import draws_to_indices, repeat_images
from bench.transforms.pixel_ops import apply_affine, apply_masked, autocontrast, equalize, posterize, solarize

CHAIN_COUNT = 3
MAX_DEPTH = 3
AFFINE_OPERATION_COUNT = 5  # These have the lowest operation indices.
PIXEL_OPERATION_COUNT = 4
# The weight of the mixture; then each chain's weight and depth, and each step's operation, level and sign.
AUGMIX_DRAWS = 1 + CHAIN_COUNT * (2 + 3 * MAX_DEPTH)


def apply_augmix(images: Tensor, draws: Tensor, *, strength: float = 3.0, fill: float = 0.0) -> Tensor:
    """Mix each image with three chains of one to three random operations.

    Args:
        images: A batch with values in [0, 1].
        draws: `AUGMIX_DRAWS` numbers per image.
        strength: The maximum level of an operation, on a scale up to 10.
        fill: The gray value of pixels that an affine operation reads from outside the image.
    """
    chain_draws = draws[:, 1:].reshape(len(images) * CHAIN_COUNT, -1)
    depths = 1 + draws_to_indices(chain_draws[:, 1], MAX_DEPTH)
    chains = repeat_images(images.clamp(0, 1), CHAIN_COUNT)
    for step, step_draws in enumerate(chain_draws[:, 2:].chunk(MAX_DEPTH, 1)):
        choices = draws_to_indices(step_draws[:, 0], AFFINE_OPERATION_COUNT + PIXEL_OPERATION_COUNT)
        indices = torch.where(step < depths, choices, -1)
        levels = 0.1 + step_draws[:, 1] * (strength - 0.1)
        chains = _apply_operations(chains, indices, levels, torch.where(step_draws[:, 2] < 0.5, -1, 1), fill)
    # Exponential variates divided by their sum follow Dirichlet(1, 1, 1).
    weights = 1e-12 - (-chain_draws[:, 0]).log1p().view(-1, CHAIN_COUNT, 1, 1, 1)
    mixture = (weights / weights.sum(1, keepdim=True) * chains.unflatten(0, (-1, CHAIN_COUNT))).sum(1)
    return torch.lerp(images, mixture, draws[:, 0].view(-1, 1, 1, 1))


def _apply_operations(images: Tensor, indices: Tensor, levels: Tensor, signs: Tensor, fill: float) -> Tensor:
    """Apply to each image the operation at its entry of `indices`, or none for -1."""
    height, width = images.shape[2:]
    shear, shifts_and_angle = 0.03 * levels, [(levels * scale).floor() for scale in (width / 30, height / 30, 3)]
    is_selected = indices[:, None] == torch.arange(AFFINE_OPERATION_COUNT, device=images.device)
    affine = torch.stack([shear, shear, *shifts_and_angle], 1) * signs[:, None] * is_selected
    images = apply_masked(affine.any(1), partial(apply_affine, fill=fill), images, affine)
    pixel_operations = (
        (autocontrast, levels),
        (equalize, levels),
        (posterize, 4 - (0.4 * levels).floor()),
        (solarize, (255.5 - (25.6 * levels).floor()) / 255),
    )
    for index, (operation, values) in enumerate(pixel_operations, AFFINE_OPERATION_COUNT):
        images = apply_masked(indices == index, operation, images, values.view(-1, 1, 1, 1))
    return images
