"""Stream names, and the selection and order of samples."""

from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import BenchError
from bench.schema.stream_spec import parse_stream
from bench.streams.label_sampling import sample_dirichlet_order, select_long_tail

TWO_SHIFTS = {"corruptions": "gaussian_noise,impulse_noise", "limit": 40}


def collapse_repeats(values):
    return [value for value, _ in groupby(values)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Correlated + continual", "continual+dirichlet:0.1"),
        ("reset+dirichlet:1e+2", "dirichlet:100"),
        ("recurring", "continual+recurring:20"),
        ("recurring:2+reset", "reset+recurring:2"),
        ("time-limited", "timed:1"),
    ],
)
def test_stream_name_is_canonical(text, expected):
    assert str(parse_stream(text)) == str(parse_stream(expected)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("contnual", "continual"),
        ("mixed+gradual", "Keep one"),
        ("sorted:2", "takes no argument"),
        ("dirichlet:nan", "the concentration"),
        ("window:2.5", "an integer"),
        ("recurring:", "the number of visits"),
    ],
)
def test_invalid_stream_name_raises(text, message):
    with pytest.raises(BenchError, match=message):
        parse_stream(text)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=200), st.sampled_from([1e-6, 0.01, 1, 1e6]), st.integers(0, 9))
def test_dirichlet_order_is_a_permutation(labels, concentration, seed):
    order = sample_dirichlet_order(np.array(labels), concentration, np.random.default_rng(seed))
    assert sorted(order) == list(range(len(labels)))


def test_lower_concentration_gives_fewer_classes_per_batch():
    labels = np.arange(10_000) % 10

    def count_classes_per_batch(concentration):
        ordered = labels[sample_dirichlet_order(labels, concentration, np.random.default_rng(0))]
        return np.mean([len(set(batch)) for batch in ordered.reshape(-1, 200)])

    assert count_classes_per_batch(0.01) < count_classes_per_batch(1) < 4


def test_long_tail_counts_decrease_by_ratio():
    labels = np.arange(3000) % 3
    assert np.bincount(labels[select_long_tail(labels, 100)]).tolist() == [1000, 100, 10]


@pytest.mark.parametrize("stream", ["continual", "mixed", "sorted", "mixed+dirichlet", "episodic", "window:8", "timed"])
def test_frozen_model_predictions_do_not_depend_on_stream(workspace, stream):
    def get_predictions(stream):
        rows = workspace.run_sweep("natural", stream=stream, **TWO_SHIFTS)
        return sorted(zip(rows.corruption, rows["sample"], rows.label, rows.prediction, strict=True))

    assert get_predictions(stream) == get_predictions("reset")


def test_domain_sequences(workspace):
    def get_shifts(stream, **overrides):
        rows = workspace.run_sweep("natural", stream=stream, **TWO_SHIFTS | overrides)
        return collapse_repeats(
            f"{name[0]}{severity}" for name, severity in zip(rows.corruption, rows.severity, strict=True)
        )

    assert get_shifts("continual") == ["g5", "i5"]
    assert get_shifts("recurring:2") == ["g5", "i5", "g5", "i5"]
    assert get_shifts("gradual", severities=3) == ["g1", "g2", "g3", "g2", "g1", "i1", "i2", "i3", "i2", "i1"]
    assert get_shifts("continual", corruptions="gaussian_noise,clean", severities="1,2") == ["g1", "c0", "g2", "c0"]
    assert len(get_shifts("mixed", order="file")) > 20


def test_label_orders(workspace):
    assert collapse_repeats(workspace.run_sweep("natural", stream="sorted", limit=100).label) == list(range(10))
    counts = np.bincount(workspace.run_sweep("natural", stream="imbalanced:5", limit=500).label)
    assert counts[0] == pytest.approx(5 * counts[9], abs=3)


def test_order_depends_on_seed_and_not_on_method(workspace):
    rows = workspace.run_sweep("natural,tent", stream="mixed+dirichlet+recurring:2", seeds="0,1", **TWO_SHIFTS)
    orders = rows.groupby(["seed", "method"], observed=True)["sample"].agg(list)
    assert orders[0, "natural"] == orders[0, "tent"] != orders[1, "tent"]
    assert orders[0, "tent"][:80] != orders[0, "tent"][80:]


def test_continual_stream_rejects_multi_pass(workspace):
    with pytest.raises(BenchError, match="does not support --protocol multi-pass"):
        workspace.run_sweep("tent", stream="continual", protocol="multi-pass")
