"""The spatter corruption. Its water drops reproduce the arithmetic of OpenCV, which the authors used."""

import numpy as np
import scipy
from numpy.random import Generator

from bench.corruptions.filters import apply_gaussian, match_channels
from bench.corruptions.registry import register_builtin

# The RGB color of each liquid.
WATER, MUD, GRAY_MUD = (175, 238, 238), (63, 42, 20), (63, 63, 63)
EMBOSS_KERNEL = ((-2, -1, 0), (-1, 1, 1), (0, 1, 2))
MAX_DISTANCE = 20
# OpenCV's 5×5 approximation of Euclidean distance: the cost of a straight, a diagonal and a knight's move.
CHAMFER_STEPS = (((0, 1), 1), ((1, 0), 1), ((1, 1), 1.4), ((1, 2), 2.1969), ((2, 1), 2.1969))
_IMAGENET_SPATTER = (
    (0.65, 0.3, 4, 0.69, 0.6, WATER),
    (0.65, 0.3, 3, 0.68, 0.6, WATER),
    (0.65, 0.3, 2, 0.68, 0.5, WATER),
    (0.65, 0.3, 1, 0.65, 1.5, MUD),
    (0.67, 0.4, 1, 0.65, 1.5, MUD),
)


@register_builtin(
    cifar=(
        (0.62, 0.1, 0.7, 0.7, 0.5, WATER),
        (0.65, 0.1, 0.8, 0.7, 0.5, WATER),
        (0.65, 0.3, 1, 0.69, 0.5, WATER),
        (0.65, 0.1, 0.7, 0.69, 0.6, MUD),
        (0.65, 0.1, 0.5, 0.68, 0.6, MUD),
    ),
    tiny_imagenet=(
        (0.62, 0.1, 0.7, 0.7, 0.6, WATER),
        (0.65, 0.1, 0.8, 0.7, 0.6, WATER),
        (0.65, 0.3, 1, 0.69, 0.6, WATER),
        (0.65, 0.1, 0.7, 0.68, 0.6, MUD),
        (0.65, 0.1, 0.5, 0.67, 0.6, MUD),
    ),
    imagenet=_IMAGENET_SPATTER,
    mnist=[(*constants[:-1], GRAY_MUD) for constants in _IMAGENET_SPATTER],
)
def spatter(
    image: np.ndarray,
    mean: float,
    std: float,
    drop_size: float,
    threshold: float,
    strength: float,
    liquid: tuple[int, int, int],
    rng: Generator,
) -> np.ndarray:
    """Overlay drops of water or mud."""
    layer = apply_gaussian(rng.normal(mean, std, image.shape[:2]), drop_size)
    color = match_channels(np.array(liquid) / 255, image)
    if liquid == WATER:
        # Depths above 1 wrap around, as in the published cast to uint8.
        depth = (layer * 255 * (layer >= threshold)).astype(int) % 256
        return image + strength * _compute_highlights(depth)[..., None] * color
    opacity = apply_gaussian((layer > threshold).astype(np.float32), strength)[..., None]
    opacity[opacity < 0.8] = 0
    return (1 - opacity) * image + opacity * color


def _compute_highlights(depth: np.ndarray) -> np.ndarray:
    """Return the intensity in [0, 1] of the water's highlight at each pixel of the map `depth`."""
    distance = _compute_distances(_detect_edges(depth, 50, 150))
    levels = _equalize_histogram(_blur_box(distance).astype(np.float32).astype(int))
    embossed = scipy.ndimage.correlate(levels, EMBOSS_KERNEL, mode="mirror").clip(0, 255)
    highlights = depth * _blur_box(embossed).round()
    return highlights / max(highlights.max(), 1)


def _blur_box(layer: np.ndarray) -> np.ndarray:
    return scipy.ndimage.correlate(layer.astype(np.float64), np.ones((3, 3)), mode="mirror") / 9


def _detect_edges(layer: np.ndarray, low: int, high: int) -> np.ndarray:
    """Return OpenCV's Canny edges: unlike scikit-image, it has no smoothing, the L1 norm and only four directions."""
    dy, dx = (scipy.ndimage.sobel(layer, axis, mode="nearest") for axis in (0, 1))
    norm = abs(dy) + abs(dx)
    neighbors = np.lib.stride_tricks.sliding_window_view(np.pad(norm, 1), (3, 3)).transpose(2, 3, 0, 1)
    directions = [abs(dy) < np.tan(np.pi / 8) * abs(dx), abs(dy) > np.tan(3 * np.pi / 8) * abs(dx), dy * dx > 0]
    maxima = [
        (norm > neighbors[1, 0]) & (norm >= neighbors[1, 2]),
        (norm > neighbors[0, 1]) & (norm >= neighbors[2, 1]),
        (norm > neighbors[0, 0]) & (norm > neighbors[2, 2]),
    ]
    is_peak = np.select(directions, maxima, (norm > neighbors[0, 2]) & (norm > neighbors[2, 0]))
    return scipy.ndimage.binary_propagation(is_peak & (norm > high), np.ones((3, 3)), is_peak & (norm > low))


def _compute_distances(edges: np.ndarray) -> np.ndarray:
    """Return each pixel's distance to the nearest pixel of `edges`, up to MAX_DISTANCE."""
    distance = np.where(edges, np.float32(0), np.float32(MAX_DISTANCE))
    height, width = edges.shape
    while True:
        previous = distance.copy()
        for view in (distance, distance[:, ::-1]):
            for (dy, dx), cost in CHAMFER_STEPS:
                upper, lower = view[: max(height - dy, 0), : max(width - dx, 0)], view[dy:, dx:]
                np.minimum(lower, upper + np.float32(cost), out=lower)
                np.minimum(upper, lower + np.float32(cost), out=upper)
        if np.array_equal(distance, previous):
            return distance


def _equalize_histogram(levels: np.ndarray) -> np.ndarray:
    counts = np.bincount(levels.ravel())
    min_level_count = counts[levels.min()]
    if min_level_count == levels.size:
        return levels
    return ((counts.cumsum() - min_level_count) * 255 / (levels.size - min_level_count)).round().astype(int)[levels]
