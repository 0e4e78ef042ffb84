"""Image files that each have a mask file."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from bench.data.base import IGNORE_INDEX, Images, Preprocess, select_indices
from bench.data.decode import decode_rgb, open_image
from bench.data.digest_cache import FileSignature
from bench.data.directory_scan import find_images, normalize_name
from bench.data.image_files import ImageFiles, read_file, reject_files
from bench.data.listing import FileListing
from bench.data.threads import map_files, map_slices
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError
from bench.utils.files import hash_json


@dataclass(frozen=True)
class ImageMaskPairs:
    """Parallel listings of images and masks, with the volume index of each pair."""

    images: FileListing
    masks: FileListing
    volumes: np.ndarray

    @classmethod
    def from_directories(
        cls, image_root: Path, mask_root: Path, image_suffix: str = "", mask_suffix: str = "", has_volumes: bool = False
    ) -> Self:
        """Pair files by relative path, ignoring extensions and suffixes, and sort them in natural order.

        Args:
            image_root: The directory of the images.
            mask_root: The directory of the masks.
            image_suffix: A regular expression that ends each image's stem. Other files are skipped.
            mask_suffix: The same for masks.
            has_volumes: Whether each subdirectory is one volume. Otherwise each image is one.
        """
        images, masks = _index_by_stem(image_root, image_suffix), _index_by_stem(mask_root, mask_suffix)
        unpaired_paths = [str(image_root / name) for stem, name in images.items() if stem not in masks]
        reject_files(unpaired_paths, "Images with no mask")
        stems = sorted(images, key=lambda stem: re.sub(r"\d+", lambda number: number[0].zfill(20), stem))
        volume_names = [(has_volumes and stem.rpartition("/")[0]) or stem for stem in stems]
        volume_indices = {name: index for index, name in enumerate(dict.fromkeys(volume_names))}
        return cls(
            FileListing.from_pairs(image_root, [(images[stem], 0) for stem in stems]),
            FileListing.from_pairs(mask_root, [(masks[stem], 0) for stem in stems]),
            np.array([volume_indices[name] for name in volume_names], np.int64),
        )

    def select(self, limit: int | None) -> Self:
        """Return the first `limit` pairs (None: all) of the fixed permutation."""
        indices = select_indices(len(self.images), limit, self.images.root, shuffle=True)
        return type(self)(self.images[indices], self.masks[indices], self.volumes[indices])

    def summarize_masks(self) -> dict[str, Any]:
        """Validate every mask.

        Returns:
            "content", a hash of all masks; "sizes", each mask's (height, width); and "value_sets", one
            [values, is_one_bit, path] entry per distinct set of pixel values, with the first mask that has it.
        """
        paths = self.masks.get_paths()
        return FileSignature.from_paths(paths).get_or_compute(
            ["masks", hash_code(_inspect_masks)], lambda: _inspect_masks(paths)
        )


def _index_by_stem(root: Path, suffix_pattern: str) -> dict[str, str]:
    """Map each image's relative path, without its extension and `suffix_pattern`, to the full relative path."""
    names: dict[str, str] = {}
    for name in find_images(root):
        match = re.fullmatch(rf"(.*?){suffix_pattern}", re.sub(r"\.[^./]*$", "", normalize_name(name)), re.DOTALL)
        if match and names.setdefault(match[1], name) != name:
            raise BenchError(f"{root} has both {names[match[1]]} and {name}. Remove one of them.")
    if not names:
        raise BenchError(f"{root} has no images with the expected names. Restore them.")
    return names


def make_class_table(class_values: list[int]) -> np.ndarray:
    """Map each of the 256 mask values to its index in `class_values`, or to IGNORE_INDEX if it is absent."""
    class_table = np.full(256, IGNORE_INDEX, np.uint8)
    class_table[class_values] = range(len(class_values))
    return class_table


