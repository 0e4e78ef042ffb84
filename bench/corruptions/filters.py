"""Image operations that several corruptions share. Images are float HWC arrays unless stated otherwise."""

import math
from functools import lru_cache

import numpy as np
import scipy

LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def to_grayscale(image: np.ndarray) -> np.ndarray:
    """Return the luminance of `image` as one channel. The last axis holds the channels."""
    return image if image.shape[-1] == 1 else (image * LUMA_WEIGHTS).sum(axis=-1, keepdims=True)


def match_channels(colors: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Return the RGB array `colors`, converted to grayscale if `image` has one channel."""
    return to_grayscale(colors) if image.shape[2] == 1 else colors


def apply_gaussian(image: np.ndarray, sigma: float, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """Blur `image` along `axes` with a Gaussian of standard deviation `sigma`, repeating the edge pixels."""
    return scipy.ndimage.gaussian_filter(image, sigma, mode="nearest", axes=axes)


def apply_motion_blur(pixels: np.ndarray, radius: int, sigma: float, degrees: float) -> np.ndarray:
    """Apply ImageMagick's motion blur to uint8 `pixels`, and return floats in [0, 1].

    The kernel is half a Gaussian of `2 * radius + 1` taps in the direction `degrees`, so it also shifts the image.
    """
    padding = 2 * radius
    steps = np.arange(padding + 1)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    angle = math.radians(degrees)
    tops, lefts = padding + np.ceil(np.outer((math.sin(angle), math.cos(angle)), steps) - 0.5).astype(int)
    padded = np.pad(pixels.astype(np.float32), ((padding, padding), (padding, padding), (0, 0)), "edge")
    height, width = pixels.shape[:2]
    total = np.zeros(pixels.shape, np.float32)
    for weight, top, left in zip((weights / weights.sum()).tolist(), tops, lefts, strict=True):
        total += weight * padded[top : top + height, left : left + width]
    # ImageMagick 6 rounds to 16 bits, then truncates to 8.
    return ((total * 257).round().astype(np.uint16) // 257) / 255


def build_interpolation_matrix(coordinates: np.ndarray, length: int) -> scipy.sparse.csr_array:
    """Return the matrix that linearly interpolates an axis of `length` pixels at `coordinates`."""
    coordinates = np.clip(coordinates, 0, length - 1)
    lower = coordinates.astype(int)
    weights = np.stack([1 - (coordinates - lower), coordinates - lower], axis=1).astype(np.float32)
    columns = np.stack([lower, np.minimum(lower + 1, length - 1)], axis=1)
    row_offsets = np.arange(0, weights.size + 1, 2)
    return scipy.sparse.csr_array((weights.ravel(), columns.ravel(), row_offsets), (len(coordinates), length))


def resample_image(image: np.ndarray, rows: scipy.sparse.csr_array, columns: scipy.sparse.csr_array) -> np.ndarray:
    """Apply the interpolation matrices `rows` and `columns`. This is several times faster than SciPy's samplers."""
    height, width, channel_count = image.shape
    transposed = (rows @ image.reshape(height, -1)).reshape(-1, width, channel_count).transpose(1, 2, 0)
    return (columns @ transposed.reshape(width, -1)).reshape(columns.shape[0], channel_count, -1).transpose(2, 0, 1)


@lru_cache(maxsize=256)
def _build_zoom_matrix(length: int, factor: float) -> scipy.sparse.csr_array:
    crop_length = math.ceil(length / factor)
    zoomed_length = round(crop_length * factor)
    coordinates = (length - crop_length) // 2 + np.linspace(0, crop_length - 1, zoomed_length)
    return build_interpolation_matrix(coordinates[(zoomed_length - length) // 2 :][:length], length)


def zoom_center(image: np.ndarray, factor: float) -> np.ndarray:
    """Enlarge the center of `image` by `factor`, keeping the image's shape."""
    return resample_image(image, _build_zoom_matrix(image.shape[0], factor), _build_zoom_matrix(image.shape[1], factor))


def sample_bilinear(image: np.ndarray, coordinates: np.ndarray, mode: str) -> np.ndarray:
    """Sample `image` at `coordinates`, a (2, H, W) array of rows and columns. `mode` is a SciPy border mode."""
    planes = np.moveaxis(image, 2, 0)
    return np.dstack([scipy.ndimage.map_coordinates(plane, coordinates, order=1, mode=mode) for plane in planes])


def warp_affine(image: np.ndarray, matrix: np.ndarray, offset: np.ndarray, mode: str) -> np.ndarray:
    """Return the image whose pixel p = (row, column) is `image` at `matrix @ p + offset`, with the border `mode`."""
    rows, columns = np.indices(image.shape[:2])
    coordinates = [a * rows + b * columns + c for (a, b), c in zip(matrix, offset, strict=True)]
    return sample_bilinear(image, np.array(coordinates), mode)
