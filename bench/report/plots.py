"""Plots with one line or row per method.

Each `plot_` function draws `context.group` on `axes`. It returns the shifts that it shows, or an empty tuple if
the group lacks the data for the plot.
"""

from collections import Counter
from collections.abc import Iterator
from colorsys import hsv_to_rgb
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

from bench.report.comparison_groups import ComparisonGroup, MethodResults
from bench.report.config import ReportConfig
from bench.report.formatting import HASH_LENGTH, format_settings, group_by, sanitize_text
from bench.report.layouts import Shifts, build_layouts
from bench.report.mce import MCE, MCE_MEASURE, compute_mce_rows
from bench.report.measures import MEASURES, Measure, get_measure
from bench.report.summary import get_curves
from bench.report.table import Entry, compute_entry
from bench.report.variants import get_tuning_suffix
from bench.schema.domain_sequences import build_segments
from bench.schema.stream_spec import parse_stream
from bench.store.cell import Cell
from bench.store.curves import Curves
from bench.store.result import Result
from bench.store.shift_results import get_shift

MIN_BIN_SIZE = 10  # the accuracy of a confidence bin with fewer predictions is mostly noise
MAX_MARKERS = 20
LABEL_CHARACTERS_PER_INCH = 10
MIN_LOG_SCALE_RATIO = 8  # the ratio of the largest to the smallest value from which an axis is logarithmic
BATCH_SIZE = "batch size"  # contains a space, so that it cannot be the name of a hyperparameter

# The palette of Okabe and Ito, which is safe for color blindness, followed by colors that differ from it.
_COLORS = ["#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9", "#000000", "#8C6D31", "#777777"]
_COLORS += ["#6A3D9A", "#B2182B", "#A6C918", "#00CED1", "#FF1493", "#1B5E20", "#B39DDB", "#000080"]
_MARKERS = "osD^vPX*"
_LINE_STYLES = ("-", "--", ":", "-.")


@dataclass(frozen=True)
class PlotContext:
    """A comparison group and the options with which it is plotted."""

    group: ComparisonGroup
    config: ReportConfig
    _curves: dict[int, Curves] = field(default_factory=dict)  # by the id of a result of `group`

    @property
    def metric(self) -> str:
        """The metric of the line plots. They show the error in place of mCE, which has no value for a single cell."""
        return "error" if self.config.metric == MCE else self.config.metric or self.group.cell.metric

    @property
    def measure(self) -> Measure:
        """The measure of `metric`."""
        return get_measure(self.group.cell, self.metric)

    @property
    def stream_metric(self) -> str:
        """The metric along the stream, where only the number of correct predictions is available."""
        return "error" if self.metric.endswith("error") else "accuracy"

    def compute_entry(self, method: MethodResults, shifts: Shifts) -> Entry:
        """Return the mean of `measure` for `method` over `shifts`."""
        return compute_entry(self.group, method, shifts, self.measure)

    def get_curves(self, result: Result) -> Curves:
        """Return the curves of `result`, whose file is read only once for all plots."""
        if id(result) not in self._curves:
            self._curves[id(result)] = get_curves(result)
        return self._curves[id(result)]

    def get_line_style(
        self, method: MethodResults, label: str = "", variant_index: int | None = None
    ) -> dict[str, Any]:
        """Return the line properties of `method`. Its variants share its color, and differ in dashes and markers."""
        name, names = method.cell.method, [row.cell.method for row in self.group.methods]
        index = list(dict.fromkeys([*self.config.color_order, *names])).index(name)
        if variant_index is None:
            variant_index = names[: self.group.methods.index(method)].count(name)
        colors = self.config.colors
        return {
            "color": colors.get(method.default_label, colors.get(name, _get_default_color(index))),
            "marker": _MARKERS[(index + variant_index) % len(_MARKERS)],
            "linestyle": _LINE_STYLES[variant_index % len(_LINE_STYLES)],
            "label": sanitize_text(label or method.label),
            "gid": "method",
        }

    def select_complete_entries(self, shifts: Shifts) -> Iterator[tuple[Entry, dict[str, Any]]]:
        """Yield the entry and the line style of each method that has a value for all `shifts`."""
        for method in self.group.methods:
            if (entry := self.compute_entry(method, shifts)).status == "ok":
                yield entry, self.get_line_style(method)


