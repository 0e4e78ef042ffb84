"""The two CSV files contain measurements of the authors' generators, run on `load_reference_image(constants)`.

They come from hendrycks/robustness, google-research/mnist-c and facebookresearch/augmentation-corruption.
`authors_pixels.csv` was made after `np.random.seed(0)`. `change` is the mean distance from the clean image,
and `probes` are 12 evenly spaced values.
"""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import skimage
from corruptions.conftest import corrupt_image

from bench.corruptions import get_severity_counts
from bench.corruptions.registry import CONSTANT_SETS


class LegacyGenerator(np.random.RandomState):
    """Reproduce the random numbers that the authors' code draws from NumPy's global state."""

    integers = np.random.RandomState.randint


@cache
def load_reference_image(constants):
    step = {"mnist": 16, "cifar": 14, "tiny-imagenet": 7, "imagenet": 2}[constants]
    pixels = skimage.data.astronaut()[:448:step, 32:480:step]
    green = pixels[..., 1:2]
    return green * (green > 100) if constants == "mnist" else pixels


def read_reference_rows(file_name):
    rows = {}
    for row in csv.DictReader(Path(__file__).with_name(file_name).read_text().splitlines()):
        rows.setdefault((row["constants"], row["name"]), []).append(row)
    return rows


PIXELS, STATISTICS = read_reference_rows("authors_pixels.csv"), read_reference_rows("authors_statistics.csv")


@pytest.mark.parametrize(("constants", "name"), PIXELS)
def test_the_same_draws_give_the_authors_pixels(constants, name):
    clean = load_reference_image(constants)
    assert len(PIXELS[constants, name]) == get_severity_counts(constants)[name]
    for row in PIXELS[constants, name]:
        actual = corrupt_image(clean, name, int(row["severity"]), constants, LegacyGenerator(0)).astype(int)
        probes = actual.ravel()[np.linspace(0, actual.size - 1, 12).astype(int)]
        assert abs(probes - np.array(row["probes"].split(), int)).max() <= 1
        # Here black becomes 25.5 before rounding, and the authors' float32 breaks that tie the other way.
        has_rounding_tie = (constants, name, row["severity"]) == ("mnist", "snow", "1")
        assert actual.mean() == pytest.approx(float(row["mean"]), abs=1 if has_rounding_tie else 0.1)
        assert abs(actual - clean).mean() == pytest.approx(float(row["change"]), abs=1 if has_rounding_tie else 0.1)


@pytest.mark.parametrize(("constants", "name"), STATISTICS)
def test_other_draws_give_the_authors_statistics(constants, name):
    clean, rng = load_reference_image(constants), np.random.default_rng(0)
    for row in STATISTICS[constants, name]:
        draw_count, severity = int(row["draws"]), int(row["severity"])
        actual = np.array([corrupt_image(clean, name, severity, constants, rng) for _ in range(draw_count)], int)
        for statistic, value in (("mean", actual.mean()), ("change", abs(actual - clean).mean())):
            standard_error = float(row[f"{statistic}_sd"]) * (2 / draw_count) ** 0.5
            assert value == pytest.approx(float(row[statistic]), abs=4 * standard_error)


def test_every_corruption_has_reference_values_or_a_documented_exception():
    combinations = {(constants, name) for constants in CONSTANT_SETS for name in get_severity_counts(constants)}
    assert combinations - set(PIXELS) - set(STATISTICS) == {
        ("mnist", "brown_noise"),  # no published constants
        ("tiny-imagenet", "brown_noise"),
        ("mnist", "frost"),  # OpenCV converts the photographs to grayscale differently
    }


@pytest.mark.parametrize(
    "name",
    ["defocus_blur", "gaussian_blur", "brightness", "contrast", "saturate", "jpeg_compression", "spatter"],
)
@pytest.mark.parametrize("severity", [1, 3, 5])
def test_whole_images_match_the_imagecorruptions_package(name, severity):
    reference = pytest.importorskip("imagecorruptions", reason="install the dev extra")
    clean = load_reference_image("imagenet")
    np.random.seed(0)
    expected = reference.corrupt(clean, corruption_name=name, severity=severity)
    actual = corrupt_image(clean, name, severity, constants="imagenet", rng=LegacyGenerator(0))
    assert abs(actual.astype(int) - expected).max() <= 1
