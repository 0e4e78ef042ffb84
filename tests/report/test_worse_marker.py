"""Test the marker for values that are worse than those of the unadapted model."""

import pytest

FOOTNOTE = "Worse than the unadapted model with the same weights, images and stream."


def read_column(store, *flags):
    return {label: row["gaussian_noise"] for label, row in store.read_tables(*flags)[0].items()}


def test_each_method_is_compared_with_the_unadapted_model_of_its_weights(store):
    store.add(50)
    store.add(40, method="tta")  # stateless, but not the unadapted model
    store.add(45, method="tent", state="online")
    store.add(50, method="bn", state="online")
    store.add(70, method="jt", recipe="jt", weights="2")
    store.add(60, method="ttt", recipe="jt", weights="2", state="episodic")
    store.add(30, method="ttcp", recipe="kd", weights="3", state="episodic")
    assert list(read_column(store).values()) == ["50.0", "40.0↓", "45.0↓", "50.0", "**70.0**", "60.0↓", "30.0"]
    assert read_column(store, "--metric", "error")["tent"] == "55.0↑"
    assert FOOTNOTE not in store.report("--methods", "tta,tent,bn")


@pytest.mark.parametrize("change", [{"n": 100}, {"stream": "continual"}, {"severity": 1}, {"seed": 1}], ids=str)
def test_other_images_or_streams_are_not_compared(store, change):
    store.add(50)
    store.add(40, method="tent", state="online", **change)
    assert "↓" not in store.report()


def test_costs_and_differences_below_the_printed_precision_are_not_marked(store):
    store.add(50.04, n=2500)
    store.add(50, n=2500, method="tent", state="online", run={"seconds": 3.0})
    assert FOOTNOTE not in store.report() + store.report("--metric", "time")


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("markdown", "40.0↓"),
        ("latex", r"40.0\rlap{\ensuremath{^\downarrow}}"),
        ("html", '40.0</button><span class="worse">↓</span>'),
    ],
)
def test_marker_and_footnote_appear_in_every_table_format(store, format, expected):
    store.add(50)
    store.add(40, method="tent", state="online")
    report = store.report("--format", format)
    assert expected in report and FOOTNOTE in report
