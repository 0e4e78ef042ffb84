"""Write and read summaries: per-cell metrics that are small enough to commit, and render without Parquet files.

A summary is JSON Lines. After a header, each method has one line with the values that its cells share, followed by
one line per cell with the remaining values.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.report.comparison_groups import get_conditions
from bench.report.formatting import group_by
from bench.store.cell import Cell
from bench.store.cell_file import FORMAT_VERSION, check_format
from bench.store.curves import Curves, compute_calibration_curve, compute_stream_curves
from bench.store.metrics import TASK_METRICS, Rows
from bench.store.shift_results import ShiftResult, split_by_shift
from bench.store.store import Result, Store
from bench.store.versions import resolve_versions
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

_SECTIONS = ("cell", "run", "outcome")


@dataclass(frozen=True)
class SummaryResult(Result):
    """A result that was read from a summary."""

    curves: Curves = field(default_factory=dict)

    def read_rows(self) -> Rows:
        raise BenchError("This needs per-image rows, but a summary has none. Set --results to the store's directory.")


def get_curves(result: Result) -> Curves:
    """Return the calibration curve and the stream statistics of `result`."""
    if isinstance(result, SummaryResult):
        return result.curves
    if isinstance(result, ShiftResult):
        return result.get_curves()
    rows = result.read_rows()
    return compute_calibration_curve(rows) | compute_stream_curves(rows, result.cell)


def open_results(location: str | Path) -> list[Result]:
    """Return the results at `location`, which is a store directory or a summary file."""
    path = Path(location).expanduser()
    return _read_summary(path) if path.is_file() else Store(path).read_results()


def render_summary(results: list[Result]) -> str:
    """Return `results` as the text of a summary file."""
    lines: list[dict[str, Any]] = []
    by_method = group_by(
        split_by_shift(results), lambda result: (*get_conditions(result.cell).values(), result.cell.method)
    )
    for method_results in by_method.values():
        records, shared = list(map(_build_record, method_results)), {}
        for section in _SECTIONS:
            first, *others = (record[section].items() for record in records)
            shared[section] = dict(item for item in first if all(item in items for items in others))
            for record in records:
                record[section] = {key: value for key, value in record[section].items() if key not in shared[section]}
        lines += {"shared": shared}, *records
    header = {"ttabench": "summary", "format": FORMAT_VERSION, "digest": hash_json(lines)}
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in (header, *lines))


def _build_record(result: Result) -> dict[str, dict[str, Any]]:
    outcome: dict[str, Any] = {"status": result.status, "reason": result.reason, "asked": result.requested_at}
    if result.status == "ok":
        metrics = {name: result.get_metric(name) for name in TASK_METRICS[result.cell.task]}
        outcome |= {"metrics": metrics, "curves": get_curves(result)}
    # The status and the version already reflect these entries, which hold paths and ids of the writer's machine.
    run = {name: value for name, value in result.run.items() if name not in ("inputs", "origin")}
    return {"cell": result.cell.to_json(), "run": run, "outcome": outcome}


def _read_summary(path: Path) -> list[Result]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            header, *lines = (json.loads(line) for line in file if line.strip())
        check_format(header, path)
        if header["digest"] != hash_json(lines):
            raise ValueError("the checksum does not match")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BenchError(
            f"{path} is not a summary, or it was truncated or edited. Pass a store directory, or write the summary "
            "again with `bench report --format summary`."
        ) from error
    results: list[Result] = []
    is_resolved = True
    for line in lines:
        if "shared" in line:
            shared = line["shared"]
        else:
            fields, run, outcome = (shared[section] | line[section] for section in _SECTIONS)
            is_resolved = "version" in fields  # false in a summary that does not record which cells are outdated
            outcome["requested_at"] = outcome.pop("asked")
            results.append(SummaryResult(Cell.from_record({"cell": fields}), run=run, **outcome))
    return results if is_resolved else resolve_versions(results)
