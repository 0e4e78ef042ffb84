"""Decide which tables to make, and which shifts each column averages."""

from dataclasses import dataclass

from bench.report.display import DisplayNames
from bench.report.formatting import Shift, format_corruptions, format_numbers, format_ranges, group_by
from bench.schema.constants import CLEAN
from bench.schema.corruption_groups import BENCHMARK, EXTRA

LAYOUTS = ("auto", "severity", "corruption", "summary", "mean", "datasets", "stream")
MAX_FULL_NAMES = 6  # with more corruptions, a header has only the first word of a standard name
STANDARD_CORRUPTIONS = (*BENCHMARK, *EXTRA)

type Shifts = tuple[Shift, ...]


@dataclass(frozen=True)
class Column:
    """A table column, which shows the mean over its shifts."""

    header: str
    shifts: Shifts
    description: str = ""  # a caption sentence, if the header does not name all shifts


@dataclass(frozen=True)
class TableLayout:
    """The subtitle and the columns of one table."""

    subtitle: str
    columns: list[Column]
    by_severity: bool = False

    @property
    def shifts(self) -> Shifts:
        """The distinct shifts of all columns."""
        return tuple(dict.fromkeys(shift for column in self.columns for shift in column.shifts))


def build_layouts(shifts: Shifts, layout_name: str, names: DisplayNames) -> list[TableLayout]:
    """Return the layout of each table that shows `shifts`. `layout_name` is one of `LAYOUTS`."""
    if layout_name == "stream":  # only the tables of whole streams, whose columns are not shifts
        return []
    if layout_name == "datasets":  # one column, which is joined with those of the other datasets
        return [TableLayout("by dataset", [Column("Mean", select_overview_shifts(shifts))])]
    clean_columns = [Column(names.get_name("corruptions", CLEAN), (shift,)) for shift in shifts if shift[0] == CLEAN]
    clean_layouts = [TableLayout("clean images", clean_columns)] if clean_columns else []
    name_order = [*names.order.get("corruptions", ()), *STANDARD_CORRUPTIONS, *(name for name, _ in shifts)]
    corrupted = [shift for shift in shifts if shift[0] != CLEAN]
    corrupted.sort(key=lambda shift: (name_order.index(shift[0]), shift[1]))
    by_name, by_severity = group_by(corrupted, lambda shift: shift[0]), group_by(corrupted, lambda shift: shift[1])
    if not corrupted:
        return clean_layouts
    if layout_name in ("summary", "mean"):
        return [_build_corruption_layout(corrupted, clean_columns, names, means_only=layout_name == "mean")]
    if layout_name == "corruption" or (layout_name == "auto" and len(by_name) == len(corrupted)):
        return [_build_corruption_layout(members, clean_columns, names) for _, members in sorted(by_severity.items())]
    layouts = [_build_severity_layout(names.get_name("corruptions", name), by_name[name]) for name in by_name]
    if layout_name == "auto" and len(by_name) > 1:
        return [*layouts, _build_corruption_layout(corrupted, clean_columns, names)]
    return layouts + clean_layouts


def select_overview_shifts(shifts: Shifts) -> Shifts:
    """Return the shifts of the widest summary column that `shifts` cover completely."""
    (layout,) = build_layouts(shifts, "summary", DisplayNames())
    columns = [column for column in layout.columns if set(column.shifts) <= set(shifts)]
    return max(columns, key=lambda column: (column.header != CLEAN, len(column.shifts))).shifts


def _build_severity_layout(corruption: str, shifts: list[Shift]) -> TableLayout:
    columns = [Column(str(shift[1]), (shift,)) for shift in shifts]
    if len(shifts) > 1:
        columns.append(Column(f"Mean {format_ranges(severity for _, severity in shifts)}", tuple(shifts)))
    return TableLayout(corruption, columns, by_severity=True)


def _build_corruption_layout(
    shifts: list[Shift], clean_columns: list[Column], names: DisplayNames, *, means_only: bool = False
) -> TableLayout:
    by_name = group_by(shifts, lambda shift: shift[0])
    all_severities, columns = sorted({severity for _, severity in shifts}), list(clean_columns)
    families = _split_into_families(list(by_name))
    for family in families:
        for name in () if means_only and len(family) > 1 else family:
            severities = [severity for _, severity in by_name[name]]
            suffix = "" if severities == all_severities else f" {format_ranges(severities)}"
            header = names.get_name("corruptions", name, _abbreviate_name(name, list(by_name)))
            columns.append(Column(header + suffix, tuple(by_name[name])))
        if len(family) > 1:
            # The mean spans the full grid, so it is "missing" if one corruption lacks a severity.
            severities = sorted({severity for name in family for _, severity in by_name[name]})
            grid = tuple((name, severity) for name in family for severity in severities)
            header = f"Mean of {len(family)}"
            header += " others" if any(column.header == header for column in columns) else ""
            if len(families) == 1:  # otherwise the header must say which corruptions the mean covers
                header = names.get_name("corruptions", "mean", header)
            columns.append(Column(header, grid, f"{header}: {format_corruptions(family)}."))
    subtitle = format_numbers(all_severities, "severity", "mean over severities")
    return TableLayout(subtitle if any(all_severities) else "by corruption", columns)


def _abbreviate_name(name: str, names: list[str]) -> str:
    word = name.partition("_")[0]
    is_unique = word not in names and name == next(other for other in names if other.partition("_")[0] == word)
    return word if len(names) > MAX_FULL_NAMES and name in STANDARD_CORRUPTIONS and is_unique else name


def _split_into_families(names: list[str]) -> list[list[str]]:
    """Split corruption `names` into the lists that are averaged together.

    The benchmark corruptions are averaged separately from validation and custom corruptions. By convention, a set of
    only noises has a single mean, and so does another collection such as MNIST-C.
    """
    is_other_collection = not set(names) <= set(STANDARD_CORRUPTIONS) and not set(BENCHMARK) <= set(names)
    if is_other_collection or all(name.endswith("_noise") for name in names):
        return [names]
    return list(group_by(names, lambda name: name in BENCHMARK).values())
