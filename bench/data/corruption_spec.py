"""The parameters that determine a dataset's corrupted pixels, and the encoding of those pixels in the cache."""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import Any, Self

import numpy as np

from bench.corruptions.jpeg import count_jpeg_channels, encode_jpeg
from bench.corruptions.registry import bind_corruption, select_constants
from bench.data.base import Preprocess
from bench.data.decode import decode_into
from bench.data.threads import map_slices
from bench.hashing.code import hash_code
from bench.utils.files import hash_json

RELEASED_JPEG_QUALITY = 85


class CorruptionSpec:
    """One corruption with all its parameters.

    Args:
        name: The registered name of the corruption.
        severity: The severity, starting at 1.
        seed: The seed from which each image's random number generator is derived.
        constants: The name of the set of corruption strengths. None selects it by each image's shorter edge.
        jpeg: Whether to encode each result as JPEG, as the released ImageNet-C and Tiny-ImageNet-C were.
    """

    def __init__(self, name: str, severity: int, *, seed: int, constants: str | None, jpeg: bool) -> None:
        self.name, self.severity, self.constants, self.jpeg = name, int(severity), constants, jpeg
        constant_sets = [constants] if constants else ["cifar", "tiny-imagenet", "imagenet"]
        self._corruptions = {set_name: bind_corruption(name, self.severity, set_name) for set_name in constant_sets}
        corruptions = self._corruptions.values()
        self.is_builtin = all(corruption.is_builtin for corruption in corruptions)
        self.is_geometric = any(corruption.is_geometric for corruption in corruptions)
        # All seeds share one cache file for a deterministic corruption.
        self.seed = int(seed) if any(corruption.is_random for corruption in corruptions) else None
        # Hash the code now, before a user's function runs and possibly modifies its globals.
        code = [
            hash_code(CorruptionSpec.encode_image, CorruptionSpec._corrupt_image),
            *(corruption.fingerprint for corruption in corruptions),
        ]
        self.description: dict[str, Any] = {
            "corruption": name,
            "severity": self.severity,
            "seed": self.seed,
            "constants": constants,
            "jpeg": jpeg,
            "code": hash_json(code),
        }

    def replace_seed(self, seed: int) -> Self:
        """Return a copy with another `seed`, without hashing the code again."""
        spec = copy(self)
        spec.seed = None if self.seed is None else int(seed)
        spec.description = self.description | {"seed": spec.seed}
        return spec

    def encode_image(self, image: np.ndarray, sample: int) -> bytes:
        """Corrupt the uint8 HWC `image`, whose index in the dataset is `sample`, and return its cache record."""
        pixels = self._corrupt_image(image, sample)
        return encode_jpeg(pixels, RELEASED_JPEG_QUALITY) if self.jpeg else pixels.tobytes()

    def move_mask(self, mask: np.ndarray, sample: int, channel_count: int) -> np.ndarray:
        """Apply a geometric corruption to the HW `mask` of the image `sample`, which has `channel_count` channels.

        Interpolation would mix class numbers, so each class moves as a binary image, with the image's random draws.
        Each pixel gets the class that covers most of it. Pixels from outside the image get class 0.
        """
        values = np.union1d(mask, np.zeros(1, np.uint8))
        planes = np.zeros((*mask.shape, len(values) + channel_count), np.uint8)
        planes[..., : len(values)] = 255 * (mask[..., None] == values)
        for start in range(1, len(values), channel_count):
            channels = slice(start, start + channel_count)
            planes[..., channels] = self._corrupt_image(planes[..., channels], sample)
        coverage = planes[..., : len(values)].astype(np.int32)
        coverage[..., 0] = 255 - coverage[..., 1:].sum(2)
        return values[coverage.argmax(2)]

    def _corrupt_image(self, image: np.ndarray, sample: int) -> np.ndarray:
        # Each image has a separate generator, so that order, limit and batching cannot change its pixels.
        rng = np.random.default_rng(int(hash_json([self.name, self.severity, self.seed, int(sample)]), 16))
        return self._corruptions[self.constants or select_constants(min(image.shape[:2]))].apply(image, rng)

    def decode_records(self, records: list[bytes] | list[memoryview], height: int, width: int) -> np.ndarray:
        """Decode the cache `records` of images of one `height` and `width` to a new uint8 NHWC array."""
        if not self.jpeg:
            return np.frombuffer(bytearray().join(records), np.uint8).reshape(len(records), height, width, -1)
        pixels = np.empty((len(records), height, width, count_jpeg_channels(bytes(records[0]))), np.uint8)
        map_slices(len(pixels), lambda rows: decode_into(pixels[rows], [*map(bytes, records[rows])], Preprocess()))
        return pixels


def encode_from_description(
    description: dict[str, Any], images: Sequence[np.ndarray], samples: np.ndarray
) -> list[bytes] | None:
    """Rebuild a CorruptionSpec from its `description` in a subprocess, and corrupt `images` with it.

    Returns:
        The cache records, or None if the subprocess has loaded different code, as after an edit during a run.
    """
    name, severity, seed = description["corruption"], description["severity"], description["seed"] or 0
    spec = _get_cached_spec(name, severity, seed=seed, constants=description["constants"], jpeg=description["jpeg"])
    return list(map(spec.encode_image, images, samples)) if spec.description == description else None


_get_cached_spec = lru_cache(maxsize=1)(CorruptionSpec)
