import numpy as np
import pytest
from workspace import make_method_source

from bench.config.sweep_config import build_sweep_config
from bench.diagnostics.inspection import inspect_cell
from bench.report.inspection import compute_silhouette_score
from bench.utils.errors import BenchError

TEACHER_METHOD_BODY = """
import copy
stream.probe = teacher = copy.deepcopy(model)
for images in stream:
    teacher.network[1].bias.data += 1
    yield teacher(images)
"""


def run_inspection(workspace, method, **overrides):
    return inspect_cell(build_sweep_config(**workspace.build_options(method, **overrides)))


def test_features_come_from_the_model_that_predicts_at_the_end(workspace):
    workspace.write_plugin(make_method_source("teacher", TEACHER_METHOD_BODY))
    unadapted, adapted = run_inspection(workspace, "natural"), run_inspection(workspace, "teacher")
    assert unadapted.before.features.shape == (20, 144) and not adapted.augmented
    for features in unadapted.after.features, adapted.before.features:
        np.testing.assert_array_equal(features, unadapted.before.features)
    is_active = adapted.before.features > 0
    np.testing.assert_allclose((adapted.after.features - adapted.before.features)[is_active], 3, atol=1e-5)
    assert not workspace.get_file_signatures()


def test_default_shift_is_the_first_corruption_at_its_highest_severity(workspace):
    assert run_inspection(workspace, "natural", corruptions=None, severities=None).cell.domain_sequence == [
        ("gaussian_noise", 5)
    ]


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("natural", {"corruptions": "noise"}, "one cell"),
        ("natural", {"severities": "1,2"}, "one cell"),
        ("tent", {"set": "tent.lr=1,2"}, "one cell"),
        ("natural", {"limit": 3}, "Raise --limit"),
        ("ttt++", {}, "projection head"),
    ],
)
def test_invalid_options_are_rejected(workspace, method, overrides, message):
    with pytest.raises(BenchError, match=message):
        run_inspection(workspace, method, **overrides)


def test_silhouette_score_is_undefined_for_one_class_or_singleton_classes():
    features = np.array([[1.0, 0], [2, 0], [0, 1], [0, 3]])
    assert compute_silhouette_score(features, np.array([0, 0, 1, 1])) == pytest.approx(1)
    assert (
        compute_silhouette_score(features, np.zeros(4)) is None
        and compute_silhouette_score(features, np.arange(4)) is None
    )
