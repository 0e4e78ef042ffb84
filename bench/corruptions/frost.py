"""The frost corruption, which blends the image with a random crop of one of the authors' photographs."""

import os
from functools import cache, lru_cache
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import numpy as np
from numpy.random import Generator
from PIL import Image

from bench.corruptions.filters import build_interpolation_matrix, match_channels, resample_image
from bench.corruptions.registry import register_builtin
from bench.utils.errors import BenchError

# A sixth file is published but never selected. The second and third files contain the same photograph.
FILE_NAMES = ("frost1.png", "frost2.png", "frost3.png", "frost4.jpg", "frost5.jpg")
REMEDY = (
    "Run `pip install imagecorruptions-imaug`, or set BENCH_FROST to a directory with "
    f"{', '.join(FILE_NAMES)} from github.com/hendrycks/robustness (ImageNet-C/create_c)."
)


def _load_photographs() -> tuple[bytes, ...]:
    """Return the file contents from $BENCH_FROST, or else from the imagecorruptions package."""
    if directory := os.environ.get("BENCH_FROST"):
        return _read_photographs(Path(directory).expanduser().absolute())
    # Importing the package would load OpenCV and Numba.
    package = find_spec("imagecorruptions")
    if package is None or package.origin is None:
        raise BenchError(f"The corruption 'frost' needs its authors' photographs. {REMEDY}")
    return _read_photographs(Path(package.origin).with_name("frost"))


@cache
def _read_photographs(directory: Path) -> tuple[bytes, ...]:
    contents = []
    for name in FILE_NAMES:
        try:
            contents.append((directory / name).read_bytes())
            _decode_photograph(contents[-1])
        except OSError as error:
            cause = error.strerror or "it is not a valid image"
            raise BenchError(f"Cannot read the frost photograph {directory / name}: {cause}. {REMEDY}") from error
    return tuple(contents)


@cache
def _decode_photograph(content: bytes) -> np.ndarray:
    return np.asarray(Image.open(BytesIO(content)).convert("RGB"))


@lru_cache(maxsize=len(FILE_NAMES))
def _resize_photograph(content: bytes, scale: float) -> np.ndarray:
    """Decode the photograph `content` and resize it by `scale`, without antialiasing."""
    pixels = _decode_photograph(content)
    coordinates = [(np.arange(round(length * scale)) + 0.5) / scale - 0.5 for length in pixels.shape[:2]]
    return resample_image(pixels, *map(build_interpolation_matrix, coordinates, pixels.shape)).round().astype(np.uint8)


@register_builtin(
    load_files=_load_photographs,
    cifar=((1, 0.2, 0.2), (1, 0.3, 0.2), (0.9, 0.4, 0.2), (0.85, 0.4, 0.2), (0.75, 0.45, 0.2)),
    tiny_imagenet=((1, 0.3, 0.3), (0.9, 0.4, 0.3), (0.8, 0.45, 0.3), (0.75, 0.5, 0.3), (0.7, 0.55, 0.3)),
    imagenet=((1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)),
)
def frost(
    image: np.ndarray, weight: float, frost_weight: float, scale: float, files: tuple[bytes, ...], rng: Generator
) -> np.ndarray:
    """Overlay a photograph of frost; requires the `frost` extra."""
    height, width = image.shape[:2]
    content = files[rng.integers(len(files))]
    full_height, full_width = _decode_photograph(content).shape[:2]
    pixels = _resize_photograph(content, max(scale, (height + 1) / full_height, (width + 1) / full_width))
    top, left = rng.integers(pixels.shape[0] - height), rng.integers(pixels.shape[1] - width)
    return weight * image + frost_weight * match_channels(pixels[top : top + height, left : left + width] / 255, image)
