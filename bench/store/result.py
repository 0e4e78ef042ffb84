"""A requested cell with its outcome."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from bench.store.cell import Cell
from bench.store.cell_file import CELL_COLUMNS, extract_rows, read_table
from bench.store.metrics import TASK_METRICS, Rows
from bench.utils.errors import BenchError

type Status = Literal["ok", "missing", "failed", "n/a", "outdated"]


@dataclass(frozen=True)
class Result:
    """A requested cell, its status, and its measurements if it was computed."""

    cell: Cell
    status: Status
    requested_at: str  # ISO time of the latest run that requested the cell
    reason: str = ""  # for a status other than "ok"
    path: Path | None = None
    run: dict[str, Any] = field(default_factory=dict)  # seconds, peak_memory_mb, versions, hardware, inputs
    metrics: dict[str, float] = field(default_factory=dict)
    owner: str = ""  # the id of the store whose run requested the cell
    is_local: bool = True  # False for a cell that was merged from another store
    aliases: frozenset[tuple[str, str]] = frozenset()  # (field, former value), which filters also accept

    def get_metric(self, name: str) -> float:
        """Return a stored metric, or compute it from the rows."""
        return (
            self.metrics[name] if name in self.metrics else TASK_METRICS[self.cell.task][name].compute(self.read_rows())
        )

    def read_rows(self) -> Rows:
        """Read the per-image columns, in stream order."""
        if self.path is None:
            raise BenchError(f"There are no rows for {self.cell.title}. Run that cell first.")
        return extract_rows(read_table(self.path, CELL_COLUMNS))

    def mark_outdated(self, change: str) -> Self:
        """Return an outdated copy, given a description such as "config.json changed"."""
        return replace(self, status="outdated", reason=f"{change}; repeat the run")
