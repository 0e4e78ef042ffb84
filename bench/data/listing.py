"""A list of labeled image files that have not been opened."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from bench.data.base import select_indices
from bench.data.decode import FULL_BIT_DEPTH
from bench.utils.console import print_status
from bench.utils.errors import BenchError, MissingData


@dataclass(frozen=True, eq=False)
class FileListing:
    """Parallel arrays of file names, labels and sample indices. Indexing selects from all three."""

    root: Path
    names: np.ndarray  # str objects: each file's path, relative to the root or absolute
    labels: np.ndarray
    samples: np.ndarray
    bits: int = FULL_BIT_DEPTH  # the number of bits in use in 16-bit files
    # Copies with another root share this cache, so that the cells of a released dataset store the names once.
    _selections: dict[tuple[int | None, bool], Self] = field(default_factory=dict)

    @classmethod
    def from_pairs(cls, root: Path, pairs: list[tuple[str, int]]) -> Self:
        """Build a listing from (path relative to `root`, label) pairs, numbering the samples in that order."""
        if not pairs:
            raise make_no_images_error(root)
        names, labels = zip(*pairs, strict=True)
        return cls(root, np.array(names, object), np.array(labels, np.int64), np.arange(len(names), dtype=np.int64))

    @classmethod
    def from_list(cls, root: Path, pairs: list[tuple[str, int]]) -> Self:
        """Build a listing, sorted by class, of the files in a published list of (path, label) that exist in `root`."""
        listing = cls.from_pairs(root, sorted(pairs, key=lambda pair: pair[::-1]))
        exists = np.array([*map(os.path.isfile, listing.get_paths())])
        if exists.all():
            return listing
        example = root / listing.names[exists.argmin()]
        if not exists.any():
            raise MissingData(f"None of the {len(listing):,} listed images exists, such as {example}. Move them there.")
        print_status(
            f"Only {exists.sum():,} of the {len(listing):,} listed images exist. One of the rest is {example}."
        )
        return listing[exists]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, indices: np.ndarray | slice) -> Self:
        return type(self)(self.root, self.names[indices], self.labels[indices], self.samples[indices], self.bits)

    def select(self, limit: int | None, *, shuffle: bool = True) -> Self:
        """Return the first `limit` files (None: all), after the fixed permutation if `shuffle` is true."""
        if (limit, shuffle) not in self._selections:
            self._selections[limit, shuffle] = self[select_indices(len(self), limit, self.root, shuffle=shuffle)]
        return replace(self._selections[limit, shuffle], root=self.root, bits=self.bits)

    def get_paths(self) -> list[str]:
        """Return each file's path, including the root."""
        prefix = f"{self.root}{os.sep}"
        return [name if os.path.isabs(name) else prefix + name for name in self.names.tolist()]  # noqa: PTH117


def make_no_images_error(root: Path) -> BenchError:
    """Build the error for a directory `root` that has no labeled images."""
    return BenchError(
        f"{root} has no labeled images. It needs one subdirectory per class, such as {root / 'cat' / '1.jpg'}."
    )
