"""Test the metric, colors, size, notes and file names of figures."""

import numpy as np
import pytest

from bench.report import figures
from bench.report.config import ReportConfig
from bench.report.render import build_report_groups
from bench.report.summary import open_results


@pytest.fixture
def draw(store, monkeypatch, tmp_path):
    """A function that runs `bench report --figures`, and returns the figures by file name without encoding them."""

    def run_report(*flags):
        saved = {}

        def record_figures(named_figures, _directory, stem):
            assert not any(name.startswith(f"{stem}-accuracy") for name in saved)
            saved.update({f"{stem}-{name}": figure for name, figure in named_figures.items()})
            return []

        monkeypatch.setattr(figures, "save_figures", record_figures)
        store.report("--figures", tmp_path / "figures", *flags)
        return saved

    return run_report


def get_lines(figure):
    return {line.get_label(): line for line in figure.axes[0].lines if line.get_gid() == "method"}


def test_figures_and_their_names_follow_the_metric(store, draw):
    for severity in 1, 2:
        store.add(80 - 10 * severity, severity=severity)
    drawn = {name.removeprefix("digits-lenet-reset-"): figure for name, figure in draw("--metric", "error").items()}
    assert set(drawn) == {"reliability"} | {
        f"error-{name}" for name in ("by-severity", "heat-map", "along-stream", "against-cost")
    }
    assert get_lines(drawn["error-by-severity"])["natural"].get_ydata().tolist() == [30, 40]
    assert get_lines(drawn["error-against-cost"])["natural"].get_ydata().tolist() == [35]
    assert get_lines(drawn["error-along-stream"])["natural"].get_ydata().mean() == pytest.approx(40)
    assert drawn["error-heat-map"].axes[0].images[0].get_array().tolist() == [[35]]
    assert draw("--metric", "mce")["digits-lenet-reset-mce-heat-map"].axes[0].images[0].get_array().tolist() == [[100]]


def test_a_method_has_one_color_in_every_figure_and_selection(store, draw, tmp_path):
    store.add(40)
    store.add(50, method="tent", batch_size=10)
    store.add(60, method="tent")
    store.add(60, method="tent", stream="dirichlet:0.1")

    def collect_colors(*flags):
        lines = [item for figure in draw(*flags).values() for item in get_lines(figure).items()]
        return {(label.split()[0], line.get_color()) for label, line in lines}

    colors = collect_colors()
    assert len(colors) == len({color for _, color in colors}) == 2
    assert collect_colors("--methods", "tent", "--stream", "dirichlet:0.1") < colors
    (preset := tmp_path / "paper.toml").write_text("methods = ['natural']\nreport.colors.natural = 'red'")
    assert collect_colors("--preset", preset) == {("natural", "red")}
    preset.write_text("report.colors.natural = 'rde'")
    assert "unknown color 'rde'" in store.report("--preset", preset, "--figures", tmp_path, exit_code=1)


def test_print_options_drop_title_and_provenance_but_not_incomplete_methods(store, draw):
    store.add(40)
    flags = "--no-figure-titles", "--no-provenance", "--figure-width", 3.3
    for figure in draw(*flags).values():
        assert (figure.axes[0].get_title(), figure.texts, figure.get_figwidth()) == ("", [], 3.3)
    store.add(method="tent")
    assert {figure.texts[0].get_text() for figure in draw(*flags).values()} == {"Incomplete: tent (missing)."}


def test_file_names_state_what_distinguishes_two_tables(store, draw):
    store.add(40)
    store.add(40, n=100)
    store.add(40, protocol="multi-pass", stream="dirichlet:0.1")
    assert [name.removesuffix("-reliability") for name in draw() if name.endswith("reliability")] == [
        "digits-lenet-reset-n200",
        "digits-lenet-reset-n100",
        "digits-lenet-dirichlet-0-1-multi-pass",
    ]


def test_notes_are_plotted_from_a_store_and_from_its_summary(store, tmp_path):
    loss = np.where(np.arange(200) < 4, np.nan, np.arange(200) // 20)
    for seed in 0, 1:
        store.add(40, seed=seed)
        store.add(50, method="tent", seed=seed, rows={"note_loss": loss + seed, "note_../used": np.arange(200) % 2 > 0})
    store.report("--out", tmp_path / "summary.jsonl")
    for location in store.directory, tmp_path / "summary.jsonl":
        drawn = figures.draw_figures(*build_report_groups(open_results(location), ReportConfig()), ReportConfig())
        lines = get_lines(drawn["note-loss-along-stream"])
        assert list(lines) == ["tent"]
        np.testing.assert_array_equal(lines["tent"].get_xydata().T, [np.arange(2, 200, 4), loss[::4] + 0.5])
        assert set(get_lines(drawn["note-used-along-stream"])["tent"].get_ydata()) == {0.5}
