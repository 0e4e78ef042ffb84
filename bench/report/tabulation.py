"""Build the tables of a comparison group."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from bench.report.captions import build_caption, build_footnotes, describe_collapses
from bench.report.comparison_groups import ComparisonGroup
from bench.report.config import ReportConfig
from bench.report.formatting import format_shifts, group_by, join_names
from bench.report.gains import PairedComparison
from bench.report.layouts import Column, Shifts, TableLayout, build_layouts
from bench.report.mce import MCE, MCE_MEASURE, compute_mce_rows
from bench.report.measures import TASK_MEASURES, Measure, get_measure
from bench.report.paired import CONFIDENCE_LEVEL, get_paired_metric
from bench.report.published import NOT_PUBLISHED, add_published_rows
from bench.report.summary import get_curves
from bench.report.table import Row, Table, compute_entry, mark_best, mark_worse
from bench.schema.stream_spec import parse_stream
from bench.store.shift_results import get_shift
from bench.utils.errors import BenchError

# A single-column table of a default metric shows these metrics side by side.
RELATED_METRICS = {"dice": ["dice", "dice-std", "miou"], "miou": ["miou", "accuracy"]}


def build_tables(group: ComparisonGroup, config: ReportConfig) -> Iterator[Table]:
    """Yield the tables of `group` that `config` selects."""
    metric = config.metric or group.cell.metric
    if config.paired_ties and get_paired_metric(metric) != metric:
        raise BenchError(f"--paired-ties needs a mean over images or volumes, got {metric}. Use --metric accuracy.")
    comparison = PairedComparison(group, get_paired_metric(metric))
    layout_name = "summary" if metric == MCE and config.layout not in ("mean", "datasets", "stream") else config.layout
    for layout in build_layouts(tuple(group.seeds), layout_name, group.display_names):
        shows_related = len(layout.columns) == 1 and not (
            config.metric or config.paired_ties or layout_name == "datasets"
        )
        metrics = RELATED_METRICS.get(metric, [metric]) if shows_related else [metric]
        tables = [_build_metric_table(comparison, layout, name, config) for name in metrics]
        yield _join_tables(tables, [get_measure(group.cell, name) for name in metrics]) if tables[1:] else tables[0]
        if config.baseline and metric != MCE:
            yield from comparison.build_tables(layout, config.baseline, _build_table(group, layout, "", [], [], []))
    # A custom caption or a bare tabular is meant for the metric's table, so no other table may accompany it.
    if config.layout == "stream" or not (config.caption or config.environment == "tabular"):
        yield from _build_stream_tables(group)


def build_overview_table(group: ComparisonGroup) -> Table:
    """Return a table with one column per measure, averaged over the overview shifts of `group`."""
    shifts, measures = group.overview_shifts, list(TASK_MEASURES[group.cell.task].values())
    title = "Mean over " * (len(shifts) > 1) + format_shifts(shifts)
    return _build_measures_table(group, title, shifts, measures, _describe_hardware(group))


def _build_table(
    group: ComparisonGroup, layout: TableLayout, title: str, rows: list[Row], measures: list[Measure], notes: list[str]
) -> Table:
    """Rank `rows` by one measure per column, and add the footnotes and a caption that ends with `notes`."""
    for index, measure in enumerate(measures):
        entries = [row[index] for _, row in rows]
        if measure.is_ranked and (not measure.is_cost or len(group.hardware) == 1):
            mark_best(entries, measure)
        if measure.is_ranked and not measure.is_cost:
            mark_worse(entries, measure, group.methods)
    descriptions = [column.description for column in layout.columns if column.description]
    caption = build_caption(group, layout.shifts) + descriptions + notes
    footnotes = list(build_footnotes(group, layout))
    if markers := " ".join(sorted({entry.worse_marker for _, row in rows for entry in row} - {""})):
        footnotes.append(f"{markers} Worse than the unadapted model with the same weights, images and stream.")
    footnotes += (footnote for method in group.methods for footnote in describe_collapses(method, layout.shifts))
    headers = [column.header for column in layout.columns]
    return Table(title, caption, headers, rows, footnotes, layout.shifts, layout.by_severity)


def _build_metric_table(comparison: PairedComparison, layout: TableLayout, metric: str, config: ReportConfig) -> Table:
    group = comparison.group
    measure = MCE_MEASURE if metric == MCE else get_measure(group.cell, metric)
    if metric == MCE:
        rows, *notes = compute_mce_rows(group, layout, config.baseline)
    else:
        notes = _describe_hardware(group) if measure.is_cost else []
        rows = [
            (method.marked_label, [compute_entry(group, method, column.shifts, measure) for column in layout.columns])
            for method in group.methods
        ]
    title = f"{measure.title} on {group.name}: {layout.subtitle}"
    table = _build_table(group, layout, title, rows, [measure] * len(layout.columns), notes)
    if config.paired_ties:
        comparison.mark_ties(rows)
        table.caption.append(f"Bold: the paired {CONFIDENCE_LEVEL:.0%} interval against the best value includes zero.")
    if config.baseline and not group.find_method(config.baseline):
        table.footnotes.append(f"No gains are shown, because {config.baseline} was not run under these conditions.")
    if config.published is not None:
        rows, footnote = add_published_rows(group, layout, rows, metric, config.published)
        table.footnotes.append(footnote)
    return replace(table, rows=rows, measure=measure)


def _join_tables(tables: list[Table], measures: list[Measure]) -> Table:
    """Join single-column `tables`. The first has every row; the others may lack published rows."""
    columns = [dict(table.rows) for table in tables]
    rows = [(label, [column.get(label, [NOT_PUBLISHED])[0] for column in columns]) for label in columns[0]]
    return replace(
        tables[0], headers=[measure.title for measure in measures], rows=rows, by_severity=False, measure=None
    )


def _build_measures_table(
    group: ComparisonGroup, title: str, shifts: Shifts, measures: list[Measure], notes: list[str]
) -> Table:
    """Return a table with one column per measure, each averaged over `shifts`."""
    layout = TableLayout("", [Column(measure.title, shifts) for measure in measures])
    rows = [
        (method.marked_label, [compute_entry(group, method, shifts, measure) for measure in measures])
        for method in group.methods
    ]
    return _build_table(group, layout, title, rows, measures, notes)


def _build_stream_tables(group: ComparisonGroup) -> Iterator[Table]:
    """Yield the tables of visits, forgetting and missed images, for streams that measure them."""
    cell, spec, measures, notes = group.cell, parse_stream(group.cell.stream), [], []

    def add_measure(name: str, unit: str = "%", **settings: Any) -> None:
        title = f"{name.replace('_', ' ').capitalize()} ({unit})"
        measures.append(Measure(title, lambda result: get_curves(result)[name], **settings))

    if spec.visit_count > 1:
        add_measure("first_visit", higher_is_better=True)
        add_measure("last_visit", higher_is_better=True)
    if cell.clean_images:
        add_measure("clean_before", is_ranked=False)
        add_measure("clean_after", higher_is_better=True)
        add_measure("forgetting", "points")
        notes.append(
            f"Clean before and after: the accuracy on {cell.clean_images:,} uncorrupted images of the source model and "
            "of the adapted model, which does not adapt to these images."
        )
    if "timed" in spec:
        add_measure("missed", is_ranked=False)
        notes.append("Missed: images that arrived while the method was busy, and were predicted without adaptation.")
    heading = "The whole stream" if cell.shifts else "Means over whole streams"
    streams = group_by(group.results, lambda result: tuple(result.cell.domain_sequence)).values() if measures else []
    stream_shifts = [tuple(dict.fromkeys(get_shift(result.cell) for result in results)) for results in streams]
    for shifts in [group.overview_shifts] if measures and not cell.shifts else stream_shifts:
        title = f"{heading} on {group.name}: {format_shifts(shifts)}"
        yield _build_measures_table(group, title, shifts, measures, notes)


def _describe_hardware(group: ComparisonGroup) -> list[str]:
    suffix = ", so costs are not ranked" if len(group.hardware) > 1 else ""
    return [f"Measured on {join_names(group.hardware)}{suffix}."] if group.hardware else []
