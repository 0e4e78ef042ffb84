"""Tables and their entries, independent of the output format."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from bench.report.comparison_groups import ComparisonGroup, MethodResults
from bench.report.layouts import Shifts
from bench.report.measures import Measure, get_measure
from bench.store.store import Result

# A mean over cells with several of these statuses shows the first one.
INCOMPLETE_STATUSES = ("failed", "outdated", "missing", "n/a")
MAX_METHOD_COLUMNS = 8


@dataclass
class Entry:
    """One position in a table: a mean over shifts and seeds, or the status that prevents the mean."""

    status: str  # "ok", "published" or one of INCOMPLETE_STATUSES
    text: str
    results: list[Result]
    value: float | None = None
    std: float | None = None  # the standard deviation over seeds
    seed_means: dict[int, float] = field(default_factory=dict)  # the value of each seed, in ascending order of seeds
    is_best: bool = False
    worse_marker: str = ""  # an arrow if the value is worse than that of the unadapted model

    @cached_property
    def is_ranked(self) -> bool:
        """Whether the entry has a value that competes with others. An oracle's value does not."""
        return self.value is not None and not any(result.cell.oracle for result in self.results)


type Row = tuple[str, list[Entry]]  # a label, and one entry per column


@dataclass(frozen=True)
class Table:
    """A table with one row per method. `caption` is a list of sentences."""

    title: str
    caption: list[str]
    headers: list[str]
    rows: list[Row]
    footnotes: list[str]
    shifts: Shifts
    by_severity: bool = False
    group_headers: list[str] = field(default_factory=list)  # the column group of each column, if there are groups
    label_headers: list[str] = field(default_factory=lambda: ["Method"])
    label_cells: dict[str, list[str]] = field(default_factory=dict)  # by label, one text per label header
    measure: Measure | None = None  # the measure of every column, unless they show several or differences

    def get_printed_grid(self) -> tuple[list[str], list[str], list[tuple[list[str], list[Entry]]]]:
        """Return the headers of the label columns, the other headers, and each row's label cells and entries.

        A table by severity is transposed if its methods fit as columns.
        """
        if not self.by_severity or len(self.rows) > MAX_METHOD_COLUMNS:
            padding = [""] * (len(self.label_headers) - 1)
            rows = [(self.label_cells.get(label, [label, *padding]), entries) for label, entries in self.rows]
            return self.label_headers, self.headers, rows
        rows = [([header], [row[index] for _, row in self.rows]) for index, header in enumerate(self.headers)]
        return ["Severity"], [label for label, _ in self.rows], rows


def compute_entry(
    group: ComparisonGroup, method: MethodResults, shifts: Shifts, measure: Measure | None = None
) -> Entry:
    """Average `measure` (default: the dataset's) of `method` over `shifts`, and then over the seeds of `group`."""
    measure, indices = measure or get_measure(group.cell), group.list_indices(shifts)
    results = list(filter(None, map(method.get_result, indices)))
    statuses = {result.status for result in results} | ({"missing"} if len(results) < len(indices) else set())
    if statuses := statuses - {"ok"}:
        return make_incomplete_entry(statuses, results)
    seed_means = np.reshape(list(map(measure.compute, results)), (-1, len(shifts))).mean(axis=1)
    entry = make_mean_entry(seed_means, results, measure)
    entry.seed_means = dict(zip(dict.fromkeys(seed for _, seed in indices), seed_means.tolist(), strict=True))
    return entry


def make_incomplete_entry(statuses: set[str], results: list[Result]) -> Entry:
    """Return the entry of a mean over `results`, some of which have one of the incomplete `statuses`."""
    status = min(statuses, key=INCOMPLETE_STATUSES.index)
    return Entry(status, "FAILED" if status == "failed" else status, results)


def make_mean_entry(seed_means: np.ndarray, results: list[Result], measure: Measure) -> Entry:
    """Return the entry that shows the mean of `seed_means`, and their standard deviation if there are several."""
    mean = round(float(seed_means.mean()), 9)  # otherwise the summation order could make equal means print differently
    std = float(seed_means.std(ddof=1)) if len(seed_means) > 1 else None
    text = " ± ".join(measure.format_value(value) for value in (mean, std) if value is not None)
    return Entry("ok", text, results, mean, std)


def mark_best(entries: list[Entry], measure: Measure) -> None:
    """Set `is_best` on all `entries` that print as the best value, if at least two entries are ranked."""
    ranked = [(round(entry.value or 0, measure.decimals), entry) for entry in entries if entry.is_ranked]
    if len(ranked) > 1:
        best_value = (max if measure.higher_is_better else min)(value for value, _ in ranked)
        for value, entry in ranked:
            entry.is_best = value == best_value


def mark_worse(entries: list[Entry], measure: Measure, methods: list[MethodResults]) -> None:
    """Set `worse_marker` on each of `entries` that prints as worse than the unadapted model with the same weights.

    Args:
        entries: One column of a table.
        measure: The column's measure.
        methods: The method of each entry.
    """
    rows = [(method.cell, entry) for method, entry in zip(methods, entries, strict=True) if entry.value is not None]
    # Other stateless methods, such as test-time augmentation, change the predictions of the model that they receive.
    unadapted = {
        cell.weights: entry for cell, entry in rows if cell.state == "none" and cell.method in ("natural", cell.recipe)
    }
    for cell, entry in rows:
        value = round(entry.value or 0, measure.decimals)
        reference = round(unadapted.get(cell.weights, entry).value or 0, measure.decimals)
        if value < reference if measure.higher_is_better else value > reference:
            entry.worse_marker = "↓" if value < reference else "↑"
