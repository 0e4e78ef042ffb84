"""The corruptions specific to MNIST-C. Their patterns are defined on a 28×28 grid and scaled to the image."""

import math
from itertools import pairwise

import numpy as np
import skimage
from numpy.random import Generator

from bench.corruptions.filters import warp_affine
from bench.corruptions.registry import register_builtin

GRID_SIZE = 28
LINE_RADIUS = 2.3
ANGLES_RADIANS = (0.2, 0.4, 0.6, 0.8, 1.0)
ONE_SEVERITY = ((),)


def _warp_about_center(image: np.ndarray, rows: tuple[float, float], columns: tuple[float, float]) -> np.ndarray:
    matrix, center = np.array([rows, columns]), (np.array(image.shape[:2]) - 1) / 2
    return warp_affine(image, matrix, center - matrix @ center, "grid-constant")


@register_builtin(mnist=ANGLES_RADIANS)
def shear(image: np.ndarray, angle: float, rng: Generator) -> np.ndarray:
    """Shear to the left or right."""
    # This is the shear of scikit-image when MNIST-C was released, which also stretched the rows.
    return _warp_about_center(image, (math.cos(angle), 0), (-math.sin(angle * rng.choice([-1, 1])), 1))


@register_builtin(mnist=ANGLES_RADIANS)
def rotate(image: np.ndarray, angle: float, rng: Generator) -> np.ndarray:
    """Rotate in a random direction."""
    cos, sin = math.cos(angle), math.sin(angle * rng.choice([-1, 1]))
    return _warp_about_center(image, (cos, sin), (-sin, cos))


@register_builtin(mnist=(0.9, 0.8, 0.7, 0.6, 0.5))
def scale(image: np.ndarray, factor: float) -> np.ndarray:
    """Shrink the content toward the center."""
    return _warp_about_center(image, (1 / factor, 0), (0, 1 / factor))


@register_builtin(mnist=(1, 2, 3, 4, 5))
def translate(image: np.ndarray, distance: int, rng: Generator) -> np.ndarray:
    """Translate along a random diagonal."""
    return warp_affine(image, np.eye(2), distance * rng.choice([-1, 1], 2)[::-1], "grid-constant")


def _get_grid_coordinates(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each pixel's row and column on the 28×28 grid, shaped to broadcast against the image."""
    rows, columns = (np.arange(length) * GRID_SIZE / length for length in image.shape[:2])
    return rows[:, None, None], columns[:, None]


def _draw_line(image: np.ndarray, start: complex, end: complex) -> np.ndarray:
    """Return an antialiased line from `start` (left) to `end` (right). A point is complex(column, row)."""
    rows, columns = _get_grid_coordinates(image)
    slope = (end - start).imag / (end - start).real
    proximity = 1 - abs(rows - start.imag - slope * (columns - start.real)) / LINE_RADIUS
    intensity = 1 + np.log(np.maximum(proximity, 1 / math.e))
    return intensity * (columns >= math.floor(start.real)) * (columns < math.ceil(end.real))


@register_builtin(mnist=ONE_SEVERITY)
def stripe(image: np.ndarray) -> np.ndarray:
    """Invert the left and right quarters."""
    _, columns = _get_grid_coordinates(image)
    return np.where((columns < 7) | (columns >= 21), 1 - image, image)


@register_builtin(mnist=ONE_SEVERITY)
def dotted_line(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw a dotted line across the image."""
    first_row, last_row = rng.integers(0, GRID_SIZE - 1, 2)
    _, columns = _get_grid_coordinates(image)
    return image + _draw_line(image, complex(0, first_row), complex(GRID_SIZE - 1, last_row)) * (columns % 4 >= 2)


@register_builtin(mnist=ONE_SEVERITY)
def zigzag(image: np.ndarray, rng: Generator) -> np.ndarray:
    """Draw a zigzag line across the image."""
    start = complex(2, rng.integers(0, GRID_SIZE - 1))
    direction = complex(23, rng.integers(-5, 5))
    length = abs(direction)
    # Real parts are along `direction`, imaginary parts across it. As published, the last segment ends off the axis.
    vertices = [0, *(complex(2 + 4 * index, 2 * (-1) ** index) for index in range(6)), length - 1j / (length - 20)]
    points = [start + vertex * direction / length for vertex in vertices]
    return image + sum(_draw_line(image, *segment) for segment in pairwise(points))


@register_builtin(mnist=ONE_SEVERITY)
def canny_edges(image: np.ndarray) -> np.ndarray:
    """Keep only the edges that the Canny detector finds."""
    return np.dstack([skimage.feature.canny(plane) for plane in np.moveaxis(image, 2, 0)]).astype(np.float64)
