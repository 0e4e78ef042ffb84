"""Test the plots of a metric against a swept setting."""

import numpy as np

from bench.report.comparison_groups import build_comparison_groups
from bench.report.config import ReportConfig
from bench.report.figures import draw_figures
from bench.report.plots import list_swept_settings

DEFAULTS = {"lr": 1e-3, "loss": "soft", "flip": False}


def add_variant(store, accuracy, method="mine", batch_size=20, **overrides):
    store.add(accuracy, method=method, batch_size=batch_size, parameters=DEFAULTS | overrides, overrides=overrides)


def get_plot_lines(store, name):
    (group,) = build_comparison_groups(store.read_results())
    figure = draw_figures(group, ReportConfig())[f"accuracy-{name}"]
    return {line.get_label(): line.get_xydata().tolist() for line in figure.axes[0].lines}


def test_a_line_joins_rows_that_differ_in_one_numeric_setting(store):
    add_variant(store, 30, lr=1e-2)
    add_variant(store, 60)
    add_variant(store, 50, lr=1e-4)
    add_variant(store, 70, loss="hard")
    add_variant(store, 20, loss="hard", lr=1e-2)
    add_variant(store, 40, batch_size=10)
    add_variant(store, 90, method="other")
    assert get_plot_lines(store, "by-lr") == {
        "mine": [[1e-4, 50], [1e-3, 60], [1e-2, 30]],
        "mine loss=hard": [[1e-3, 70], [1e-2, 20]],
    }
    assert get_plot_lines(store, "by-batch-size") == {"mine": [[10, 40], [20, 60]]}


def test_missing_value_breaks_the_line(store):
    for size, accuracy in (5, 40), (10, None), (20, 60):
        add_variant(store, accuracy, batch_size=size)
    np.testing.assert_equal(get_plot_lines(store, "by-batch-size")["mine"], [[5, 40], [10, np.nan], [20, 60]])


def test_strings_booleans_and_other_methods_produce_no_plot(store):
    add_variant(store, 60)
    add_variant(store, 50, flip=True)
    add_variant(store, 50, loss="hard")
    add_variant(store, 40, method="other", batch_size=10, lr=1e-2)
    assert list_swept_settings(*build_comparison_groups(store.read_results())) == []
