"""Decode the bytes of an image file to the pixels that a model receives."""

import re
import sys
from collections.abc import Sequence
from functools import cache
from io import BytesIO
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from bench.data.base import Preprocess

# A subset of Pillow's formats: some of its other readers start subprocesses or mistake text for an image.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
MAX_ASPECT_RATIO = 200
FULL_BIT_DEPTH = 16


def open_image(file: IO[bytes]) -> ImageFile.ImageFile:
    """Open `file` as an image in one of FORMATS, reading only its header."""
    return Image.open(file, formats=_get_installed_formats())


@cache
def _get_installed_formats() -> tuple[str, ...]:
    installed_formats = Image.registered_extensions().values()
    return tuple(name for name in FORMATS if name in installed_formats)


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert `image` to 8-bit RGB, applying its EXIF orientation and compositing transparency over white."""
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(f"it is {image.width} x {image.height}: one edge is over {MAX_ASPECT_RATIO} times the other")
    _validate_range(image)
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Image.convert would clip 16-bit values at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_16_bit_values(content: bytes) -> np.ndarray | None:
    """Return the gray or RGB values of the image file `content` if it has 16 bits per channel, and otherwise None."""
    image = open_image(BytesIO(content))
    if image.mode.startswith("I"):
        _validate_range(image)
        return np.asarray(ImageOps.exif_transpose(image))
    raw_modes = [tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args for tile in image.tile]
    if raw_modes == ["LA;16B"]:  # a gray PNG with alpha has four bytes per pixel: gray high, gray low, and alpha
        image.tile = [tile._replace(args="RGBA") for tile in image.tile]
        channels = np.asarray(ImageOps.exif_transpose(image), np.uint16)
        return channels[..., 0] << 8 | channels[..., 1]
    if not raw_modes or not (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(raw_modes[0]))):
        return None
    # Pillow keeps only the high byte of a color value. Decoding with the opposite byte order gives the low byte.
    is_big_endian = match[2] == "B" or (match[2] == "N" and sys.byteorder == "big")
    raw_mode, swapped_image = match[1] + ("L" if is_big_endian else "B"), open_image(BytesIO(content))
    swapped_image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in swapped_image.tile
    ]
    high, low = (np.asarray(ImageOps.exif_transpose(part), np.uint16)[..., :3] for part in (image, swapped_image))
    return high << 8 | low


def decode_rgb(content: bytes, bits: int = FULL_BIT_DEPTH) -> Image.Image:
    """Decode the image file `content` to 8-bit RGB. In a 16-bit file, `bits` bits are in use and higher values clip."""
    if bits != FULL_BIT_DEPTH and (values := read_16_bit_values(content)) is not None:
        return convert_to_rgb(Image.fromarray((values >> (bits - 8)).clip(0, 255).astype(np.uint8)))
    return convert_to_rgb(open_image(BytesIO(content)))


def _validate_range(image: Image.Image) -> None:
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("signed or 32-bit values have no fixed range; save it with 8 or 16 unsigned bits")
    tags = getattr(image, "tag_v2", {})
    is_planar = tags.get(ExifTags.Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1
    if (is_planar or image.mode == "CMYK") and FULL_BIT_DEPTH in tags.get(ExifTags.Base.BitsPerSample, ()):
        raise ValueError("the range of a planar or CMYK 16-bit TIFF cannot be read; save it as interleaved RGB")


def resize_and_crop(image: Image.Image, preprocess: Preprocess, stretch: bool) -> Image.Image:
    """Resize and center-crop `image` as torchvision and timm do. `stretch` resizes it to a square before the crop."""
    size = preprocess.size
    if size is None or image.size == (size, size):
        return image
    shorter_edge, stretch = int(size / preprocess.crop + 1e-6), stretch or preprocess.stretch
    width, height = (shorter_edge if stretch else shorter_edge * edge // min(image.size) for edge in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    resized = image.resize((width, height), Image.Resampling[preprocess.interpolation.upper()])
    return resized.crop((left, top, left + size, top + size))


def decode_into(
    pixels: np.ndarray,
    contents: Sequence[bytes],
    preprocess: Preprocess,
    stretch: bool = False,
    bits: int = FULL_BIT_DEPTH,
) -> None:
    """Decode image files into an existing array.

    Args:
        pixels: The uint8 NHWC output array.
        contents: The bytes of one image file per row of `pixels`.
        preprocess: The size, crop and interpolation to apply.
        stretch: Whether to resize to a square before the crop, instead of keeping the aspect ratio.
        bits: The number of bits in use in 16-bit files.
    """
    count, height, width, channels = pixels.shape
    size = width, height
    # A JPEG that needs no conversion is decoded directly into this array, which has Pillow's RGBX layout.
    # Going through np.asarray holds the GIL twice as long, and the GIL limits the speedup from threads.
    rgbx = np.zeros((count, height, width, 4), np.uint8)
    for buffer, content in zip(rgbx, contents, strict=True):
        if channels == 3 and _is_plain_jpeg(open_image(BytesIO(content)), size):
            Image.frombuffer("RGBX", size, buffer, "raw", "RGBX", 0, 1).frombytes(content, "jpeg", "RGB", "")
    is_decoded = rgbx[:, -1, -1, 3] == 255  # the decoder sets the fourth byte of each pixel that it writes
    if is_decoded.any():
        for channel in range(3):  # much faster than copying three bytes at a time
            pixels[..., channel] = rgbx[..., channel]
    for index in np.flatnonzero(~is_decoded).tolist():
        image = resize_and_crop(decode_rgb(contents[index], bits), preprocess, stretch)
        pixels[index] = np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image))


def _is_plain_jpeg(image: Image.Image, size: tuple[int, int]) -> bool:
    has_expected_format = (image.format, image.mode, image.size) == ("JPEG", "RGB", size)
    return has_expected_format and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
