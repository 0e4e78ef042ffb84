"""Brightness, contrast and saturation corruptions."""

import numpy as np
import skimage

from bench.corruptions.filters import match_channels, to_grayscale
from bench.corruptions.registry import register_builtin

_BRIGHTNESS = (0.1, 0.2, 0.3, 0.4, 0.5)
_CONTRAST = (0.4, 0.3, 0.2, 0.1, 0.05)
_IMAGENET_SATURATE = ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))


@register_builtin(cifar=(0.05, 0.1, 0.15, 0.2, 0.3), tiny_imagenet=_BRIGHTNESS, imagenet=_BRIGHTNESS)
def brightness(image: np.ndarray, offset: float) -> np.ndarray:
    """Increase the brightness."""
    # With hue and saturation fixed, each channel is a constant fraction of the HSV value. Black counts as gray.
    value = np.maximum.reduce(np.dsplit(image, image.shape[2]))
    return np.divide(image, value, out=np.ones_like(image), where=value > 0) * np.minimum(value + offset, 1)


@register_builtin(cifar=(0.75, 0.5, 0.4, 0.3, 0.15), tiny_imagenet=_CONTRAST, imagenet=_CONTRAST)
def contrast(image: np.ndarray, factor: float) -> np.ndarray:
    """Reduce the contrast."""
    means = image.mean(axis=(0, 1))
    return (image - means) * factor + means


@register_builtin(
    cifar=((0.3, 0), (0.1, 0), (1.5, 0), (2, 0.1), (2.5, 0.2)),
    tiny_imagenet=((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (30, 0.2)),
    imagenet=_IMAGENET_SATURATE,
)
def saturate(image: np.ndarray, factor: float, offset: float) -> np.ndarray:
    """Reduce or increase the color saturation."""
    channels = np.dsplit(image, image.shape[2])
    value = np.maximum.reduce(channels)
    chroma = value - np.minimum.reduce(channels)
    saturation = np.divide(chroma, value, out=np.zeros_like(value), where=value > 0)
    # The hue is each channel's position from the maximum (0) to the minimum (1). HSV assigns gray the hue of red.
    hue = np.divide(value - image, chroma, out=np.ones_like(value) * (0, 1, 1), where=chroma > 0)
    return match_channels(value * (1 - hue * np.clip(factor * saturation + offset, 0, 1)), image)


@register_builtin("saturate", mnist=_IMAGENET_SATURATE)
def _apply_mnist_saturate(image: np.ndarray, factor: float, offset: float) -> np.ndarray:
    # MNIST-C's generator changes hue and value along with saturation.
    hsv = np.clip(to_grayscale(image) * (0, 0, factor) + offset, 0, 1)
    return np.broadcast_to(skimage.color.rgb2gray(skimage.color.hsv2rgb(hsv))[..., None], image.shape)
