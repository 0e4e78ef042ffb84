"""Test the classification metrics and collapse detection."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.store.metrics import NO_COLLAPSE, TASK_METRICS

METRICS = TASK_METRICS["classification"]


def test_metrics_of_four_images_match_manual_calculation():
    rows = {
        "label": np.array([0, 0, 0, 7]),
        "prediction": np.array([0, 0, 1, 1]),
        "confidence": np.array([0.95, 1.0, 0.5, 0.3]),
        "label_rank": np.array([0, 0, 4, 5]),
        "nll": np.array([0.0, 1, 2, 3]),
        "brier": np.array([0.0, 0, 1, 1]),
    }
    assert {name: metric.compute(rows) for name, metric in METRICS.items()} == pytest.approx(
        {
            **{"accuracy": 50, "error": 50, "class-error": 100 * (1 / 3 + 1) / 2, "top5": 75},
            **{"ece": 100 * (0.05 + 0.5 + 0.3) / 4, "nll": 1.5, "brier": 0.5, "collapse": NO_COLLAPSE},
        }
    )


def find_collapse(labels, predictions):
    rows = {"label": labels, "prediction": predictions, "step": np.arange(len(labels)) // 10}
    return METRICS["collapse"].compute(rows)


@given(st.integers(0, 90), st.integers(0, 99))
def test_collapse_is_located_within_one_step(step, seed):
    labels = np.random.default_rng(seed).integers(10, size=1000)
    assert find_collapse(labels, np.where(np.arange(1000) < 10 * step, labels, 3)) in (step, max(step - 1, 0))


@given(st.integers(2, 1000), st.integers(0, 99))
def test_no_collapse_in_confused_skewed_or_recovered_streams(classes, seed):
    rng = np.random.default_rng(seed)
    labels, constant = rng.integers(classes, size=1000), np.zeros(1000, int)
    runs = np.arange(1000) // 100
    assert find_collapse(runs, np.where(runs >= 8, 0, runs)) == NO_COLLAPSE  # two classes confused
    assert find_collapse(np.where(rng.random(1000) < 0.9, 0, labels), constant) == NO_COLLAPSE
    assert find_collapse(labels, np.where(np.arange(1000) < 800, 0, labels)) == NO_COLLAPSE


def test_collapse_is_detected_in_a_sorted_stream():
    labels = np.arange(1000) // 100
    assert find_collapse(labels, np.where(labels >= 4, 0, labels)) == 40
