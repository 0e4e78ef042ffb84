"""Convert between uint8 HWC arrays, Pillow images and JPEG bytes."""

from io import BytesIO

import numpy as np
from PIL import Image

from bench.utils.errors import BenchError

MAX_JPEG_SIZE = 65_500


def to_pil_image(pixels: np.ndarray) -> Image.Image:
    """Convert `pixels`, with 1 or 3 channels, to a Pillow image."""
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    """Return `pixels` as a JPEG file of the given `quality`, from 1 to 100."""
    if (size := max(pixels.shape)) > MAX_JPEG_SIZE:
        raise BenchError(f"JPEG supports edges of at most {MAX_JPEG_SIZE:,} pixels, got {size:,}. Resize the image.")
    to_pil_image(pixels).save(buffer := BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def decode_jpeg(content: bytes) -> np.ndarray:
    """Return the pixels of the JPEG file `content`."""
    return np.atleast_3d(np.asarray(Image.open(BytesIO(content))))


def count_jpeg_channels(content: bytes) -> int:
    """Return the number of channels of the JPEG file `content`, without decoding it."""
    return len(Image.open(BytesIO(content)).getbands())
