"""Images stored one per file."""

import hashlib
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from bench.data.base import Images, Preprocess
from bench.data.decode import decode_into, decode_rgb
from bench.data.digest_cache import FileSignature
from bench.data.listing import FileListing
from bench.data.threads import map_files, map_slices
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

MAX_REPORTED_FILES = 20
AS_STORED = Preprocess()


class _ImageSummary(NamedTuple):
    content_hash: str
    sizes: np.ndarray  # (N, 2), or (1, 2) if all images have the same size


class ImageFiles(Images):
    """The images of a listing. The first use of `fingerprint` or `prepare` validates every file by decoding it.

    Args:
        files: The files and their labels.
        preprocess: The size, crop and channel count to decode to.
        stretch: Whether to resize to a square before the crop, instead of keeping the aspect ratio.
    """

    def __init__(self, files: FileListing, preprocess: Preprocess, *, stretch: bool = False) -> None:
        self.files, self.preprocess, self.stretch = files, preprocess, stretch
        self.labels, self.samples = files.labels, files.samples

    @cached_property
    def fingerprint(self) -> str:
        selection = hashlib.sha256(self.samples.tobytes() + self.labels.tobytes()).hexdigest()
        decoding = astuple(self.preprocess), self.stretch, self.files.bits, hash_code(decode_into)
        return hash_json([self._summary.content_hash, selection, *decoding])

    def sizes(self) -> np.ndarray:
        size = self.preprocess.size
        return np.broadcast_to(self._summary.sizes if size is None else (size, size), (len(self), 2))

    def prepare(self) -> None:
        if self._summary.content_hash != self._load_summary().content_hash:
            raise BenchError(f"Images in {self.files.root} changed during the run. Repeat the command.")

    def read(self, positions: np.ndarray) -> np.ndarray:
        channels = 1 if self.preprocess.channels == 1 else 3
        pixels = np.empty((len(positions), *self.get_common_size(positions), channels), np.uint8)
        paths = self.files[positions].get_paths()

        def decode_slice(rows: slice) -> None:
            try:
                contents = [read_file(path) for path in paths[rows]]
                decode_into(pixels[rows], contents, self.preprocess, self.stretch, self.files.bits)
            except Exception:
                reject_files([result for result in map(_inspect_image, paths[rows]) if isinstance(result, str)])
                raise

        map_slices(len(paths), decode_slice)
        return pixels

    def read_original(self, position: int) -> np.ndarray:
        (path,) = self.files[np.array([position])].get_paths()
        return np.asarray(decode_rgb(read_file(path), self.files.bits))

    @cached_property
    def _summary(self) -> _ImageSummary:
        return self._load_summary()

    def _load_summary(self) -> _ImageSummary:
        paths = self.files.get_paths()
        key, signature = ["images", hash_code(_inspect_images)], FileSignature.from_paths(paths)
        content_hash, sizes = signature.get_or_compute(key, lambda: _inspect_images(paths, self.files.root))
        return _ImageSummary(content_hash, np.array(sizes))


def _inspect_images(paths: list[str], root: Path) -> tuple[str, list[tuple[int, int]]]:
    """Return one hash of all files, and each (height, width), or a single pair if they are all equal."""
    content_hash, sizes, problems = hashlib.sha256(), [], []
    for result in map_files(f"Checking {root}", paths, _inspect_image):
        if isinstance(result, str):
            problems.append(result)
        else:
            content_hash.update(result[0])
            sizes.append(result[1])
    reject_files(problems)
    return content_hash.hexdigest(), sizes[:1] if len(set(sizes)) == 1 else sizes


def _inspect_image(path: str) -> tuple[bytes, tuple[int, int]] | str:
    """Return a file's hash and (height, width), or an error message if it cannot be decoded."""
    try:
        content = read_file(path)
        image = decode_rgb(content)
    except UnidentifiedImageError:
        return f"{path}: not a JPEG, PNG, TIFF, BMP, WebP or other supported image"
    except Exception as error:  # decoders raise many exception types
        return f"{path}: {error}"
    return hashlib.sha256(content).digest(), (image.height, image.width)


def reject_files(problems: list[str], heading: str = "Unreadable images") -> None:
    """Raise a BenchError that lists `problems`, one line per file, under `heading`. Do nothing if there are none."""
    if problems:
        lines = [f"{heading}. Replace or remove these files:", *problems[:MAX_REPORTED_FILES]]
        if len(problems) > MAX_REPORTED_FILES:
            lines.append(f"and {len(problems) - MAX_REPORTED_FILES:,} more")
        raise BenchError("\n  ".join(lines))


def read_file(path: str) -> bytes:
    """Return the bytes of the file at `path`."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (constructing a Path costs as much as the read)
        return file.read()
