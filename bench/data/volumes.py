"""NIfTI volumes, converted once to 8-bit slices that are then read from the cache."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from bench.data.arrays import ArrayImages, RecordFile, make_damaged_file_error
from bench.data.base import select_indices
from bench.data.digest_cache import get_file_hash
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory, hash_json, write_atomically


@dataclass(frozen=True)
class Scan:
    """The files of one volume and of its masks."""

    image_path: Path
    mask_paths: tuple[Path, ...]  # one per rater; the majority wins, and ties go to the first rater
    class_count: int  # if 2, every nonzero value is foreground
    crop_mm: float | None = None  # the edge length of the central square to keep

    def cache_slices(self, image_size: int) -> list[RecordFile]:
        """Return the cache files of the images and of the masks at `image_size` pixels, creating them if needed."""
        file_hashes = [get_file_hash(path) for path in (self.image_path, *self.mask_paths)]
        key = hash_json([file_hashes, self.class_count, self.crop_mm, image_size, hash_code(Scan)])
        paths = [get_cache_directory() / "volumes" / f"{key}-{kind}.npy" for kind in ("images", "masks")]
        if not all(path.exists() for path in paths):
            for path, array in zip(paths, self._compute_slices(image_size), strict=True):
                with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
                    np.save(file, array)
        return [RecordFile.from_npy(path, (image_size, image_size, 1)) for path in paths]

    def _compute_slices(self, image_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the images and masks along the third axis, each as a uint8 NHWC array."""
        volume, spacing_mm = _load_nifti(self.image_path)
        votes = np.stack([self._load_mask(path, volume.shape) for path in self.mask_paths])
        vote_counts = np.stack([(votes == vote).sum(0, np.uint8) for vote in votes])
        mask = np.take_along_axis(votes, vote_counts.argmax(0)[None], 0)[0]
        volume = (volume - volume.min()) / (np.ptp(volume) or 1)
        if self.crop_mm:
            window = []
            for length, voxel_mm in zip(volume.shape[:2], spacing_mm, strict=True):
                crop_length = min(length, round(self.crop_mm / voxel_mm))
                window.append(slice((length - crop_length) // 2, (length + crop_length) // 2))
            volume, mask = volume[*window], mask[*window]
        pixels = (255 * _resize_slices(volume, image_size, Image.Resampling.BILINEAR)).round().astype(np.uint8)
        return pixels, _resize_slices(mask, image_size, Image.Resampling.NEAREST)

    def _load_mask(self, path: Path, shape: tuple[int, ...]) -> np.ndarray:
        mask = _load_nifti(path)[0].round()
        if mask.shape != shape:
            raise make_damaged_file_error(path, f"its shape is {mask.shape}, but {self.image_path.name} has {shape}")
        mask = mask != 0 if self.class_count == 2 else mask
        if not 0 <= mask.min() <= mask.max() < self.class_count:
            raise make_damaged_file_error(path, f"its values are not all from 0 to {self.class_count - 1}")
        return mask.astype(np.uint8)


def _load_nifti(path: Path) -> tuple[np.ndarray, tuple[float, ...]]:
    """Return the voxels in their stored orientation, and a voxel's height and width in millimeters."""
    try:
        import nibabel
    except ImportError:
        raise BenchError("Reading NIfTI volumes needs nibabel. Run `pip install nibabel`.") from None
    try:
        image = nibabel.funcs.squeeze_image(nibabel.load(path))
        voxels = image.get_fdata(dtype=np.float32)
    except Exception as error:  # nibabel, gzip and zlib raise different exception types
        raise make_damaged_file_error(path, error) from error
    if voxels.ndim != 3 or not np.isfinite(voxels).all():
        raise make_damaged_file_error(path, f"expected one 3-D volume of finite values, got the shape {voxels.shape}")
    return voxels, image.header.get_zooms()[:2]


def _resize_slices(volume: np.ndarray, image_size: int, resampling: Image.Resampling) -> np.ndarray:
    planes = np.ascontiguousarray(np.moveaxis(volume, 2, 0))
    size = image_size, image_size
    return np.stack([np.asarray(Image.fromarray(plane).resize(size, resampling)) for plane in planes])[..., None]


class VolumeSlices(ArrayImages):
    """The slices of several scans in the fixed permutation. Sorting by `samples` restores each scan's order.

    Args:
        scan_files: The result of `Scan.cache_slices` for each scan.
        limit: The number of leading slices to select, or None for all.
        dataset_name: The name that an error message shows.
    """

    def __init__(self, scan_files: list[list[RecordFile]], limit: int | None, dataset_name: str) -> None:
        image_files, mask_files = zip(*scan_files, strict=True)
        volumes = np.repeat(np.arange(len(scan_files), dtype=np.int64), [file.count for file in image_files])
        samples = select_indices(len(volumes), limit, dataset_name, shuffle=True)
        super().__init__(list(image_files), np.zeros_like(volumes), samples)
        self.volumes = volumes[samples]
        self._masks = ArrayImages(list(mask_files), volumes, samples)

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([super().fingerprint, self._masks.fingerprint])

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        return self._masks.read(positions)[..., 0]
