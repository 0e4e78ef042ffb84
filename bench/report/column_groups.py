"""Place the tables of several datasets, models, streams or protocols side by side.

Each column group remains one comparison group, so no mean and no ranking spans two of them.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import replace

from bench.report.comparison_groups import ComparisonGroup, get_conditions, label_rows
from bench.report.formatting import format_shifts, group_by, join_names
from bench.report.published import NOT_PUBLISHED
from bench.report.table import Entry, Table
from bench.schema.constants import CLEAN

# The conditions that may differ between the column groups of each axis.
_AXIS_CONDITIONS = {
    "dataset": ("dataset", "dataset_identity", "generated", "n", "limit", "sequence", "clean_images"),
    "model": ("model",),
    "stream": ("stream", "n", "sequence", "clean_images"),
    "protocol": ("protocol",),
}
_NOT_REQUESTED = Entry("missing", "missing", [])


def collect_column_groups(groups: list[ComparisonGroup], axes: list[str]) -> Iterator[dict[str, ComparisonGroup]]:
    """Yield, for each set of `groups` that differ only in `axes`, the groups by their column header."""
    free_conditions, header_counts = {name for axis in axes for name in _AXIS_CONDITIONS[axis]}, Counter[Hashable]()

    def format_header(group: ComparisonGroup) -> str:
        return join_names(group.get_axis_name(axis) for axis in axes)

    def get_table_key(group: ComparisonGroup) -> Hashable:
        conditions = get_conditions(group.cell) | {"generated": group.cell.generated, "limit": group.cell.limit}
        shared = tuple(value for name, value in conditions.items() if name not in free_conditions)
        key = shared, tuple(group.varied_methods), frozenset(group.seeds if group.varied_methods else ())
        header_counts[key, format_header(group)] += 1
        return key, header_counts[key, format_header(group)]  # a repeated header starts another table

    for members in group_by(groups, get_table_key).values():
        if len(members) > 1:
            members = [replace(group, header_axes=axes, methods=list(map(replace, group.methods))) for group in members]
            label_rows(members)
        yield {format_header(group): group for group in members}


def join_column_groups(tables_by_header: dict[str, list[Table]]) -> list[Table]:
    """Join the tables that have equal titles. `tables_by_header` holds the tables of each column group."""
    if len(tables_by_header) == 1:
        return next(iter(tables_by_header.values()))
    return list(map(_join_tables, _group_by_title(tables_by_header)))


def join_datasets(tables_by_header: dict[str, list[Table]]) -> list[Table]:
    """Join tables as `join_column_groups` does, but head each single column with only its dataset."""
    joined_tables = []
    for tables in _group_by_title(tables_by_header):
        table, first = _join_tables(tables), next(iter(tables.values()))
        if len(table.headers) == len(tables):
            # If the datasets have different shifts, the table has group headers and a footnote that states them.
            shows_shifts = not table.group_headers and first.shifts != ((CLEAN, 0),)
            title = first.title + f", {format_shifts(first.shifts)}" * shows_shifts
            table = replace(table, title=title, headers=list(tables), group_headers=[])
        joined_tables.append(table)
    return joined_tables


def _group_by_title(tables_by_header: dict[str, list[Table]]) -> list[dict[str, Table]]:
    pairs = [(header, table) for header, tables in tables_by_header.items() for table in tables]
    return list(map(dict, group_by(pairs, lambda pair: pair[1].title).values()))


def _join_tables(tables: dict[str, Table]) -> Table:
    first, labels = next(iter(tables.values())), _merge_labels(list(tables.values()))
    rows: dict[str, list[Entry]] = {label: [] for label in labels}
    footnotes = _merge_footnotes(tables)
    published = {label for table in tables.values() for label, row in table.rows if row[0].status == "published"}
    for header, table in tables.items():
        entries = dict(table.rows)
        for label in labels:
            placeholder = NOT_PUBLISHED if label in published else _NOT_REQUESTED
            rows[label] += entries.get(label, [placeholder] * len(table.headers))
        if absent := join_names(label for label in labels if label not in entries and label not in published):
            footnotes.append(f"{header}: missing: {absent}: not requested.")
    has_equal_shifts = all(set(table.shifts) == set(first.shifts) for table in tables.values())
    if not has_equal_shifts:
        footnotes += (f"{header} covers {format_shifts(table.shifts)}." for header, table in tables.items())
    joined = replace(
        first,
        title=first.title + " by severity" * first.by_severity,
        caption=_merge_captions(tables),
        rows=list(rows.items()),
        footnotes=footnotes,
        by_severity=False,
    )
    if has_equal_shifts and all(table.headers == first.headers[:1] for table in tables.values()):
        return replace(joined, title=f"{joined.title}, {first.headers[0]}", headers=list(tables))
    group_headers = [header for header, table in tables.items() for _ in table.headers]
    headers = [header for table in tables.values() for header in table.headers]
    return replace(joined, headers=headers, group_headers=group_headers)


def _merge_labels(tables: list[Table]) -> list[str]:
    """Return the row labels of all `tables`. A new label precedes its first successor that is already listed."""
    labels: list[str] = []
    for table in tables:
        index = len(labels)
        for label, _ in reversed(table.rows):
            if label in labels:
                index = labels.index(label)
            else:
                labels.insert(index, label)
    return labels


def _group_sentences(sentences_by_header: dict[str, list[str]]) -> dict[str, str]:
    """Map each distinct sentence to a prefix that names its column groups, or to "" if all of them have it."""
    pairs = [(header, sentence) for header, sentences in sentences_by_header.items() for sentence in sentences]
    return {
        sentence: "" if len(dict(members)) == len(sentences_by_header) else f"{' and '.join(dict(members))}: "
        for sentence, members in group_by(pairs, lambda pair: pair[1]).items()
    }


def _merge_captions(tables: dict[str, Table]) -> list[str]:
    """Return the sentences that all `tables` share, followed by the others under the names of their column groups."""
    prefixes = _group_sentences({header: table.caption for header, table in tables.items()})
    by_prefix = group_by(prefixes, prefixes.__getitem__)
    return by_prefix.pop("", []) + [prefix + " ".join(sentences) for prefix, sentences in by_prefix.items()]


def _merge_footnotes(tables: dict[str, Table]) -> list[str]:
    """Return each footnote once, with the names of its column groups unless it is the legend of an arrow."""
    prefixes = _group_sentences({header: table.footnotes for header, table in tables.items()})
    return [text if text.startswith(("↓", "↑")) else prefix + text for text, prefix in prefixes.items()]