def plot_severity(axes: Axes, context: PlotContext) -> Shifts:
    """Plot the metric against the severity."""
    group = context.group
    by_severity = group_by(group.overview_shifts, lambda shift: shift[1])
    if len(severities := sorted(by_severity)) < 2:
        return ()
    for method in group.methods:
        entries = [context.compute_entry(method, tuple(by_severity[severity])) for severity in severities]
        _draw_line(axes, severities, entries, context.get_line_style(method))
    _label_axes(axes, context.measure, "by severity", "Severity", xticks=severities)
    return group.overview_shifts


def plot_heat_map(axes: Axes, context: PlotContext) -> Shifts:
    """Plot the metric of each method under each corruption. Better values are brighter."""
    group, measure = context.group, context.measure
    (layout,) = build_layouts(tuple(group.seeds), "summary", group.display_names)
    entries = [[context.compute_entry(method, column.shifts) for column in layout.columns] for method in group.methods]
    if context.config.metric == MCE:
        measure, entries = MCE_MEASURE, [row for _, row in compute_mce_rows(group, layout, context.config.baseline)[0]]
    values = np.array([[entry.value for entry in row] for row in entries], float)
    if np.isnan(values).all():
        return ()
    brightness = values if measure.higher_is_better else -values
    colormap = colormaps["viridis" if measure.higher_is_better else "viridis_r"]
    axes.imshow(values, cmap=colormap.with_extremes(bad="#eeeeee"), aspect="auto")
    dark_threshold = np.nanmin(brightness) + 0.55 * (np.nanmax(brightness) - np.nanmin(brightness))
    width = context.config.figure_width or max(7, 2 + 0.55 * len(layout.columns))
    font_size = min(8, 20 * width / (len(layout.columns) + 2))  # four digits must fit in a column
    for (row, column), value in np.ndenumerate(brightness):
        text, color = entries[row][column].text.partition(" ±")[0], "white" if value <= dark_threshold else "black"
        axes.text(column, row, text, ha="center", va="center", color=color, fontsize=font_size, in_layout=False)
    headers = [sanitize_text(column.header) for column in layout.columns]
    axes.set_xticks(range(len(headers)), headers, rotation=35, ha="right")
    axes.set_yticks(range(len(entries)), [sanitize_text(method.label) for method in group.methods])
    axes.set_title(f"{measure.title}: {layout.subtitle}")
    axes.grid(False)
    height = 0.9 + 0.2 * len(entries) if context.config.figure_width else max(4.4, 2 + 0.3 * len(entries))
    axes.figure.set(size_inches=(width, height))
    return layout.shifts


def plot_reliability(axes: Axes, context: PlotContext) -> Shifts:
    """Plot accuracy against confidence at the highest severity."""
    if context.group.cell.task == "segmentation":
        return ()
    shifts = select_hardest_shifts(context.group)
    axes.plot([0, 100], [0, 100], color="#999999", linestyle=":")
    for entry, style in context.select_complete_entries(shifts):
        bins = np.sum([context.get_curves(result)["calibration"] for result in entry.results], axis=0)
        image_counts, correct_counts, confidence_sums = bins[:, bins[0] >= MIN_BIN_SIZE]
        axes.plot(100 * confidence_sums / image_counts, 100 * correct_counts / image_counts, **style)
    title = f"Reliability, in bins of at least {MIN_BIN_SIZE} predictions"
    axes.set(title=title, xlabel="Confidence (%)", ylabel=MEASURES["accuracy"].title)
    return shifts


def plot_stream(axes: Axes, context: PlotContext) -> Shifts:
    """Plot the accuracy or the error against the position in the stream at the highest severity."""
    shifts = select_hardest_shifts(group := context.group)
    for entry, style in context.select_complete_entries(shifts):
        image_counts, correct_counts = np.mean(
            [context.get_curves(result)["stream"] for result in entry.results], axis=0
        )
        counts = correct_counts if context.stream_metric == "accuracy" else image_counts - correct_counts
        _draw_stream_line(axes, image_counts, 100 * counts / image_counts, style)
    _label_axes(axes, get_measure(group.cell, context.stream_metric), "along the stream", "Images seen")
    return _label_stream_axis(axes, group, shifts)


