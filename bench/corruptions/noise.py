"""Noise corruptions. All but `brown_noise` draw independently for every pixel and channel."""

import numpy as np
from numpy.random import Generator

from bench.corruptions.registry import register_builtin


@register_builtin(
    cifar=(0.04, 0.06, 0.08, 0.09, 0.10),
    tiny_imagenet=(0.04, 0.08, 0.12, 0.15, 0.18),
    imagenet=(0.08, 0.12, 0.18, 0.26, 0.38),
)
def gaussian_noise(image: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    """Add Gaussian noise."""
    return image + rng.normal(0, sigma, image.shape)


@register_builtin(cifar=(500, 250, 100, 75, 50), tiny_imagenet=(250, 100, 50, 30, 15), imagenet=(60, 25, 12, 5, 3))
def shot_noise(image: np.ndarray, photon_count: int, rng: Generator) -> np.ndarray:
    """Apply Poisson noise, as in low light."""
    return rng.poisson(image * photon_count) / photon_count


@register_builtin(
    cifar=(0.01, 0.02, 0.03, 0.05, 0.07),
    tiny_imagenet=(0.01, 0.02, 0.05, 0.08, 0.14),
    imagenet=(0.03, 0.06, 0.09, 0.17, 0.27),
)
def impulse_noise(image: np.ndarray, probability: float, rng: Generator) -> np.ndarray:
    """Apply salt-and-pepper noise to each channel."""
    draws = rng.random(image.shape)
    return np.where(draws < probability, draws < probability / 2, image)


@register_builtin(
    cifar=(0.06, 0.10, 0.12, 0.16, 0.20),
    tiny_imagenet=(0.15, 0.20, 0.25, 0.30, 0.35),
    imagenet=(0.15, 0.20, 0.35, 0.45, 0.60),
)
def speckle_noise(image: np.ndarray, sigma: float, rng: Generator) -> np.ndarray:
    """Apply multiplicative Gaussian noise."""
    return image + image * rng.normal(0, sigma, image.shape)


# No constants are published for 28 or 64 pixels. The noise scales with the image, so those sizes use CIFAR's.
_CIFAR_STDS = (16, 25.6, 35.2, 41.6, 44.8)


@register_builtin(cifar=_CIFAR_STDS, tiny_imagenet=_CIFAR_STDS, imagenet=(6.4, 12.8, 19.2, 25.6, 32), mnist=_CIFAR_STDS)
def brown_noise(image: np.ndarray, std_gray_levels: float, rng: Generator) -> np.ndarray:
    """Add low-frequency colored noise, the brownish noise of Mintun et al."""
    height, width, channel_count = image.shape
    # The noise is drawn on a grid of even size, large enough to have a nonzero variance, and then cropped.
    half_height, half_width = (max(2, (length + 1) // 2) for length in (height, width))
    rows, columns = np.ogrid[-half_height:half_height, -half_width:half_width]
    phases = np.exp(1j * rng.uniform(0, 2 * np.pi, (channel_count, 2 * half_height, half_width)))
    spectrum = np.concatenate([phases, phases[:, ::-1, ::-1]], axis=2) / (1 + rows**2 + columns**2)
    noise = np.fft.ifft2(np.fft.ifftshift(spectrum, axes=(1, 2))).real
    # As published, the mean is not subtracted, which causes a color cast.
    noise = noise / noise.std(axis=(1, 2), keepdims=True)
    return image + std_gray_levels / 255 * noise[:, :height, :width].transpose(1, 2, 0)
