import numpy as np
import pytest
from corruptions.conftest import corrupt_image
from hypothesis import given
from hypothesis import strategies as st

from bench.corruptions import get_severity_counts
from bench.corruptions.glass import compose_copies, compose_swaps
from bench.corruptions.registry import CONSTANT_SETS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")  # a NaN warns, and uint8 would hide it


def assert_valid_and_deterministic(image, name, severity, constants):
    image.flags.writeable = False
    first, second = (corrupt_image(image, name, severity, constants, np.random.default_rng(1)) for _ in range(2))
    assert (first.shape, first.dtype) == (image.shape, np.uint8)
    assert np.array_equal(first, second)


@pytest.mark.parametrize("name", get_severity_counts("mnist"))
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3])),
    value_range=st.sampled_from([(0, 1), (255, 256), (0, 256)]),
    data=st.data(),
)
def test_any_shape_and_content_is_supported(name, shape, value_range, data):
    set_names = [set_name for set_name in CONSTANT_SETS if name in get_severity_counts(set_name)]
    constants = data.draw(st.sampled_from(set_names))
    severity = data.draw(st.integers(1, get_severity_counts(constants)[name]))
    image = np.random.default_rng(0).integers(*value_range, shape, np.uint8)
    assert_valid_and_deterministic(image, name, severity, constants)


@pytest.mark.parametrize("name", get_severity_counts("imagenet"))
@pytest.mark.parametrize("shape", [(1, 1, 3), (620, 9, 1), (9, 950, 3)])
def test_single_pixels_and_images_longer_than_the_frost_photographs_are_supported(name, shape):
    assert_valid_and_deterministic(np.random.default_rng(0).integers(0, 256, shape, np.uint8), name, 3, "imagenet")


@pytest.mark.parametrize("name", ["defocus_blur", "zoom_blur", "gaussian_blur", "contrast", "brightness"])
def test_corruption_commutes_with_transposition(name):
    wide = np.random.default_rng(0).integers(0, 256, (30, 51, 3), np.uint8)
    actual, transposed = (corrupt_image(image, name, 3, "imagenet") for image in (wide, wide.swapaxes(0, 1)))
    assert abs(actual.astype(int) - transposed.swapaxes(0, 1)).max() <= 1


@pytest.mark.parametrize("name", ["frost", "spatter", "saturate", "snow", "fog", "glass_blur"])
def test_grayscale_result_is_the_luminance_of_the_rgb_result(name):
    gray = np.random.default_rng(0).integers(0, 60, (32, 32, 1), np.uint8)
    gray_result, rgb_result = (corrupt_image(image, name, 4, "cifar") for image in (gray, gray.repeat(3, 2)))
    assert abs(gray_result[..., 0] - rgb_result @ (0.299, 0.587, 0.114)).max() <= 1


INDEX_PAIRS = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=40)


@given(INDEX_PAIRS)
def test_swaps_equal_a_sequential_loop(moves):
    expected = list(range(12))
    for first, second in moves:
        expected[first], expected[second] = expected[second], expected[first]
    assert compose_swaps(12, *np.array(moves, int).reshape(-1, 2).T).tolist() == expected


@given(INDEX_PAIRS)
def test_copies_equal_a_sequential_loop(moves):
    moves = sorted(dict(moves).items(), reverse=True)
    expected = list(range(12))
    for target, source in moves:
        expected[target] = expected[source]
    assert compose_copies(12, *np.array(moves, int).reshape(-1, 2).T).tolist() == expected
