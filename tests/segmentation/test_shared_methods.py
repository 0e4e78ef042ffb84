"""Test the methods that use the same code for classification and segmentation."""

import pytest
from segmentation.fixed_draws import BATCH_SIZE, predict_probabilities
from torch.testing import assert_close

from bench.utils.errors import BenchError


@pytest.fixture(scope="module")
def bn_probabilities():
    return predict_probabilities("bn", 1)


@pytest.mark.parametrize("method", ["tent", "pl"])
def test_first_batch_equals_bn_and_confidence_then_increases(method, bn_probabilities):
    actual = predict_probabilities(method, 1, lr=0.02)
    assert_close(actual[:BATCH_SIZE], bn_probabilities[:BATCH_SIZE])
    assert actual[BATCH_SIZE:].amax(1).mean() > bn_probabilities[BATCH_SIZE:].amax(1).mean() + 0.01


def test_pl_does_not_adapt_without_confident_pixels(bn_probabilities):
    assert_close(predict_probabilities("pl", 1, lr=0.02, threshold=1), bn_probabilities)


def test_cotta_averages_only_uncertain_pixels(bn_probabilities):
    unaugmented, actual = bn_probabilities[:BATCH_SIZE], predict_probabilities("cotta", 1, views=4)[:BATCH_SIZE]
    is_confident, is_changed = unaugmented.amax(1) >= 0.69, (actual - unaugmented).abs().amax(1) > 1e-5
    assert 0.1 < is_confident.float().mean() < 0.9 and (is_changed != is_confident).float().mean() > 0.999


@pytest.mark.parametrize(
    ("name", "value"),
    [("queue", 4), ("weak", "flip"), ("augmentation", "randaugment"), ("score", "pseudo-label"), ("operations", 12)],
)
def test_tesla_error_names_a_hyperparameter_that_segmentation_does_not_support(name, value):
    with pytest.raises(BenchError, match=f"tesla.{name} is {value}, but it must be"):
        predict_probabilities("tesla", 1, **{name: value})
