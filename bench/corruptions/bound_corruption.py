"""A corruption function bound to the arguments of one severity."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from bench.hashing.code import hash_code
from bench.hashing.recording import hash_code_and_inputs
from bench.utils.errors import BenchError

type CorruptionFunction = Callable[..., np.ndarray]

# Values outside [0, 1] are clipped. A mean above this limit indicates a result on the scale of 0 to 255.
MAX_PLAUSIBLE_MEAN = 4
SAMPLE_CALL_COUNT = 4  # per severity and channel count, since a random draw may choose the file


def to_uint8(image: np.ndarray) -> np.ndarray:
    """Clip and truncate `image`, as Hendrycks and Dietterich do. Rounding would be half a gray level brighter."""
    return (np.clip(image, 0, 1) * 255).astype(np.uint8)


@dataclass(frozen=True)
class BoundCorruption:
    """One corruption at one severity, with one constant set."""

    name: str
    function: CorruptionFunction
    arguments: tuple[Any, ...]
    files: tuple[bytes, ...]  # file contents, passed as one more argument unless empty
    is_random: bool  # whether `function` takes a random number generator as its last argument
    is_builtin: bool
    is_rounded: bool  # whether results are rounded to the nearest gray level instead of truncated
    severity_count: int
    is_geometric: bool  # whether it only moves pixels, so that a segmentation mask must move with them

    @property
    def fingerprint(self) -> str:
        """The hash of the code, arguments and files that determine the pixels."""
        file_hashes = [hashlib.sha256(content).hexdigest() for content in self.files]
        wrappers = BoundCorruption.apply, BoundCorruption._call_user_function
        code_hash = hash_code(self.function, self.arguments, file_hashes, self.is_rounded, *wrappers)
        return code_hash if self.is_builtin else hash_code_and_inputs(code_hash, self._run_on_samples)

    def _run_on_samples(self) -> None:
        """Make a user's function read its files. Every severity runs, so the hash is the same in every sweep."""
        rng = np.random.default_rng(0)
        for severity, channel_count, _ in product(range(1, self.severity_count + 1), (1, 3), range(SAMPLE_CALL_COUNT)):
            with suppress(Exception):  # the function may require another image size
                self.function(rng.random((32, 32, channel_count)), severity, rng)

    def apply(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a corrupted copy of the uint8 HWC `image`, which has 1 or 3 channels, with draws from `rng`."""
        arguments = [*self.arguments, *([self.files] if self.files else []), *([rng] if self.is_random else [])]
        result = (self.function if self.is_builtin else self._call_user_function)(image / 255, *arguments)
        return to_uint8((result * 255).round() / 255 if self.is_rounded else result)

    def _call_user_function(self, image: np.ndarray, *arguments: Any) -> np.ndarray:
        """Call a user-defined function, and validate its result."""
        try:
            result = np.asarray(return_value := self.function(image, *arguments))
        except Exception as error:
            raise BenchError(
                f"The corruption '{self.name}' failed: {type(error).__name__}: {error}. It is called as "
                f"f(image, severity, rng), and image was a float array of shape {image.shape}."
            ) from error
        if result.shape != image.shape:
            actual = f"shape {result.shape}" if result.ndim else repr(return_value)
        elif result.dtype.kind not in "fb":
            actual = f"{result.dtype} values"
        elif not np.isfinite(result).all():
            actual = "NaN or infinite values"
        elif result.mean() > MAX_PLAUSIBLE_MEAN:
            actual = f"values up to {result.max():.0f}"
        else:
            return result.astype(np.float64)
        raise BenchError(
            f"The corruption '{self.name}' returned {actual}. Return floats in [0, 1], shape {image.shape}."
        )
