"""Batched versions of torchvision's color jitter and Gaussian blur.

Images have values in [0, 1]. An operation's parameter has the shape (images, 1, 1, 1).
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.transforms.pixel_ops import ImageOperation, apply_masked

JitterRanges = Mapping[ImageOperation, tuple[float, float]]
GRAYSCALE_WEIGHTS = (0.2989, 0.587, 0.114)


def to_grayscale(images: Tensor) -> Tensor:
    """Convert NCHW `images` to one channel. Images that already have one channel are returned unchanged."""
    if images.shape[1] == 1:
        return images
    red, green, blue = (weight * images[:, index, None] for index, weight in enumerate(GRAYSCALE_WEIGHTS))
    return red + green + blue


def adjust_brightness(images: Tensor, factor: Tensor) -> Tensor:
    """Multiply the pixel values by `factor`."""
    return (images * factor).clamp(0, 1)


def adjust_contrast(images: Tensor, factor: Tensor) -> Tensor:
    """Scale each pixel's distance from the image's mean gray value by `factor`."""
    return torch.lerp(to_grayscale(images).mean((1, 2, 3), keepdim=True), images, factor).clamp(0, 1)


def adjust_saturation(images: Tensor, factor: Tensor) -> Tensor:
    """Scale each pixel's distance from its gray value by `factor`."""
    return torch.lerp(to_grayscale(images), images, factor).clamp(0, 1)


def adjust_gamma(images: Tensor, exponent: Tensor) -> Tensor:
    """Raise the pixel values to the power `exponent`."""
    return images.pow(exponent)


def adjust_hue(images: Tensor, shift: Tensor) -> Tensor:
    """Rotate the hue by `shift`, a fraction of the hue circle. Grayscale images are unchanged."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, 1)
    maximum = images.amax(1, keepdim=True)
    chroma = maximum - images.amin(1, keepdim=True)
    green_or_blue_hue = torch.where(green == maximum, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(red == maximum, green - blue, green_or_blue_hue) / chroma.clamp(min=1e-12) + 6 * shift
    phase = (hue + torch.arange(5, 0, -2, device=images.device).view(3, 1, 1)) % 6
    return maximum - chroma * torch.minimum(phase, 4 - phase).clamp(0, 1)


def scale_draws(draws: Tensor, low: float, high: float) -> Tensor:
    """Convert one uniform draw per image to an operation parameter in [`low`, `high`)."""
    return (low + draws * (high - low)).reshape(-1, 1, 1, 1)


def jitter_colors(images: Tensor, draws: Tensor, ranges: JitterRanges) -> Tensor:
    """Apply the operations of `ranges` with random parameters, in a random order per image.

    A row of `draws` holds one number per operation for its parameter, then one per operation as its sort key.
    """
    values = [scale_draws(draws[:, index], *bounds) for index, bounds in enumerate(ranges.values())]
    for operation_indices in draws[:, len(ranges) :].argsort(dim=1, stable=True).unbind(1):
        for index, operation in enumerate(ranges):
            images = apply_masked(operation_indices == index, operation, images, values[index])
    return images


def apply_gaussian_blur(padded_images: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur images that are already padded by `radius` pixels, and return them without the padding."""
    count, channels, height, width = padded_images.shape
    offsets = torch.arange(-radius, radius + 1, device=padded_images.device)
    kernels = (-0.5 * (offsets / sigma).square()).softmax(3).expand(count, channels, 1, -1).flatten(0, 1)[:, None]
    planes = F.conv2d(padded_images.reshape(1, -1, height, width), kernels, groups=len(kernels))
    return F.conv2d(planes, kernels.mT, groups=len(kernels)).reshape(count, channels, height - 2 * radius, -1)
