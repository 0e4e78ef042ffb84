"""Render results as CSV, with one row per cell and every metric at full precision."""

import csv
import io
import json
from typing import Any

from bench.report.captions import get_collapse_step
from bench.report.comparison_groups import ComparisonGroup
from bench.report.formatting import format_settings, sanitize_text
from bench.report.measures import MEASURES, TASK_MEASURES
from bench.report.summary import get_curves
from bench.schema.stream_spec import DEFAULT_STREAM
from bench.store.store import Result

_COLUMNS = (
    *("method", "dataset", "model", "corruption", "severity", "seed", "n"),
    *(name.replace("-", "_") for name in MEASURES),
    *("collapse_step", "forgetting", "missed", "status", "reason", "overrides", "parameters", "needs"),
    *("recipe", "weights", "generated", "batch_size", "order", "stream", "protocol", "epochs", "precision", "device"),
    *("tuning", "oracle", "key", "version"),
)


def render_csv(groups: list[ComparisonGroup]) -> str:
    """Return the results of `groups` as CSV text."""
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    for row in map(_build_row, {id(result): result for group in groups for result in group.results}.values()):
        writer.writerow(_escape_formula(row.get(name)) for name in _COLUMNS)
    return buffer.getvalue()


def _build_row(result: Result) -> dict[str, Any]:
    cell = result.cell
    row = cell.to_json() | {"key": cell.key, "status": result.status, "reason": result.reason}
    row |= {"overrides": format_settings(cell.overrides), "parameters": json.dumps(cell.parameters, sort_keys=True)}
    row["needs"] = " ".join(cell.needs)
    if result.status == "ok":
        row |= {name.replace("-", "_"): measure.compute(result) for name, measure in TASK_MEASURES[cell.task].items()}
        row["collapse_step"] = get_collapse_step(result)
        if cell.stream != DEFAULT_STREAM:  # the default stream has neither value, so its rows are not read
            row |= {name: value for name, value in get_curves(result).items() if name in ("forgetting", "missed")}
    return row


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(value, str):
        return value
    text = sanitize_text(value)
    return "'" + text if text.lstrip().startswith(("=", "+", "-", "@")) else text
