"""Show the rows of one method with one column per parameter."""

from dataclasses import replace
from typing import Any

from bench.report.comparison_groups import ComparisonGroup, MethodResults, list_requirement_markers
from bench.report.table import Table
from bench.report.variants import get_tuning_suffix
from bench.utils.errors import BenchError, make_unknown_name_error


def select_ablation_groups(groups: list[ComparisonGroup], name: str, baseline: str | None) -> list[ComparisonGroup]:
    """Return the `groups` that have several rows of the method `name`, with only those rows and the `baseline` row."""
    method_names = dict.fromkeys(method.cell.method for group in groups for method in group.methods)
    if name not in method_names:
        raise make_unknown_name_error("method", name, method_names)
    selected = []
    for group in groups:
        rows = [method for method in group.methods if method.cell.method == name]
        if columns := _list_varied_settings([group], name):
            rows.sort(key=lambda row: [_get_sort_key(_get_settings(row).get(column)) for column in columns])
            reference = group.find_method(baseline) if baseline else None
            selected.append(replace(group, methods=[reference, *rows] if reference and reference not in rows else rows))
    if not selected:
        raise BenchError(
            f"--ablation needs several settings of {name} under the same conditions, but each table has one. "
            f"Run a sweep first, as in `bench run --methods {name} --set {name}.NAME=A,B`."
        )
    return selected


def add_parameter_columns(table: Table, groups: list[ComparisonGroup], name: str) -> Table:
    """Replace the labels of the method `name` in `table` by one column per setting that varies within `groups`."""
    columns, display_names = _list_varied_settings(groups, name), groups[0].display_names
    rows = {row.marked_label: row for group in groups for row in group.methods if row.cell.method == name}
    label_cells = {
        label: [_format_value(_get_settings(row).get(column, "")) for column in columns] for label, row in rows.items()
    }
    headers = [display_names.get_name("parameters", column) for column in columns]
    # The columns must not hide what else distinguishes a row: its tuning, its requirements, or its version.
    is_ambiguous = len(set(map(tuple, label_cells.values()))) < len(rows)
    for label, row in rows.items():
        suffixes = [get_tuning_suffix(row.cell), *list_requirement_markers(row.cell)]
        if is_ambiguous:
            label_cells[label].insert(0, label)
        else:
            label_cells[label][0] = " ".join(filter(None, [label_cells[label][0], *suffixes]))
    title = f"Ablation of {display_names.get_name('methods', name)}. {table.title}" + " by severity" * table.by_severity
    headers = ["Method"] * is_ambiguous + headers
    return replace(table, title=title, label_headers=headers, label_cells=label_cells, by_severity=False)


def _get_settings(row: MethodResults) -> dict[str, Any]:
    return {"batch size": row.cell.batch_size, "unscored passes": row.cell.epochs} | row.cell.parameters


def _list_varied_settings(groups: list[ComparisonGroup], name: str) -> list[str]:
    """Return the settings that differ between two rows of the method `name` in any of `groups`."""
    varied: dict[str, None] = {}
    for group in groups:
        rows = [_get_settings(row) for row in group.methods if row.cell.method == name]
        varied |= {key: None for row in rows for key in row if any(other.get(key) != row[key] for other in rows)}
    return sorted(varied, key=lambda key: groups[0].display_names.get_rank("parameters", key))


def _get_sort_key(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))


def _format_value(value: Any) -> str:
    if isinstance(value, bool):
        return "✓" if value else "–"
    return "none" if value is None else str(value)