class MaskedFiles(Images):
    """Images with masks. They are resized but never cropped, so that every pixel is scored.

    Args:
        pairs: The image and mask files.
        class_table: The result of `make_class_table`.
        preprocess: The model's input format, of which the size and the channel count are used.
        default_size: The (height, width) to use if the model declares no size. None keeps the stored sizes.
    """

    def __init__(
        self,
        pairs: ImageMaskPairs,
        class_table: np.ndarray,
        preprocess: Preprocess,
        default_size: tuple[int, int] | None = None,
    ) -> None:
        self.pairs, self.class_table, self.channels = pairs, class_table, preprocess.channels
        self.size = (preprocess.size, preprocess.size) if preprocess.size else default_size
        self._stored_images = ImageFiles(pairs.images, Preprocess(channels=self.channels))
        self.labels, self.samples, self.volumes = pairs.images.labels, pairs.images.samples, pairs.volumes

    @cached_property
    def _masks_hash(self) -> str:
        return str(self.pairs.summarize_masks()["content"])

    @cached_property
    def fingerprint(self) -> str:
        code = hash_code(MaskedFiles.read, MaskedFiles.read_masks, MaskedFiles._resize_image)
        tables = self.class_table.tolist(), self.pairs.volumes.tolist()
        return hash_json([self._stored_images.fingerprint, self._masks_hash, tables, self.size, code])

    def sizes(self) -> np.ndarray:
        return self._stored_images.sizes() if self.size is None else np.broadcast_to(self.size, (len(self), 2))

    def prepare(self) -> None:
        self._stored_images.prepare()
        if self._masks_hash != self.pairs.summarize_masks()["content"]:
            raise BenchError(f"Masks in {self.pairs.masks.root} changed during the run. Repeat the command.")

    def read(self, positions: np.ndarray) -> np.ndarray:
        if self.size is None:
            return self._stored_images.read(positions)

        def decode_image(content: bytes) -> np.ndarray:
            image = decode_rgb(content, self.pairs.images.bits).convert("L" if self.channels == 1 else "RGB")
            return np.atleast_3d(self._resize_image(image, Image.Resampling.BICUBIC))

        return _decode_files(self.pairs.images[positions].get_paths(), decode_image)

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        def decode_classes(content: bytes) -> np.ndarray:
            mask = Image.fromarray(_decode_mask(content))
            return self.class_table[self._resize_image(mask, Image.Resampling.NEAREST)]

        return _decode_files(self.pairs.masks[positions].get_paths(), decode_classes)

    def _resize_image(self, image: Image.Image, resampling: Image.Resampling) -> np.ndarray:
        return np.asarray(image if self.size is None else image.resize(self.size[::-1], resampling))


def _decode_files(paths: list[str], decode: Callable[[bytes], np.ndarray]) -> np.ndarray:
    chunks = map_slices(len(paths), lambda rows: np.stack([decode(read_file(path)) for path in paths[rows]]))
    return np.concatenate(chunks)


def _decode_mask(content: bytes) -> np.ndarray:
    """Return the gray levels or palette indices of a mask file as a uint8 array."""
    image = open_image(BytesIO(content))
    if image.format == "JPEG":
        raise ValueError("JPEG compression alters class numbers; save it as PNG")
    ImageOps.exif_transpose(image, in_place=True)
    values = np.asarray(image)
    if values.ndim == 3:
        values = values[..., :-1] if image.mode.endswith("A") else values
        if (values != values[..., :1]).any():
            raise ValueError("it has colors; save each pixel's class number as a gray level or palette index")
        values = values[..., 0]
    mask = values.astype(np.uint8)
    if (mask != values).any():
        raise ValueError("its values are not integers from 0 to 255")
    return mask


def _inspect_mask(path: str) -> tuple[str, tuple[int, ...], tuple[tuple[int, ...], bool]] | str:
    """Return a mask's hash, shape and (distinct values, is_one_bit), or an error message if it is unreadable."""
    try:
        mask = _decode_mask(content := read_file(path))
    except Exception as error:  # decoders raise many exception types
        return f"{path}: {error}"
    values = tuple(np.flatnonzero(np.bincount(mask.ravel())).tolist())
    return hashlib.sha256(content).hexdigest(), mask.shape, (values, open_image(BytesIO(content)).mode == "1")


def _inspect_masks(paths: list[str]) -> dict[str, Any]:
    results = list(map_files("Checking masks", paths, _inspect_mask))
    reject_files([result for result in results if isinstance(result, str)], "Unreadable masks")
    hashes, sizes, value_sets = zip(*results, strict=True)
    first_paths = dict(zip(value_sets[::-1], paths[::-1], strict=True))
    entries = [(*value_set, path) for value_set, path in sorted(first_paths.items())]
    return {"content": hash_json(hashes), "sizes": sizes, "value_sets": entries}
