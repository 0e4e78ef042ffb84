"""The snow and fog corruptions."""

import numpy as np
from numpy.random import Generator

from bench.corruptions.bound_corruption import to_uint8
from bench.corruptions.filters import apply_motion_blur, to_grayscale, zoom_center
from bench.corruptions.registry import register_builtin

MAX_FRACTAL_SIZE = 4096  # the fractal is periodic, so it tiles a larger image seamlessly


@register_builtin(
    cifar=(
        (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
    ),
    tiny_imagenet=(
        (0.1, 0.2, 1, 0.6, 8, 3, 0.8),
        (0.1, 0.2, 1, 0.5, 10, 4, 0.8),
        (0.15, 0.3, 1.75, 0.55, 10, 4, 0.7),
        (0.25, 0.3, 2.25, 0.6, 12, 6, 0.65),
        (0.3, 0.3, 1.25, 0.65, 14, 12, 0.6),
    ),
    imagenet=(
        (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
        (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
        (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
        (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
    ),
)
def snow(
    image: np.ndarray,
    mean: float,
    std: float,
    flake_size: float,
    threshold: float,
    radius: int,
    sigma: float,
    image_weight: float,
    rng: Generator,
) -> np.ndarray:
    """Brighten the image and overlay falling snow."""
    flakes = zoom_center(rng.normal(mean, std, (*image.shape[:2], 1)), flake_size)
    flakes = apply_motion_blur(to_uint8(flakes * (flakes >= threshold)), radius, sigma, rng.uniform(-135, -45))
    whitened = image_weight * image + (1 - image_weight) * np.maximum(image, 1.5 * to_grayscale(image) + 0.5)
    return whitened + flakes + flakes[::-1, ::-1]


def _generate_plasma(size: int, decay: float, rng: Generator) -> np.ndarray:
    """Return a periodic diamond-square fractal in [0, 1]. `size` must be a power of two."""
    corners, roughness = np.zeros((1, 1)), 100.0
    while (count := len(corners)) < size:
        noise = rng.uniform(-(roughness**2), roughness**2, (3, count, count))
        next_indices, previous_indices = np.arange(1, count + 1) % count, np.arange(-1, count - 1)
        vertical_sums, horizontal_sums = corners + corners[next_indices], corners + corners[:, next_indices]
        centers = (vertical_sums + vertical_sums[:, next_indices]) / 4 + noise[0]
        refined = np.empty((2 * count, 2 * count))
        refined[::2, ::2], refined[1::2, 1::2] = corners, centers
        refined[::2, 1::2] = (horizontal_sums + centers + centers[previous_indices]) / 4 + noise[1]
        refined[1::2, ::2] = (vertical_sums + centers + centers[:, previous_indices]) / 4 + noise[2]
        corners, roughness = refined, roughness / decay
    return (corners - corners.min()) / np.ptp(corners)


_IMAGENET_FOG = ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))


@register_builtin(
    cifar=((0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)),
    tiny_imagenet=((0.4, 3), (0.7, 3), (1, 2.5), (1.5, 2), (2, 1.75)),
    imagenet=_IMAGENET_FOG,
)
def fog(image: np.ndarray, density: float, decay: float, rng: Generator, *, min_size: int = 2) -> np.ndarray:
    """Overlay fractal fog."""
    height, width = image.shape[:2]
    size = min(1 << (max(height, width, min_size) - 1).bit_length(), MAX_FRACTAL_SIZE)
    layer = _generate_plasma(size, decay, rng)[np.arange(height) % size][:, np.arange(width) % size, None]
    max_value = image.max()
    return (image + density * layer) * max_value / (max_value + density)


@register_builtin("fog", mnist=_IMAGENET_FOG)
def _apply_mnist_fog(image: np.ndarray, density: float, decay: float, rng: Generator) -> np.ndarray:
    # MNIST-C uses a corner of ImageNet-C's fractal.
    return fog(image, density, decay, rng, min_size=256)
