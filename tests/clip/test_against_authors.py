"""Compare the CLIP methods with the stored outputs of their authors' code. docs/methods.md names the repositories."""

import numpy as np
import pytest
import torch
from clip_reference import (
    FROZEN_CASES,
    REFERENCE_PATH,
    TRAINING_BATCH_SIZE,
    TRAINING_CASES,
    load_reference_clip,
    make_training_images,
    read_unit_features,
    save_reference_clip,
)
from method_runner import run_method
from tiny_clip import IMAGE_SIZE, build_feature_model


def read_expected_output(case):
    with np.load(REFERENCE_PATH) as arrays:
        return torch.from_numpy(arrays[case])


@pytest.fixture(scope="module")
def feature_model():
    return build_feature_model(read_unit_features("classes"))


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    save_reference_clip(directory := tmp_path_factory.mktemp("reference-clip"))
    return directory


@pytest.mark.parametrize("batch_size", [7, 200])
@pytest.mark.parametrize("case", FROZEN_CASES)
def test_frozen_tower_method_matches_at_any_batch_size(case, batch_size, feature_model):
    method, feature_name, parameters = FROZEN_CASES[case]
    features, expected = read_unit_features(feature_name), read_expected_output(case)
    images = torch.zeros(3, IMAGE_SIZE, IMAGE_SIZE).expand(len(features), -1, -1, -1)
    actual = run_method(method, feature_model, images, batch_size, view_features=features, **parameters)
    assert actual.labels.tolist() == expected.argmax(1).tolist()
    if method == "zero":  # The authors return the counts of the 6 votes, plus 1 for the winner of a tie.
        vote_counts = actual.logits.exp() * 6
        is_tie = (vote_counts == vote_counts.amax(1, keepdim=True)).sum(1, keepdim=True) > 1
        torch.testing.assert_close(vote_counts.scatter_add(1, actual.labels[:, None], is_tie.float()), expected)
    else:
        torch.testing.assert_close(actual.logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("case", TRAINING_CASES)
def test_method_that_trains_a_tower_matches(case, clip_directory):
    method, templates, parameters = TRAINING_CASES[case]
    model, images = load_reference_clip(clip_directory, templates), make_training_images()
    actual = run_method(method, model, images, TRAINING_BATCH_SIZE, **parameters)
    torch.testing.assert_close(actual.logits, read_expected_output(case), atol=0.01, rtol=0)
