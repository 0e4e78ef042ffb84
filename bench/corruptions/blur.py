"""Gaussian, defocus, motion and zoom blur."""

from functools import cache

import numpy as np
import scipy
from numpy.random import Generator

from bench.corruptions.bound_corruption import to_uint8
from bench.corruptions.filters import apply_gaussian, apply_motion_blur, zoom_center
from bench.corruptions.registry import register_builtin


@register_builtin(cifar=(0.4, 0.6, 0.7, 0.8, 1), tiny_imagenet=(0.5, 0.75, 1, 1.25, 1.5), imagenet=(1, 2, 3, 4, 6))
def gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    """Blur with a Gaussian kernel."""
    return apply_gaussian(image, sigma)


@register_builtin("gaussian_blur", mnist=(1, 2, 3, 4, 6))
def _apply_mnist_gaussian_blur(image: np.ndarray, sigma: float) -> np.ndarray:
    # MNIST-C's generator treats the columns as channels, so it blurs only vertically.
    return apply_gaussian(image, sigma, axes=(0,))


@cache
def _build_disk_kernel(radius: float, sigma: float) -> np.ndarray:
    """Return a normalized disk of `radius` pixels, antialiased by a Gaussian of standard deviation `sigma`."""
    half_size = max(8, int(radius))
    rows, columns = np.mgrid[-half_size : half_size + 1, -half_size : half_size + 1]
    disk = (rows**2 + columns**2 <= radius**2).astype(np.float32)
    # Where the disk touches the border, mirroring adds weight and brightens the image, as in the released data.
    return scipy.ndimage.gaussian_filter(disk / disk.sum(), sigma, mode="mirror", radius=1 if half_size == 8 else 2)


@register_builtin(
    cifar=((0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)),
    tiny_imagenet=((0.5, 0.6), (1, 0.1), (1.5, 0.1), (2.5, 0.01), (3, 0.1)),
    imagenet=((3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)),
)
def defocus_blur(image: np.ndarray, radius: float, sigma: float) -> np.ndarray:
    """Blur with a disk kernel, like an out-of-focus lens."""
    kernel = _build_disk_kernel(radius, sigma).astype(np.float64)[..., None]
    if radius <= 3:
        return scipy.ndimage.correlate(image, kernel[4:-4, 4:-4], mode="mirror")
    half_size = len(kernel) // 2
    padded = np.pad(image, ((half_size, half_size), (half_size, half_size), (0, 0)), "reflect")
    return scipy.signal.fftconvolve(padded, kernel, "valid", axes=(0, 1))


@register_builtin(
    cifar=((6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)),
    tiny_imagenet=((10, 1), (10, 1.5), (10, 2), (10, 2.5), (12, 3)),
    imagenet=((10, 3), (15, 5), (15, 8), (15, 12), (20, 15)),
)
def motion_blur(image: np.ndarray, radius: int, sigma: float, rng: Generator) -> np.ndarray:
    """Blur in a random direction, like a moving camera."""
    return apply_motion_blur(to_uint8(image), radius, sigma, rng.uniform(-45, 45))


_SMALL_IMAGE_ZOOM = ((0.01, 7), (0.01, 12), (0.01, 16), (0.01, 21), (0.01, 26))
_IMAGENET_ZOOM = ((0.01, 12), (0.01, 16), (0.02, 11), (0.02, 13), (0.03, 11))


@register_builtin(cifar=_SMALL_IMAGE_ZOOM, tiny_imagenet=_SMALL_IMAGE_ZOOM, imagenet=_IMAGENET_ZOOM)
def zoom_blur(image: np.ndarray, step: float, copy_count: int) -> np.ndarray:
    """Average enlarged copies, like a zooming camera."""
    image = image.astype(np.float32)
    # The rounding errors of arange determine some crop sizes, so 1 + i * step would give different pixels.
    factors = np.arange(1, 2, step)[:copy_count].tolist()
    return (image + sum(zoom_center(image, factor) for factor in factors)) / (copy_count + 1)
