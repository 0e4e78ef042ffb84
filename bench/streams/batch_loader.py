"""Read a dataset's images in batches and convert them to a model's input."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.data.base import Images, Preprocess
from bench.transforms.color_ops import to_grayscale

BYTES_PER_READ = 8 << 20  # several small batches are read together, up to this size
PREFETCH_COUNT = 2


def match_input_format(images: Tensor, preprocess: Preprocess) -> Tensor:
    """Convert float NCHW `images` to the channel count and size of `preprocess`, if they differ."""
    if images.shape[1] != preprocess.channels:
        images = to_grayscale(images).expand(-1, preprocess.channels, -1, -1)
    if preprocess.size and images.shape[2:] != (preprocess.size, preprocess.size):
        images = F.interpolate(images, (preprocess.size,) * 2, mode="bilinear", antialias=True).clamp(0, 1)
    return images.contiguous()


def to_float(pixels: Tensor) -> Tensor:
    """Convert uint8 NHWC `pixels` to float NCHW in [0, 1]."""
    return pixels.permute(0, 3, 1, 2).contiguous() / 255


def to_input(pixels: Tensor, preprocess: Preprocess) -> Tensor:
    """Convert uint8 NHWC `pixels` to float NCHW in [0, 1], with the channel count and size of `preprocess`."""
    return match_input_format(to_float(pixels), preprocess)


def split_into_batches(order: np.ndarray, sizes: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """Split a sequence of positions into batches whose images all have the same size.

    Args:
        order: The positions, in stream order.
        sizes: The (height, width) of the image at each position.
        batch_size: The maximum number of images per batch.

    Returns:
        The positions of each batch. Batches are sorted by the arrival of their last image.
    """
    size_keys = sizes[order] @ np.array([1 << 32, 1])
    batches = []
    for size_key in np.unique(size_keys):
        indices = np.flatnonzero(size_keys == size_key)
        batches += np.split(indices, range(batch_size, len(indices), batch_size))
    return [order[indices] for indices in sorted(batches, key=lambda indices: indices[-1])]


def load_pixel_batches(images: Images, batches: Sequence[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """Yield each of `batches`, positions in `images`, as uint8 NHWC on `device`. A background thread prefetches."""

    def read_group(group: list[np.ndarray]) -> Tensor:
        pixels = torch.from_numpy(images.read(np.concatenate(group)))
        if device.type != "cuda":
            return pixels
        with torch.cuda.device(device):
            return pixels.pin_memory()

    groups = list(_group_batches(batches, images.sizes()))
    with ThreadPoolExecutor(1) as executor:
        for group, pixels in zip(groups, executor.map(read_group, groups, buffersize=PREFETCH_COUNT), strict=True):
            yield from pixels.to(device, non_blocking=device.type == "cuda").split([len(batch) for batch in group])


def _group_batches(batches: Sequence[np.ndarray], sizes: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Group consecutive batches of one image size into reads of at most BYTES_PER_READ, or of one batch."""
    group: list[np.ndarray] = []
    for batch in batches:
        height, width = sizes[batch[0]].tolist()
        is_full = (len(group) + 1) * len(batch) * height * width * 3 > BYTES_PER_READ
        if group and (is_full or sizes[group[0][0]].tolist() != [height, width]):
            yield group
            group = []
        group.append(batch)
    yield group


def load_input_batches(
    images: Images, preprocess: Preprocess, device: torch.device, batch_size: int, limit: int | None = None
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yield (model input on `device`, positions) for batches of the first `limit` of `images` (None: all)."""
    batches = split_into_batches(np.arange(len(images))[:limit], images.sizes(), batch_size)
    for pixels, positions in zip(load_pixel_batches(images, batches, device), batches, strict=True):
        yield to_input(pixels, preprocess), positions
