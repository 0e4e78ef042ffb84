"""Pixelation, JPEG compression and elastic distortion."""

from functools import lru_cache

import numpy as np
import scipy
from numpy.random import Generator
from PIL import Image

from bench.corruptions.bound_corruption import to_uint8
from bench.corruptions.filters import sample_bilinear, warp_affine
from bench.corruptions.jpeg import decode_jpeg, encode_jpeg, to_pil_image
from bench.corruptions.registry import register_builtin

# The elastic constants are strength, smoothness and jitter, as fractions of the shorter edge.
_IMAGENET_ELASTIC = ((2, 0.7, 0.1), (2, 0.08, 0.2), (0.05, 0.01, 0.02), (0.07, 0.01, 0.02), (0.12, 0.01, 0.02))


@register_builtin(
    cifar=(0.95, 0.9, 0.85, 0.75, 0.65), tiny_imagenet=(0.9, 0.8, 0.7, 0.6, 0.5), imagenet=(0.6, 0.5, 0.4, 0.3, 0.25)
)
def pixelate(image: np.ndarray, scale: float) -> np.ndarray:
    """Reduce the resolution."""
    pil_image = to_pil_image(to_uint8(image))
    width, height = (max(1, int(length * scale)) for length in pil_image.size)
    pixelated = pil_image.resize((width, height), Image.Resampling.BOX).resize(pil_image.size, Image.Resampling.BOX)
    return np.atleast_3d(np.asarray(pixelated)) / 255


@register_builtin(cifar=(80, 65, 58, 50, 40), tiny_imagenet=(65, 58, 50, 40, 25), imagenet=(25, 18, 15, 10, 7))
def jpeg_compression(image: np.ndarray, quality: int) -> np.ndarray:
    """Compress as a low-quality JPEG."""
    return decode_jpeg(encode_jpeg(to_uint8(image), quality)) / 255


@register_builtin(
    cifar=((0, 0, 0.08), (0.05, 0.2, 0.07), (0.08, 0.06, 0.06), (0.1, 0.04, 0.05), (0.1, 0.03, 0.03)),
    tiny_imagenet=((0, 0, 0.08), (0.05, 0.3, 0.06), (0.1, 0.08, 0.06), (0.1, 0.03, 0.03), (0.16, 0.03, 0.02)),
    # ImageNet-C multiplied its constants by 244 where 224 was meant.
    imagenet=[tuple(fraction * 244 / 224 for fraction in constants) for constants in _IMAGENET_ELASTIC],
)
def elastic_transform(
    image: np.ndarray, strength: float, smoothness: float, jitter: float, rng: Generator, *, zero_pad: bool = False
) -> np.ndarray:
    """Apply a random affine transform, then a smooth displacement field."""
    affine_mode, displacement_mode = ("grid-constant", "constant") if zero_pad else ("mirror", "reflect")
    height, width = image.shape[:2]
    size = min(height, width)
    anchors = np.array([(1, 1), (-1, 1), (-1, -1)]) * max(size // 3, 1) + (height // 2, width // 2)
    targets = anchors + rng.uniform(-jitter * size, jitter * size, (3, 2))[:, ::-1]
    inverse = np.linalg.solve(np.column_stack([targets, np.ones(3)]), anchors)
    warped = warp_affine(image, inverse[:2].T, inverse[2], affine_mode)
    offsets = strength * size * _smooth_fields(rng.uniform(-1, 1, (2, height, width))[::-1], smoothness * size)
    return sample_bilinear(warped, np.indices((height, width)) + offsets, displacement_mode)


@register_builtin("elastic_transform", mnist=_IMAGENET_ELASTIC)
def _apply_mnist_elastic(
    image: np.ndarray, strength: float, smoothness: float, jitter: float, rng: Generator
) -> np.ndarray:
    # MNIST-C pads with zeros instead of mirroring the border.
    return elastic_transform(image, strength, smoothness, jitter, rng, zero_pad=True)


def _smooth_fields(fields: np.ndarray, sigma: float) -> np.ndarray:
    """Blur `fields` with mirrored edges. The cosine transform allows a kernel that is wider than the image."""
    gains = np.outer(*(_compute_frequency_response(length, sigma) for length in fields.shape[1:]))
    return scipy.fft.idctn(scipy.fft.dctn(fields, axes=(1, 2)) * gains, axes=(1, 2))


@lru_cache(maxsize=64)
def _compute_frequency_response(length: int, sigma: float) -> np.ndarray:
    impulse = np.eye(1, length)[0]
    blurred = scipy.ndimage.gaussian_filter(impulse, sigma, mode="reflect", truncate=3)
    return scipy.fft.dct(blurred) / scipy.fft.dct(impulse)
