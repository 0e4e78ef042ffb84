"""Compare TeSLA and OptTTA with the outputs of their authors' code on the same weights, images and draws."""

import pytest
from segmentation.fixed_draws import predict_probabilities, summarize_probabilities

# A higher learning rate and a lower teacher momentum than the defaults, so that three batches have an effect.
TESLA_HYPERPARAMETERS = {"lr": 2e-3, "momentum": 0.8, "views": 2}
VOLUME_HYPERPARAMETERS = {"volume_steps": 8, "views": 0, "lr": 2e-4}


@pytest.mark.parametrize(
    ("channels", "hyperparameters", "expected", "tolerance"),
    [
        (1, {}, [0.5150, 0.7487, 0.7372, 0.6373, 0.5216, 0.6031], 0.005),
        (1, VOLUME_HYPERPARAMETERS, [0.5310, 0.8234, 0.2768, 0.3916, 0.7037, 0.5914], 0.005),
        (1, {"epochs": 3, "warmup": 1}, [0.5294, 0.7246, 0.7109, 0.6383, 0.4944, 0.5884], 0.01),
        (3, {}, [0.2151, 0.3474, 0.3022, 0.2211, 0.2713, 0.3026], 0.02),
    ],
    ids=["grayscale", "volumes", "multi-pass", "color"],
)
def test_tesla_matches_authors_outputs(channels, hyperparameters, expected, tolerance):
    """Without adaptation, at least one value differs by 0.04 or more in each case."""
    assert summarize_probabilities(
        predict_probabilities("tesla", channels, **TESLA_HYPERPARAMETERS | hyperparameters)
    ) == pytest.approx(expected, abs=tolerance)


def test_opttta_matches_authors_outputs():
    actual = predict_probabilities("opttta", 1, steps=10, later_steps=1, slices=4, views=16)
    assert summarize_probabilities(actual) == pytest.approx([0.6459, 0.5862, 0.5676, 0.4832, 0.4464, 0.5871], abs=1e-3)
