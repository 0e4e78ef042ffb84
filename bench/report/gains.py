"""Compare the rows of a table by pairing their predictions image by image."""

from dataclasses import replace

from bench.report.captions import build_footnotes
from bench.report.comparison_groups import ComparisonGroup
from bench.report.formatting import join_names
from bench.report.layouts import TableLayout
from bench.report.measures import get_measure
from bench.report.paired import CONFIDENCE_LEVEL, PairedEffect, compute_paired_effect, get_resampling_unit
from bench.report.table import Entry, Row, Table, compute_entry
from bench.store.metrics import Rows
from bench.store.store import Result

MAX_CACHED_ROWS = 3_000_000  # each cell is read for its own column and again for the means


class PairedComparison:
    """Paired comparisons on `metric` between the methods of `group`."""

    def __init__(self, group: ComparisonGroup, metric: str) -> None:
        self.group, self.metric, self.measure = group, metric, get_measure(group.cell, metric)
        self._row_cache: dict[int, Rows] = {}

    def mark_ties(self, rows: list[Row]) -> None:
        """Set `is_best` on each entry of `rows` whose interval against the best of its column includes zero."""
        select_best = max if self.measure.higher_is_better else min
        for column in zip(*(entries for _, entries in rows), strict=True):
            ranked = [entry for entry in column if entry.is_ranked]
            for entry in ranked:
                if len(ranked) > 1 and not entry.is_best:
                    effect = self._compute_effect(select_best(ranked, key=lambda other: other.value or 0), entry)
                    entry.is_best = effect is not None and effect.low <= 0 <= effect.high

    def build_tables(self, layout: TableLayout, baseline_name: str, table: Table) -> list[Table]:
        """Return a table of changes from the row `baseline_name`, and a table of fixed and broken predictions.

        Both have the columns of `layout` and the caption of `table`. The list is empty if there is nothing to compare.
        """
        group, baseline, unit = self.group, self.group.find_method(baseline_name), get_resampling_unit(self.metric)
        methods = [method for method in group.methods if method is not baseline]
        if baseline is None or not methods:
            return []
        references, *rows = (
            [compute_entry(group, method, column.shifts, self.measure) for column in layout.columns]
            for method in (baseline, *methods)
        )
        comparisons = [list(map(self._compare_entries, references, row)) for row in rows]
        footnotes = list(build_footnotes(group, layout))
        if names := join_names(row.label for row in methods if row.cell.weights not in (baseline.cell.weights, "")):
            footnotes.append(f"Weights differ from the baseline, so the change is not adaptation alone: {names}.")

        def build_table(index: int, heading: str, sentence: str) -> Table:
            title = f"{heading} {baseline.label} on {group.name}: {layout.subtitle}"
            entries = ([pair[index] for pair in row] for row in comparisons)
            rows = list(zip((method.marked_label for method in methods), entries, strict=True))
            return replace(table, title=title, caption=[*table.caption, sentence], rows=rows, footnotes=footnotes)

        interval = f"In parentheses: the paired {CONFIDENCE_LEVEL:.0%} bootstrap interval over {unit}s."
        is_segmentation = group.cell.task == "segmentation"
        counts = f"{unit.capitalize()}s better / worse" if is_segmentation else "Predictions fixed / broken"
        return [
            build_table(0, f"{self.measure.title} minus that of", interval),
            build_table(1, f"{counts} against", "Counts are summed over seeds, and over the shifts of a mean."),
        ]

    def _compare_entries(self, reference: Entry, entry: Entry) -> tuple[Entry, Entry]:
        for operand in entry, reference:
            if operand.status != "ok":
                return operand, operand
        results, effect = entry.results + reference.results, self._compute_effect(reference, entry)
        if effect is None:
            return (Entry("missing", "different images", results),) * 2
        fixed_count, broken_count = effect.fixed_count, effect.broken_count
        change = Entry("ok", effect.format_change(self.measure.decimals), results, effect.change)
        return change, Entry("ok", f"{fixed_count:,} / {broken_count:,}", results, fixed_count - broken_count)

    def _compute_effect(self, first: Entry, second: Entry) -> PairedEffect | None:
        pairs = zip(map(self._read_rows, first.results), map(self._read_rows, second.results), strict=True)
        return compute_paired_effect(pairs, self.metric)

    def _read_rows(self, result: Result) -> Rows:
        if id(result) not in self._row_cache:
            if len(self._row_cache) * result.cell.n > MAX_CACHED_ROWS:
                self._row_cache.clear()
            self._row_cache[id(result)] = result.read_rows()
        return self._row_cache[id(result)]
