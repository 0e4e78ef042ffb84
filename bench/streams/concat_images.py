"""Concatenate the images of several shifts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bench.data.base import Images
from bench.utils.files import hash_json


class ConcatImages(Images):
    """The concatenation of `image_sets`. Per-image arrays are built on first use and freed by `release`."""

    def __init__(self, image_sets: Sequence[Images]) -> None:
        self.image_sets = image_sets
        self._offsets = np.cumsum([0, *map(len, image_sets)])

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @cached_property
    def labels(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([images.labels for images in self.image_sets])

    @cached_property
    def samples(self) -> np.ndarray:  # type: ignore[override]
        return np.concatenate([images.samples for images in self.image_sets])

    @cached_property
    def volumes(self) -> np.ndarray | None:  # type: ignore[override]
        volumes = [images.volumes for images in self.image_sets if images.volumes is not None]
        return np.concatenate(volumes) if volumes else None

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([images.fingerprint for images in self.image_sets])

    def get_set_indices(self, positions: np.ndarray) -> np.ndarray:
        """Return the index into `image_sets` of the set that contains each position."""
        return np.searchsorted(self._offsets, positions, side="right") - 1

    def read(self, positions: np.ndarray) -> np.ndarray:
        set_indices = self.get_set_indices(positions)
        chunks = {
            index: self.image_sets[index].read(positions[set_indices == index] - self._offsets[index])
            for index in np.unique(set_indices)
        }
        # Grayscale images are broadcast to three channels if another set has color images.
        pixels = np.empty((len(positions), *max(chunk.shape[1:] for chunk in chunks.values())), np.uint8)
        for index, chunk in chunks.items():
            pixels[set_indices == index] = chunk
        return pixels

    def read_original(self, position: int) -> np.ndarray:
        (index,) = self.get_set_indices(np.array([position]))
        return self.image_sets[index].read_original(position - self._offsets[index])

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        pairs = zip(self.get_set_indices(positions), positions[:, None], strict=True)
        return np.concatenate([self.image_sets[index].read_masks(row - self._offsets[index]) for index, row in pairs])

    def sizes(self) -> np.ndarray:
        return self._sizes

    @cached_property
    def _sizes(self) -> np.ndarray:
        sizes = np.concatenate([images.sizes() for images in self.image_sets])
        return np.broadcast_to(sizes[0].copy(), sizes.shape) if (sizes == sizes[0]).all() else sizes

    def prepare(self) -> None:
        for images in self.image_sets:
            images.prepare()

    def release(self) -> None:
        for name in "labels", "samples", "volumes":
            vars(self).pop(name, None)
        for images in self.image_sets:
            images.release()


def get_image_sets(images: Images) -> Sequence[Images]:
    """Return the sets that `images` concatenates, or `[images]` if it is a single set."""
    return images.image_sets if isinstance(images, ConcatImages) else [images]
