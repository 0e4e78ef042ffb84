"""Corrupted copies of images, generated once and then read from the cache."""

import shutil
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path

import numpy as np

from bench.data import pack
from bench.data.base import Images, ImageView
from bench.data.corruption_spec import CorruptionSpec, encode_from_description
from bench.data.threads import THREAD_COUNT, map_slices
from bench.data.workers import call_in_subprocess
from bench.hashing.code import hash_code
from bench.utils.console import print_status, track_progress
from bench.utils.errors import BenchError
from bench.utils.files import check_writable, get_cache_directory, hash_json, lock_file, slugify

RECORDED_LIBRARIES = ("numpy", "scipy", "scikit-image", "pillow")
PIXELS_PER_CHUNK = 1 << 22  # read and corrupted at a time
MIN_PIXELS_FOR_THREADS = 100 * 100  # on smaller images, threads only contend for the GIL
MIN_IMAGES_FOR_SUBPROCESSES = 2000  # a subprocess takes 0.2 s to start
IMAGES_PER_MESSAGE = 128


class GeneratedImages(ImageView):
    """The images `clean` under the corruption `spec`. The first `read` or `prepare` generates the cache file."""

    def __init__(self, clean: Images, spec: CorruptionSpec) -> None:
        super().__init__(clean)
        self.spec = spec
        self._title = f"{spec.name} at severity {spec.severity}"
        self._verified_path: Path | None = None

    @cached_property
    def description(self) -> dict[str, object]:
        """Everything that determines the cache file's pixels and the masks."""
        images = {"clean": self.base.fingerprint, "samples": hash_json(self.samples.tolist())}
        if self.spec.is_geometric and self.volumes is not None:
            images["masks"] = hash_code(CorruptionSpec.move_mask)
        return {"format": pack.FORMAT_VERSION, **self.spec.description, **images}

    @property
    def fingerprint(self) -> str:
        return hash_json(self.description)

    @cached_property
    def _sizes(self) -> np.ndarray:
        return self.base.sizes()

    def sizes(self) -> np.ndarray:
        return self._sizes

    def read(self, positions: np.ndarray) -> np.ndarray:
        height, width = self.get_common_size(positions)
        records = pack.read_records(self._ensure_generated(), len(self), positions)
        return self.spec.decode_records(records, height, width)

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        masks = self.base.read_masks(positions)
        if not self.spec.is_geometric:
            return masks
        channel_count = self.read(positions[:1]).shape[3]
        pairs = zip(masks, self.samples[positions], strict=True)
        return np.stack([self.spec.move_mask(mask, sample, channel_count) for mask, sample in pairs])

    def prepare(self) -> None:
        self._ensure_generated()

    def release(self) -> None:
        self._verified_path = None
        self.base.release()

    def _ensure_generated(self) -> Path:
        if self._verified_path is None or not self._verified_path.exists():
            name = f"{slugify(self.spec.name)}-{self.spec.severity}-{self.fingerprint}"
            path = get_cache_directory() / "generated" / name / "images.pack"
            if not pack.verify_checksum(path):
                try:
                    check_writable(path)
                except BenchError as error:
                    raise BenchError(f"{error} BENCH_CACHE sets the directory of generated images.") from error
                with lock_file(path, f"another process to generate {self._title}"):
                    if not pack.verify_checksum(path):
                        self._generate_file(path)
            self._verified_path = path
        return self._verified_path

    def _generate_file(self, path: Path) -> None:
        if path.exists():
            print_status(f"{path} is damaged; generating it again.")
        for partial_path in path.parent.glob(".*.part"):  # left by a killed process
            partial_path.unlink()
        self.base.prepare()
        if not self.spec.jpeg:
            self._check_free_space(path.parent)
        versions = {library: version(library) for library in RECORDED_LIBRARIES}
        with closing(self._generate_records()) as records:
            pack.write_records(path, {**self.description, "versions": versions}, records)
        self.base.release()

    def _check_free_space(self, directory: Path) -> None:
        required_bytes = self._sizes.prod(axis=1).sum() * self.base.read(np.array([0])).shape[3]
        if required_bytes > (free_bytes := shutil.disk_usage(directory).free):
            raise BenchError(
                f"Generating {self._title} needs {required_bytes / 1e6:,.0f} MB, but {get_cache_directory()} has "
                f"{free_bytes / 1e6:,.0f} MB free. Free some space, set BENCH_CACHE to another disk or use --limit."
            )

    def _generate_records(self) -> Generator[bytes]:
        encode = self.spec.encode_image
        with track_progress(f"Generating {self._title}", len(self)) as advance:
            for images, samples in self._read_chunks():
                if not self.spec.is_builtin and encode(images[0], samples[0]) != encode(images[0], samples[0]):
                    raise BenchError(
                        f"The corruption '{self.spec.name}' returned two different results for the same image and "
                        "seed. Draw every random number from its `rng` argument, and keep no state."
                    )
                for record in self._encode_chunk(images, samples):
                    yield record
                    advance(1)

    def _encode_chunk(self, images: list[np.ndarray], samples: np.ndarray) -> Iterator[bytes]:
        def encode_in_thread(rows: slice) -> list[bytes]:
            return list(map(self.spec.encode_image, images[rows], samples[rows]))

        def encode_in_subprocess(rows: slice) -> list[bytes]:
            records = call_in_subprocess(encode_from_description, self.spec.description, images[rows], samples[rows])
            return records or encode_in_thread(rows)

        if self.spec.is_builtin and THREAD_COUNT > 1:  # a user's function may be neither thread-safe nor importable
            if images[0][..., 0].size >= MIN_PIXELS_FOR_THREADS:
                return chain.from_iterable(map_slices(len(images), encode_in_thread, 1))
            if len(self) >= MIN_IMAGES_FOR_SUBPROCESSES:
                return chain.from_iterable(map_slices(len(images), encode_in_subprocess, IMAGES_PER_MESSAGE))
        return map(self.spec.encode_image, images, samples)

    def _read_chunks(self) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
        """Yield the clean images and their samples in order, about PIXELS_PER_CHUNK pixels at a time."""
        chunk_indices = self._sizes.prod(axis=1).cumsum() // PIXELS_PER_CHUNK
        for positions in np.split(np.arange(len(self)), np.flatnonzero(np.diff(chunk_indices)) + 1):
            groups = groupby(positions, key=lambda position: self._sizes[position].tolist())
            images = [image for _, group in groups for image in self.base.read(np.array(list(group)))]
            yield images, self.samples[positions]