def plot_note(name: str, axes: Axes, context: PlotContext) -> Shifts:
    """Plot the note `name` against the position in the stream at the highest severity."""
    shifts = select_hardest_shifts(context.group)
    for entry, style in context.select_complete_entries(shifts):
        curves = [context.get_curves(result).get("notes", {}).get(name) for result in entry.results]
        if all(curves):
            values = np.array(curves, float).mean(axis=0)  # a bin without a value in any cell breaks the line
            _draw_stream_line(axes, np.full(len(values), context.group.cell.n / len(values)), values, style)
    axes.set(title=sanitize_text(f"{name} along the stream"), xlabel="Images seen", ylabel=sanitize_text(name))
    return _label_stream_axis(axes, context.group, shifts)


def list_notes(context: PlotContext) -> list[str]:
    """Return the names of the notes that `plot_note` can draw."""
    entries = context.select_complete_entries(select_hardest_shifts(context.group))
    return sorted({name for entry, _ in entries for name in context.get_curves(entry.results[0]).get("notes", {})})


def _draw_stream_line(axes: Axes, image_counts: np.ndarray, values: np.ndarray, style: dict[str, Any]) -> None:
    """Draw each of `values` at the center of its bin. `image_counts` holds the size of each bin."""
    axes.plot(np.cumsum(image_counts) - image_counts / 2, values, markevery=1 + len(values) // MAX_MARKERS, **style)


def _label_stream_axis(axes: Axes, group: ComparisonGroup, shifts: Shifts) -> Shifts:
    """Format the axis of stream positions, and return all shifts of the streams that contain `shifts`."""
    axes.set_xlim(0, group.cell.n)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if not group.cell.shifts:
        return shifts
    cell = next(result.cell for result in group.results if get_shift(result.cell) in shifts)
    _label_segments(axes, cell, group)
    return tuple(shift for shift in cell.domain_sequence if shift in group.seeds)


def _label_segments(axes: Axes, cell: Cell, group: ComparisonGroup) -> None:
    """Name the corruptions along the top axis, if the stream of `cell` visits each one once."""
    spec = parse_stream(cell.stream)
    if spec.visit_count > 1 or "mixed" in spec:
        return
    counts = Counter(cell.domain_sequence[index][0] for (index,) in build_segments(spec, cell.domain_sequence))
    edges = np.cumsum([0, *counts.values()]) * cell.n / counts.total()
    axes.grid(False, axis="x")
    for edge in edges[1:-1]:
        axes.axvline(edge, color="#cccccc", linewidth=0.6, zorder=0)
    top_axis = axes.secondary_xaxis("top")
    names = [sanitize_text(group.display_names.get_name("corruptions", name)) for name in counts]
    fits = max(map(len, names)) * len(names) < LABEL_CHARACTERS_PER_INCH * axes.figure.bbox.width / axes.figure.dpi
    rotation: dict[str, Any] = {} if fits else {"rotation": 45, "ha": "left", "rotation_mode": "anchor"}
    top_axis.set_xticks((edges[:-1] + edges[1:]) / 2, names, fontsize=7, **rotation)
    top_axis.tick_params(length=0)
    top_axis.spines["top"].set_visible(False)


def plot_cost(axes: Axes, context: PlotContext) -> Shifts:
    """Plot the metric against the time per image."""
    group = context.group
    if context.metric == "time" or len(group.hardware) != 1:  # times from different machines are not comparable
        return ()
    for entry, style in context.select_complete_entries(group.overview_shifts):
        mean_time = np.mean([MEASURES["time"].compute(result) for result in entry.results])
        style.update(linestyle="", markersize=1.75 * rcParams["lines.markersize"])
        axes.plot([mean_time], np.array([entry.value]), **style)
    xlabel = MEASURES["time"].title + f" on {group.hardware[0]}" * context.config.provenance
    _label_axes(axes, context.measure, "against cost", xlabel, xscale="log")
    # Add margins, so that a negligible difference does not fill the plot.
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    margin = 5 * 10.0**-context.measure.decimals
    axes.set(xlim=(left / 2, right * 2), ylim=(bottom - margin, top + margin))
    # The default tick labels use mathtext, which is disabled so that names are never parsed as formulas.
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 3), numticks=20), minor_formatter=NullFormatter())
    axes.xaxis.set_major_formatter("{x:g}")
    return group.overview_shifts


