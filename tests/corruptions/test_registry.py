import subprocess
import sys

import numpy as np
import pytest
from corruptions.conftest import corrupt_image

import bench
from bench import BenchError
from bench.corruptions import BENCHMARK, EXTRA, expand, get_severity_counts, unregister_corruptions
from bench.corruptions.registry import describe_corruptions, select_constants

IMAGE = np.arange(768).astype(np.uint8).reshape(16, 16, 3)


def apply_corruption(name, severity=1, image=IMAGE, constants="cifar"):
    return corrupt_image(image, name, severity, constants)


def test_group_all_contains_the_15_benchmark_corruptions():
    assert len(expand(["all"])) == 15
    assert not set(expand(["all"])) & set(EXTRA)
    assert list(get_severity_counts("cifar")) == [*BENCHMARK, *EXTRA, "brown_noise"]


def test_groups_expand_in_order_without_repeats():
    expected = ["shot_noise", "gaussian_noise", "impulse_noise", "mine"]
    assert expand(["shot_noise", "noise", "mine", "mine"]) == expected


def test_constants_are_selected_by_the_nearest_size():
    set_names = [select_constants(image_size) for image_size in (1, 32, 64, 96, 150, 4000)]
    assert set_names == ["cifar", "cifar", "tiny-imagenet", "tiny-imagenet", "imagenet", "imagenet"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("fog", 0), "severities 1 to 5, not 0"),
        (("fog", 6), "severities 1 to 5, not 6"),
        (("stripe", 2, IMAGE, "mnist"), "only severity 1"),
        (("gausian_noise",), "Did you mean 'gaussian_noise'"),
        (("zigzag",), "mnist only"),
        (("fog", 1, IMAGE, "cifar10"), "Did you mean 'cifar'"),
        (("jpeg_compression", 1, np.zeros((1, 70_000, 1), np.uint8)), "65,500"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(BenchError, match=message):
        apply_corruption(*arguments)


def test_user_defined_corruption_is_listed_and_applied():
    @bench.corruption("darken", severities=2)
    def darken(image, severity, rng):
        """Less light"""
        image -= severity / 255
        return image.astype(np.float32)

    assert get_severity_counts("mnist")["darken"] == get_severity_counts("imagenet")["darken"] == 2
    assert dict(describe_corruptions())["darken"] == "Less light (2 severities)"
    assert np.array_equal(apply_corruption("darken", 2), (IMAGE.astype(int) - 2).clip(0))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda image, severity, rng: None, "returned None"),
        (lambda image, severity, rng: image[1:], r"shape \(15, 16, 3\)"),
        (lambda image, severity, rng: (image * 255).astype(np.uint8), "uint8 values"),
        (lambda image, severity, rng: image * 255, "up to 255"),
        (lambda image, severity, rng: image * np.nan, "NaN"),
        (lambda image, severity, rng: 1 / 0, "ZeroDivisionError"),
        (lambda image: image, r"f\(image, severity, rng\)"),
    ],
)
def test_invalid_user_function_is_reported(function, message):
    bench.corruption("mine")(function)
    with pytest.raises(BenchError, match=f"'mine'.*{message}"):
        apply_corruption("mine")


@pytest.mark.parametrize("name", ["", "a b", "a,b", "a\n", "all", "clean", "fog", print])
def test_invalid_and_reserved_names_are_rejected(name):
    with pytest.raises(BenchError, match=r"[Nn]ame"):
        bench.corruption(name)(lambda image, severity, rng: image)


@pytest.mark.parametrize("severities", [0, 2.5, 101])
def test_invalid_severity_counts_are_rejected(severities):
    with pytest.raises(BenchError, match="from 1 to 100 severities"):
        bench.corruption("mine", severities=severities)


def test_name_is_reserved_for_its_module_until_unregistered():
    def define_corruption(module, value):
        source = f"bench.corruption('mine')(lambda image, severity, rng: image * 0 + {value})"
        exec(source, {"__name__": module, "bench": bench})

    define_corruption("first", 0)
    define_corruption("first", 1)
    assert apply_corruption("mine").min() == 255
    with pytest.raises(BenchError, match="already defines"):
        define_corruption("second", 0)
    unregister_corruptions(lambda module: module == "first")
    define_corruption("second", 0)
    assert apply_corruption("mine").max() == 0


def test_listing_imports_no_slow_library():
    code = "import sys, bench.corruptions.registry as r; r.describe_corruptions(); print(*sys.modules)"
    module_names = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "cv2", "scipy.ndimage", "skimage.color"} & set(module_names.split())
