"""Add columns that average the datasets of a table whose layout is `datasets`."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from bench.report.comparison_groups import ComparisonGroup
from bench.report.formatting import join_names
from bench.report.measures import Measure
from bench.report.published import NOT_PUBLISHED, make_published_entry
from bench.report.table import Entry, Table, make_incomplete_entry, make_mean_entry, mark_best, mark_worse


def add_mean_columns(table: Table, groups: dict[str, ComparisonGroup], means: dict[str, list[str]]) -> Table:
    """Append unweighted means over datasets to a table of a metric. Any other table is returned unchanged.

    Args:
        table: A table with one column per dataset.
        groups: The comparison group of each column, by its header.
        means: The names of the datasets of each mean, by its header. If it is empty, one mean covers all columns.
    """
    if table.measure is None:
        return table
    datasets = [groups[header].cell.dataset for header in table.headers]
    headers, caption, footnotes = list(table.headers), list(table.caption), list(table.footnotes)
    columns = []
    for header, names in (means or ({f"Mean of {len(datasets)}": datasets} if datasets[1:] else {})).items():
        if absent := join_names(name for name in names if name not in datasets):
            footnotes.append(f"{header} is omitted, because the table has no column for {absent}.")
            continue
        indices = [index for index, name in enumerate(datasets) if name in names]
        columns.append(_build_column(table, indices, groups[table.headers[indices[0]]], table.measure))
        headers.append(header)
        caption.append(f"{header}: the unweighted mean of {join_names(table.headers[index] for index in indices)}.")
    rows = [(label, [*entries, *(column[label] for column in columns)]) for label, entries in table.rows]
    return replace(table, headers=headers, rows=rows, caption=caption, footnotes=footnotes)


def _build_column(table: Table, indices: list[int], group: ComparisonGroup, measure: Measure) -> dict[str, Entry]:
    """Return each row's ranked mean over the columns `indices`. `group` is the group of one of those columns."""
    column: dict[str, Entry] = {}
    for label, row in sorted(table.rows, key=lambda row: row[1][0].status == "published"):  # measured rows first
        entries = [row[index] for index in indices]
        values = [entry.value for entry in entries if entry.value is not None]
        if entries[0].status != "published":
            column[label] = _average_entries(entries, values, measure)
        elif len(values) == len(entries):
            method = next(method for method in group.methods if label.startswith(f"{method.label} † "))
            column[label] = make_published_entry(fmean(values), column[method.marked_label])
        else:
            column[label] = NOT_PUBLISHED
    ranked = [column[method.marked_label] for method in group.methods]
    if measure.is_ranked and not measure.is_cost:  # costs of different datasets may come from different hardware
        mark_best(ranked, measure)
        mark_worse(ranked, measure, group.methods)
    return column


def _average_entries(entries: list[Entry], values: list[float], measure: Measure) -> Entry:
    """Average `entries` within each seed if they all have the same seeds, and otherwise average their `values`."""
    results = [result for entry in entries for result in entry.results]
    if statuses := {entry.status for entry in entries} - {"ok"}:
        return make_incomplete_entry(statuses, results)
    if any(entry.seed_means.keys() != entries[0].seed_means.keys() for entry in entries):
        return make_mean_entry(np.array([fmean(values)]), results, measure)
    return make_mean_entry(np.mean([[*entry.seed_means.values()] for entry in entries], axis=0), results, measure)