def plot_sensitivity(name: str, axes: Axes, context: PlotContext) -> Shifts:
    """Plot the metric against the numeric setting `name`, with one line per series of rows."""
    all_series = _find_series(group := context.group, name)
    for index, series in enumerate(all_series):
        cell, settings = series[0].cell, _get_other_settings(name, series[0].cell)
        variants = [_get_other_settings(name, row.cell) for row, *_ in all_series if row.cell.method == cell.method]
        keys = {key for key in settings for other in variants if other.get(key) != settings[key]} | set(cell.overrides)
        parts = [group.display_names.get_name("methods", cell.method), get_tuning_suffix(cell)]
        label = " ".join(filter(None, [*parts, format_settings({key: settings[key] for key in keys - {name}})]))
        variant_index = sum(row.cell.method == cell.method for row, *_ in all_series[:index])
        entries = [context.compute_entry(method, group.overview_shifts) for method in series]
        positions = [_get_setting(name, method) for method in series]
        _draw_line(axes, positions, entries, context.get_line_style(series[0], label, variant_index))
    ticks = sorted({_get_setting(name, method) for series in all_series for method in series})
    if ticks[-1] >= MIN_LOG_SCALE_RATIO * ticks[0] > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    xlabel = group.display_names.get_name("parameters", name)
    _label_axes(axes, context.measure, f"by {xlabel}", xlabel)
    return group.overview_shifts


def list_swept_settings(group: ComparisonGroup) -> list[str]:
    """Return the numeric settings for which `plot_sensitivity` has at least one line in `group`."""
    names = dict.fromkeys([BATCH_SIZE, *(name for method in group.methods for name in method.cell.overrides)])
    return [name for name in names if _find_series(group, name)]


def _get_setting(name: str, method: MethodResults) -> Any:
    return method.cell.batch_size if name == BATCH_SIZE else method.cell.parameters.get(name)


def _get_other_settings(name: str, cell: Cell) -> dict[str, Any]:
    """Return the settings, except `name`, that distinguish the rows of one method."""
    settings = {BATCH_SIZE: cell.batch_size, "epochs": cell.epochs, "weights": cell.weights[:HASH_LENGTH]}
    settings |= {"version": cell.version} if cell.version else {}
    return {key: value for key, value in (cell.overrides | settings).items() if key != name}


def _find_series(group: ComparisonGroup, name: str) -> list[list[MethodResults]]:
    """Return the lists of rows that differ only in the numeric setting `name`, each sorted by its value."""
    rows = [method for method in group.methods if type(_get_setting(name, method)) in (int, float)]
    by_settings = group_by(
        sorted(rows, key=lambda row: _get_setting(name, row)),
        lambda row: (row.cell.method, row.cell.tuning, format_settings(_get_other_settings(name, row.cell))),
    )
    all_series = [series for series in by_settings.values() if len(series) > 1]
    return sorted(all_series, key=lambda series: group.methods.index(series[0]))


def select_hardest_shifts(group: ComparisonGroup) -> Shifts:
    """Return the overview shifts of `group` that have the highest severity."""
    by_severity = group_by(group.overview_shifts, lambda shift: shift[1])
    return tuple(by_severity[max(by_severity)])


def _get_default_color(index: int) -> str:
    """Return the color of the method `index`. Beyond the palette, hues advance by the golden angle and never repeat."""
    return _COLORS[index] if index < len(_COLORS) else to_hex(hsv_to_rgb(0.381966 * index % 1, 0.65, 0.8))


def _draw_line(axes: Axes, positions: list[Any], entries: list[Entry], style: dict[str, Any]) -> None:
    """Draw the values of `entries`, with a band of one standard deviation over seeds."""
    values = np.array([entry.value for entry in entries], float)  # a missing value becomes NaN and breaks the line
    stds = np.array([entry.std or 0 for entry in entries])
    if not np.isnan(values).all():
        axes.plot(positions, values, **style)
        axes.fill_between(positions, values - stds, values + stds, color=style["color"], alpha=0.15, lw=0)


def _label_axes(axes: Axes, measure: Measure, title_suffix: str, xlabel: str, **properties: Any) -> None:
    title = f"{measure.title.removesuffix(' (%)')} {title_suffix}"
    axes.set(title=sanitize_text(title), xlabel=sanitize_text(xlabel), ylabel=measure.title, **properties)
