import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from bench.streams.batch_loader import to_float
from bench.transforms.augmix import AUGMIX_DRAWS, apply_augmix

AFFINE, BILINEAR = Image.Transform.AFFINE, Image.Resampling.BILINEAR
# The operations at level 5, for an image of width 48 and height 36.
PILLOW_OPERATIONS = [
    lambda image: image.transform(image.size, AFFINE, (1, 0.15, 0, 0, 1, 0), BILINEAR),
    lambda image: image.transform(image.size, AFFINE, (1, 0, 0, 0.15, 1, 0), BILINEAR),
    lambda image: image.transform(image.size, AFFINE, (1, 0, 8, 0, 1, 0), BILINEAR),
    lambda image: image.transform(image.size, AFFINE, (1, 0, 0, 0, 1, 6), BILINEAR),
    lambda image: image.rotate(15, BILINEAR),
    ImageOps.autocontrast,
    ImageOps.equalize,
    lambda image: ImageOps.posterize(image, 2),
    lambda image: ImageOps.solarize(image, 128),
]


@pytest.mark.parametrize("operation_index", range(len(PILLOW_OPERATIONS)))
def test_each_operation_matches_pillow(operation_index):
    pixels = np.random.default_rng(0).integers(20, 200, (36, 48, 3), np.uint8)
    pixels[[0, -1]] = pixels[:, [0, -1]] = 0  # Pillow does not blend the outermost pixels with the fill color.
    chain_draws = [0.5, 0.0] + [(operation_index + 0.5) / 9, 1.0, 0.9] * 3
    actual = apply_augmix(
        to_float(torch.from_numpy(pixels)[None]), torch.tensor([[1.0] + chain_draws * 3]), strength=5.001
    )
    expected = to_float(torch.from_numpy(np.array(PILLOW_OPERATIONS[operation_index](Image.fromarray(pixels))))[None])
    assert (actual - expected).abs().max() < 1.5 / 255


@given(st.integers(0, 99), st.sampled_from([1, 3]), st.integers(1, 20), st.integers(1, 20), st.sampled_from([0, 0.5]))
def test_output_is_independent_of_the_batch_and_in_range(seed, channels, height, width, fill):
    generator = torch.Generator().manual_seed(seed)
    images = torch.rand(4, channels, height, width, generator=generator)
    draws = torch.rand(4, AUGMIX_DRAWS, generator=generator)
    mixed = apply_augmix(images, draws, fill=fill)
    assert mixed.min() >= 0 and mixed.max() <= 1 + 1e-6
    torch.testing.assert_close(apply_augmix(images[2:3], draws[2:3], fill=fill), mixed[2:3])


def test_gpu_path_needs_no_host_synchronization():
    images = torch.empty(2, 3, 8, 8, device="meta")
    assert apply_augmix(images, torch.empty(2, AUGMIX_DRAWS, device="meta")).shape == images.shape
