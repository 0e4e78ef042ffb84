import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import tifffile
from data.samples import make_noise, open_images, read_pixels, save_image
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from bench.data import decode
from bench.data.base import Preprocess
from bench.data.decode import decode_rgb, read_16_bit_values
from bench.utils.errors import BenchError

COLOR = make_noise(6, 9, 3)
GRAY = COLOR[..., 0]


def make_rotation_exif():
    exif = Image.Exif()
    exif[0x0112] = 6
    return exif


def make_palette_image():
    image = Image.fromarray(np.arange(GRAY.size, dtype=np.uint8).reshape(GRAY.shape))
    image.putpalette(COLOR.tobytes())
    return image


def read_single_image(root, **options):
    return read_pixels(open_images(f"folder:{root}", **options))[0]


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("gray.png", GRAY, np.dstack([GRAY] * 3)),
        ("16-bit.png", GRAY.astype(np.uint16) * 257, np.dstack([GRAY] * 3)),
        ("16-bit.tif", GRAY.astype(np.uint16) << 8, np.dstack([GRAY] * 3)),
        ("16-bit.pgm", GRAY.astype(np.uint16) * 257, np.dstack([GRAY] * 3)),
        ("opaque.png", Image.fromarray(COLOR).convert("RGBA"), COLOR),
        ("transparent.png", np.dstack([COLOR, 0 * GRAY]), np.full_like(COLOR, 255)),
        ("palette.png", make_palette_image(), COLOR),
        ("cmyk.tif", Image.fromarray(COLOR).convert("CMYK"), COLOR),
        ("bits.png", GRAY > 127, np.dstack([(GRAY > 127) * 255] * 3)),
    ],
)
def test_every_mode_is_converted_to_rgb(tmp_path, name, image, expected):
    save_image(tmp_path / "cat" / name, image)
    assert np.array_equal(read_single_image(tmp_path), expected)


@pytest.mark.parametrize("suffix", ["png", "tif", "jpg"])
@pytest.mark.parametrize("shape", [(8, 8, 3), (6, 9, 3)])
def test_exif_rotation_is_applied(tmp_path, suffix, shape):
    unrotated_path = save_image(tmp_path / f"plain.{suffix}", make_noise(*shape))
    save_image(tmp_path / "set/cat" / unrotated_path.name, make_noise(*shape), exif=make_rotation_exif())
    assert np.array_equal(read_single_image(tmp_path / "set"), np.rot90(np.asarray(Image.open(unrotated_path)), -1))


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"exif": b"Exif\0\0nonsense"}])
def test_jpeg_variants_match_pillow(tmp_path, mode, options):
    path = save_image(tmp_path / "cat/1.jpg", Image.fromarray(make_noise(37, 50, 3)).convert(mode), **options)
    assert np.array_equal(read_single_image(tmp_path), Image.open(path).convert("RGB"))


def test_plain_jpeg_uses_the_direct_decoding_path(monkeypatch):
    file = BytesIO()
    Image.fromarray(COLOR).save(file, "JPEG")
    monkeypatch.delattr(decode, "convert_to_rgb")
    result = np.zeros((1, 6, 9, 3), np.uint8)
    decode.decode_into(result, [file.getvalue()], Preprocess(), stretch=False)
    assert np.array_equal(result[0], Image.open(file))


@given(
    st.integers(20, 90),
    st.integers(20, 90),
    st.sampled_from([1, 0.875, 0.9]),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_resizing_matches_timm(height, width, crop, interpolation):
    from timm.data import create_transform

    image = Image.fromarray(make_noise(height, width, 3))
    expected = create_transform(19, crop_pct=crop, interpolation=interpolation, normalize=False)(image)
    actual = decode.resize_and_crop(image, Preprocess(19, crop, interpolation), stretch=False)
    assert np.array_equal(actual, expected.permute(1, 2, 0))


def test_image_at_the_declared_size_is_unchanged(tmp_path):
    save_image(tmp_path / "cat/1.png", make_noise(224, 224, 3))
    assert np.array_equal(read_single_image(tmp_path, preprocess=Preprocess(224, 0.875)), make_noise(224, 224, 3))


def test_grayscale_model_gets_one_channel(tmp_path):
    save_image(tmp_path / "cat/1.png", GRAY)
    assert np.array_equal(read_single_image(tmp_path, preprocess=Preprocess(channels=1)), GRAY[..., None])


@pytest.mark.parametrize(
    ("image", "reason"), [(GRAY.astype(np.float32), "no fixed range"), (make_noise(1, 300), "200 times")]
)
def test_float_or_extremely_narrow_image_is_rejected(tmp_path, image, reason):
    save_image(tmp_path / "cat/odd.tif", image)
    with pytest.raises(BenchError, match=f"odd.tif: .*{reason}"):
        read_single_image(tmp_path)


def test_low_byte_of_a_gray_png_with_alpha_is_read():
    values = GRAY.astype(np.uint16) * 16
    rows = np.dstack([values, np.full_like(values, 65535)]).astype(">u2")
    file = BytesIO()
    file.write(b"\x89PNG\r\n\x1a\n")
    PngImagePlugin.putchunk(file, b"IHDR", struct.pack(">2I5B", *GRAY.shape[::-1], 16, 4, 0, 0, 0))
    PngImagePlugin.putchunk(file, b"IDAT", zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows)))
    PngImagePlugin.putchunk(file, b"IEND")
    assert np.array_equal(read_16_bit_values(file.getvalue()), values)
    assert np.array_equal(decode_rgb(file.getvalue(), bits=12), np.dstack([GRAY] * 3))


@pytest.mark.parametrize(
    ("shape", "layout"),
    [((3, 8, 8), {"photometric": "rgb", "planarconfig": "separate"}), ((8, 8, 4), {"photometric": "separated"})],
)
def test_16_bit_tiff_with_an_unreadable_range_is_rejected(shape, layout):
    tifffile.imwrite(file := BytesIO(), np.full(shape, 4000, np.uint16), **layout)
    with pytest.raises(ValueError, match="interleaved RGB"):
        decode_rgb(file.getvalue())
