"""Add legends and captions to plots, and write them as image files."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.colors import is_color_like
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from bench.report import plots
from bench.report.captions import build_caption
from bench.report.comparison_groups import ComparisonGroup
from bench.report.config import ReportConfig
from bench.report.formatting import format_shifts, group_by, join_names, sanitize_text
from bench.report.layouts import Shifts
from bench.report.overlays import plot_overlays
from bench.report.table import compute_entry
from bench.utils.errors import BenchError
from bench.utils.files import write_atomically

CAPTION_CHARACTERS_PER_INCH = 17
PLOT_WIDTH_INCHES = 5.8  # without the legend
MAX_PRINT_HEIGHT_INCHES = 2.8
LEGEND_HANDLE_INCHES = 0.45
MAX_LEGEND_ROWS = 16
MAX_NAME_PART_LENGTH = 40
_STYLE = {
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3
    "font.size": 9,
    "lines.markersize": 4,
    "lines.linewidth": 1.3,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "savefig.dpi": 160,
    "savefig.bbox": "tight",
}
_PRINT_STYLE = {"font.size": 8, "axes.titlesize": 8, "lines.markersize": 3, "lines.linewidth": 1}

type Plot = Callable[[Axes, plots.PlotContext], Shifts]


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply the style of all figures, regardless of the user's matplotlib settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # matplotlib draws a box instead
        yield


@use_figure_style()
def draw_figures(group: ComparisonGroup, config: ReportConfig) -> dict[str, Figure]:
    """Return, by name, each figure for which `group` has the data."""
    for method_name, color in config.colors.items():
        if not is_color_like(color):
            raise BenchError(
                f'[report.colors] gives {method_name} the unknown color {color!r}. Use "red" or "#D55E00".'
            )
    context = plots.PlotContext(group, config)
    with matplotlib.style.context(_PRINT_STYLE if config.figure_width else {}):
        return {name: figure for name, plot in _list_plots(context).items() if (figure := _draw_figure(plot, context))}


def _list_plots(context: plots.PlotContext) -> dict[str, Plot]:
    metric = context.metric
    sweeps = {f"{metric}-by-{name}": name for name in plots.list_swept_settings(context.group)}
    notes = {f"note-{name}-along-stream": name for name in plots.list_notes(context)}
    named_plots: list[tuple[str, Plot]] = [
        (f"{metric}-by-severity", plots.plot_severity),
        (f"{context.config.metric or metric}-heat-map", plots.plot_heat_map),
        ("reliability", plots.plot_reliability),
        (f"{context.stream_metric}-along-stream", plots.plot_stream),
        (f"{metric}-against-cost", plots.plot_cost),
        ("overlay", plot_overlays),
        *((title, partial(plots.plot_sensitivity, name)) for title, name in sweeps.items()),
        *((title, partial(plots.plot_note, name)) for title, name in notes.items()),
    ]
    return dict(
        zip(_make_file_names([name for name, _ in named_plots]), (plot for _, plot in named_plots), strict=True)
    )


def _make_file_names(titles: list[str]) -> list[str]:
    """Return a file name for each of `titles`. Repeated names are numbered, also if only their case differs."""
    names = [re.sub(r"[^A-Za-z0-9_+]+", "-", title).strip("-") for title in titles]
    counts = (list(map(str.lower, names[: index + 1])).count(name.lower()) for index, name in enumerate(names))
    return [name + f"--{count}" * (count > 1) for name, count in zip(names, counts, strict=True)]


def _draw_figure(plot: Plot, context: plots.PlotContext) -> Figure | None:
    group, config, width = context.group, context.config, context.config.figure_width
    figure = Figure(
        figsize=(width, min(0.7 * width, MAX_PRINT_HEIGHT_INCHES)) if width else (7, 4.4), layout="constrained"
    )
    shifts = plot(axes := figure.add_subplot(), context)
    lines = [line for line in axes.lines if line.get_gid() == "method"]
    if not shifts or not (lines or axes.images):
        return None
    if not config.figure_titles:
        axes.set_title("")
    if lines:
        _add_legend(figure, axes, lines, is_below=bool(width))
    statuses = {method.label: compute_entry(group, method, shifts).status for method in group.methods}
    incomplete = join_names(f"{label} ({status})" for label, status in statuses.items() if status != "ok")
    sentences = [f"{group.name}; {format_shifts(shifts)}.", *build_caption(group, shifts)] if config.provenance else []
    if sentences := sentences + [f"Incomplete: {incomplete}."] * bool(incomplete):
        add_caption(figure, " ".join(sentences))
    return figure


def _add_legend(figure: Figure, axes: Axes, lines: list[Line2D], *, is_below: bool) -> None:
    """Add a legend below or beside `axes`, and enlarge `figure` to make room for it."""
    labels = [str(line.get_label()) for line in lines]
    if is_below:
        column_inches = LEGEND_HANDLE_INCHES + max(map(len, labels)) / CAPTION_CHARACTERS_PER_INCH
        columns = max(1, int(figure.get_figwidth() / column_inches))
        legend = figure.legend(lines, labels, loc="outside lower center", frameon=False, ncols=columns, columnspacing=1)
        figure.set_figheight(figure.get_figheight() + legend.get_window_extent().height / figure.dpi)
    else:
        columns = 1 + (len(lines) - 1) // MAX_LEGEND_ROWS
        legend = axes.legend(lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, ncols=columns)
        figure.set_figwidth(PLOT_WIDTH_INCHES + legend.get_window_extent().width / figure.dpi)


def add_caption(figure: Figure, text: str) -> None:
    """Write `text` below `figure`, wrapped to its width."""
    width = round(CAPTION_CHARACTERS_PER_INCH * figure.get_figwidth())
    figure.text(0.01, -0.01, textwrap.fill(sanitize_text(text), width), va="top", fontsize=7, color="#444444")


@use_figure_style()
def encode_figure(figure: Figure, format: str) -> bytes:
    """Return `figure` as a file in `format`. The file has no date, so that equal results give equal bytes."""
    figure.savefig(buffer := io.BytesIO(), format=format, metadata={"CreationDate": None})
    return buffer.getvalue()


def save_figures(figures: dict[str, Figure], directory: Path, stem: str) -> Iterator[Path]:
    """Write each of `figures` to `directory` as STEM-NAME.png and STEM-NAME.pdf, and yield the paths."""
    for name, figure in figures.items():
        for format in "png", "pdf":
            with write_atomically(path := directory / f"{stem}-{name}.{format}") as temporary_path:
                temporary_path.write_bytes(encode_figure(figure, format))
            yield path


def write_figures(groups: list[ComparisonGroup], directory: Path, config: ReportConfig) -> list[Path]:
    """Write all figures of `groups` to `directory`, and return their paths."""
    paths: list[Path] = []
    for stem, members in group_by(groups, _describe_group).items():
        details = [_list_details(group) for group in members]
        titles = ([stem, *(text for text in texts if not all(text in other for other in details))] for texts in details)
        for group, name in zip(members, _make_file_names(list(map("-".join, titles))), strict=True):
            paths += save_figures(draw_figures(group, config), directory, name)
    return paths


def _describe_group(group: ComparisonGroup) -> str:
    """Return the start of a file name: the dataset, the model, the stream, and other settings unless default."""
    cell = group.cell
    parts = [cell.dataset, cell.model, cell.stream, *["multi-pass"] * (cell.protocol == "multi-pass")]
    parts += ["file-order"] * (cell.order == "file") + ["bf16"] * (cell.precision == "bf16")
    parts += ["variants-of", *group.varied_methods] * bool(group.varied_methods)
    return _make_file_names(["-".join(part[-MAX_NAME_PART_LENGTH:] for part in parts)])[0].lower()


def _list_details(group: ComparisonGroup) -> list[str]:
    """Return the conditions that a file name includes only if they distinguish two groups."""
    cell, shifts = group.cell, format_shifts(group.overview_shifts)[:MAX_NAME_PART_LENGTH]
    return [f"n{cell.limit}", cell.device, "generated" if cell.generated else "released", shifts]
