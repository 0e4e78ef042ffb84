"""Images stored as raw bytes in large files."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from bench.data.base import Images
from bench.data.digest_cache import get_file_hash
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

RECORDS_PER_MAP = 2048


def make_damaged_file_error(path: Path, reason: object) -> BenchError:
    """Build the error for a dataset file at `path` whose content is invalid for `reason`."""
    return BenchError(f"{path} is damaged or is a different file: {reason}. Replace it, or delete it and try again.")


@dataclass(frozen=True)
class RecordFile:
    """Fixed-size records in one file. Each record has optional label bytes followed by an image."""

    path: Path
    count: int
    shape: tuple[int, int, int]  # height, width, channels
    offset: int = 0  # bytes before the first record
    label_bytes: int = 0  # bytes before the image in each record
    planar: bool = False  # whether images are stored as CHW instead of HWC

    @classmethod
    def from_raw(cls, path: Path, shape: tuple[int, int, int], *, label_bytes: int, planar: bool = False) -> Self:
        """Describe a file that has no header, deriving the record count from its size."""
        file_size, record_size = path.stat().st_size, label_bytes + math.prod(shape)
        if file_size % record_size or not file_size:
            raise make_damaged_file_error(path, f"its {file_size:,} bytes are not records of {record_size:,} bytes")
        return cls(path, file_size // record_size, shape, label_bytes=label_bytes, planar=planar)

    @classmethod
    def from_npy(cls, path: Path, shape: tuple[int, int, int]) -> Self:
        """Describe a .npy file of uint8 images of `shape`."""
        array = _map_npy(path)
        if array.dtype != np.uint8 or array.shape[1:] != shape or not array.flags.c_contiguous:
            raise make_damaged_file_error(
                path, f"it has {array.dtype} of shape {array.shape}, expected uint8 images of shape {shape} in C order"
            )
        return cls(path, len(array), shape, array.offset)

    def map_records(self) -> np.ndarray:
        """Map the file as one row per record. Each call maps it anew: an open map would accumulate resident pages."""
        shape = (self.count, self.label_bytes + math.prod(self.shape))
        try:
            return np.memmap(self.path, np.uint8, "r", self.offset, shape)
        except (OSError, ValueError) as error:
            raise make_damaged_file_error(self.path, error) from error

    def read_labels(self, class_count: int) -> np.ndarray:
        """Return the last label byte of every record, each validated to be less than `class_count`."""
        starts, column = range(0, self.count, RECORDS_PER_MAP), self.label_bytes - 1
        chunks = [self.map_records()[start : start + RECORDS_PER_MAP, column].copy() for start in starts]
        return validate_labels(np.concatenate(chunks), self.count, class_count, self.path)

    def read_images(self, rows: np.ndarray) -> np.ndarray:
        """Return the images of the records `rows` as a uint8 NHWC array."""
        pixels = self.map_records()[rows, self.label_bytes :]
        height, width, channels = self.shape
        if self.planar:
            # Stacking the planes is several times faster than copying a transposed view.
            return np.stack(list(pixels.reshape(-1, channels, height, width).swapaxes(0, 1)), axis=3)
        return pixels.reshape(-1, height, width, channels)


class ArrayImages(Images):
    """The rows `samples` of the concatenation of `files`. `labels` has one entry per row of the concatenation."""

    def __init__(self, files: list[RecordFile], labels: np.ndarray, samples: np.ndarray) -> None:
        self.files = files
        self.labels = labels[samples].astype(np.int64)
        self.samples = samples

    @cached_property
    def fingerprint(self) -> str:
        content = [
            (get_file_hash(file.path), file.count, file.shape, file.offset, file.label_bytes, file.planar)
            for file in self.files
        ]
        selection = hashlib.sha256(self.samples.tobytes() + self.labels.tobytes()).hexdigest()
        code = hash_code(ArrayImages.read, RecordFile.read_images, RecordFile.map_records)
        return hash_json([content, selection, code])

    def read(self, positions: np.ndarray) -> np.ndarray:
        rows = self.samples[positions]
        if len(self.files) == 1:
            return self.files[0].read_images(rows)
        pixels = np.empty((len(rows), *self.files[0].shape), np.uint8)
        for file in self.files:
            is_in_file = (rows >= 0) & (rows < file.count)
            if is_in_file.any():
                pixels[is_in_file] = file.read_images(rows[is_in_file])
            rows = rows - file.count
        return pixels

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(self.files[0].shape[:2], (len(self), 2))


def _map_npy(path: Path) -> np.memmap:
    try:
        return np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError) as error:
        raise make_damaged_file_error(path, error) from error


def load_npy_labels(path: Path, image_count: int, class_count: int) -> np.ndarray:
    """Load and validate the labels in the .npy file at `path`."""
    return validate_labels(np.array(_map_npy(path)), image_count, class_count, path)


def validate_labels(labels: np.ndarray, image_count: int, class_count: int, path: Path) -> np.ndarray:
    """Return `labels`, read from `path`, if they are `image_count` integers less than `class_count`."""
    if labels.shape != (image_count,):
        raise make_damaged_file_error(path, f"it has {labels.size:,} labels for {image_count:,} images")
    if not np.isin(labels, np.arange(class_count)).all():
        raise make_damaged_file_error(path, f"its labels are not all integers from 0 to {class_count - 1}")
    return labels
