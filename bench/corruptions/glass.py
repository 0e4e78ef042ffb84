"""Glass blur: a blur, a local shuffle of pixels, and the blur again.

The published shuffle is sequential: each move reads the results of earlier moves. Here each move links to the move
whose result it reads, and pointer jumping resolves all links in parallel.
"""

import numpy as np
from numpy.random import Generator

from bench.corruptions.bound_corruption import to_uint8
from bench.corruptions.filters import apply_gaussian
from bench.corruptions.registry import register_builtin

_IMAGENET_GLASS = ((0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2))


@register_builtin(
    cifar=((0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)),
    tiny_imagenet=((0.1, 1, 1), (0.5, 1, 1), (0.6, 1, 2), (0.7, 2, 1), (0.9, 2, 2)),
    imagenet=_IMAGENET_GLASS,
)
def glass_blur(image: np.ndarray, sigma: float, radius: int, pass_count: int, rng: Generator) -> np.ndarray:
    """Blur and shuffle pixels locally, like frosted glass."""
    # The published code looks like a swap, but it assigns views of RGB pixels, so it only copies one to the other.
    pixels = to_uint8(apply_gaussian(image, sigma)).reshape(-1, image.shape[2])
    for _ in range(pass_count):
        pixels = pixels[compose_copies(len(pixels), *_draw_moves(image, radius, rng))]
    return apply_gaussian(pixels.reshape(image.shape) / 255, sigma)


@register_builtin("glass_blur", mnist=_IMAGENET_GLASS)
def _apply_mnist_glass(image: np.ndarray, sigma: float, radius: int, pass_count: int, rng: Generator) -> np.ndarray:
    # MNIST-C does swap, at a random half of the pixels, and blurs only vertically.
    pixels = to_uint8(apply_gaussian(image, sigma, axes=(0,))).reshape(-1, image.shape[2])
    for _ in range(pass_count):
        visited, neighbors = _draw_moves(image, radius, rng)
        is_swapped = rng.random(len(visited)) < 0.5
        pixels = pixels[compose_swaps(len(pixels), visited[is_swapped], neighbors[is_swapped])]
    return apply_gaussian(pixels.reshape(image.shape) / 255, sigma, axes=(0,))


def _draw_moves(image: np.ndarray, radius: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the visited pixels in descending order, and of a random neighbor of each."""
    height, width = image.shape[:2]
    rows, columns = np.arange(height - radius, radius, -1), np.arange(width - radius, radius, -1)
    visited = np.add.outer(rows * width, columns).ravel()
    column_offsets, row_offsets = rng.integers(-radius, radius, (len(visited), 2)).T
    return visited, visited + row_offsets * width + column_offsets


def _find_roots(links: np.ndarray) -> np.ndarray:
    """Return the root of each chain in `links`, in a logarithmic number of steps. A root links to itself."""
    while not np.array_equal(next_links := links[links], links):
        links = next_links
    return links


def compose_copies(count: int, targets: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return `x = arange(count)` after `x[target] = x[source]` for each pair in turn. Targets must descend."""
    parents = np.arange(count)
    parents[targets] = sources
    # A source with a higher index has already been overwritten. Any other source still has its initial value.
    return parents[_find_roots(np.maximum(parents, np.arange(count)))]


def compose_swaps(count: int, firsts: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return `x = arange(count)` after swapping `x[first]` and `x[second]` for each pair in turn."""
    # The events of each index, in chronological order, are its initialization, its swaps and the final read.
    indices = np.arange(count)
    event_indices = np.concatenate([indices, np.stack([firsts, seconds], axis=1).ravel(), indices])
    event_order = np.argsort(event_indices, kind="stable")
    links = np.empty_like(event_order)
    links[event_order[1:]] = event_order[:-1]
    links[:count] = indices
    links[count:-count] = links[count:-count].reshape(-1, 2)[:, ::-1].ravel()
    return _find_roots(links)[-count:]
