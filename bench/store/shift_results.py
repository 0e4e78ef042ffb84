"""Split a stream that spans shifts into one result per shift, so that per-shift tables need no other run."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bench.schema.domain_sequences import Shift
from bench.store.cell import MULTIPLE_CORRUPTIONS, Cell
from bench.store.cell_file import extract_rows, read_table
from bench.store.curves import Curves, compute_calibration_curve, compute_stream_curves
from bench.store.metrics import TASK_METRICS, Rows
from bench.store.store import Result


def get_shift(cell: Cell) -> Shift:
    """Return the cell's corruption and severity."""
    return cell.corruption, cell.severity


def filter_shifts(table: pa.Table, shifts: Iterable[Shift]) -> pa.Table:
    """Return the rows of `shifts`, in stream order."""
    condition = pc.scalar(False)
    for corruption, severity in shifts:
        condition |= (pc.field("corruption") == corruption) & (pc.field("severity") == severity)
    return table.filter(condition)


@dataclass(frozen=True)
class _StreamFile:
    """The file that all shifts of one stream share."""

    result: Result

    def read_table(self) -> pa.Table:
        assert self.result.path
        return read_table(self.result.path)

    @cached_property
    def statistics(self) -> dict[Shift, tuple[dict[str, float], Curves]]:
        """Each shift's metrics and curves, from one read of the file."""
        table, statistics = self.read_table(), {}
        stream_curves = compute_stream_curves(extract_rows(table), self.result.cell)
        collapse = {"collapse": self.result.get_metric("collapse")}
        for shift in self.result.cell.domain_sequence:
            rows = extract_rows(filter_shifts(table, [shift]))
            metrics = {name: metric.compute(rows) for name, metric in TASK_METRICS[self.result.cell.task].items()}
            statistics[shift] = metrics | collapse, compute_calibration_curve(rows) | stream_curves
        return statistics


@dataclass(frozen=True, kw_only=True)
class ShiftResult(Result):
    """One shift of a stream. It has the key, n, cost and collapse step of the whole stream."""

    stream_file: _StreamFile

    def get_metric(self, name: str) -> float:
        return self.stream_file.statistics[get_shift(self.cell)][0][name]

    def get_curves(self) -> Curves:
        """Return this shift's calibration curve, and the curves of the whole stream."""
        return self.stream_file.statistics[get_shift(self.cell)][1]

    def read_rows(self) -> Rows:
        if not self.path:
            return super().read_rows()
        return extract_rows(filter_shifts(self.stream_file.read_table(), [get_shift(self.cell)]))


def split_by_shift(results: Iterable[Result]) -> list[Result]:
    """Replace each result that spans shifts by one `ShiftResult` per shift."""
    shift_results: list[Result] = []
    for result in results:
        if not (result.cell.shifts and result.cell.corruption == MULTIPLE_CORRUPTIONS):
            shift_results.append(result)
            continue
        attributes: dict[str, Any] = vars(result) | {"metrics": {}, "stream_file": _StreamFile(result)}
        for corruption, severity in result.cell.domain_sequence:
            attributes["cell"] = result.cell.relabel(corruption=corruption, severity=severity)
            shift_results.append(ShiftResult(**attributes))
    return shift_results
