"""Render the leaderboard as one self-contained HTML file."""

import json
import shlex
import zlib
from base64 import b64encode
from collections.abc import Callable
from dataclasses import fields
from functools import cache, partial
from operator import attrgetter
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from bench.report.comparison_groups import ComparisonGroup
from bench.report.config import ReportConfig
from bench.report.figures import draw_figures, encode_figure
from bench.report.formatting import HIDDEN_FIELDS, RUN_SETTINGS, flatten_setting, format_ranges
from bench.report.measures import TASK_MEASURES
from bench.report.tabulation import build_overview_table, build_tables
from bench.store.cell import Cell
from bench.store.store import Result
from bench.utils.bulk import pause_garbage_collection


def render_html(groups: list[ComparisonGroup], config: ReportConfig) -> str:
    """Return a page with the overview, the figures and the tables of each of `groups`, as `config` selects them."""
    results = {id(result): result for group in groups for result in group.results}
    indices = {result_id: index for index, result_id in enumerate(results)}
    loader = PackageLoader("bench.report", ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["cell_ranges"] = lambda members: format_ranges(map(indices.__getitem__, map(id, members)))
    environment.filters["base64_png"] = lambda figure: b64encode(encode_figure(figure, "png")).decode()
    environment.filters |= {"figures": draw_figures, "overview": build_overview_table, "tables": build_tables}
    template = environment.get_template("leaderboard.html")
    return template.render(groups=groups, config=config, cells=_encode_details(list(results.values()))) + "\n"


@pause_garbage_collection()
def _encode_details(results: list[Result]) -> str:
    """Return the content of the details dialog: JSON columns with one entry per result, deflated and in Base64.

    Values are text, because a browser rounds large integers and rejects NaN.
    """
    cells, quote = [result.cell for result in results], cache(shlex.quote)
    names = "key", *(field.name for field in fields(Cell) if field.name not in HIDDEN_FIELDS)
    settings = {name: list(map(attrgetter(name), cells)) for name in names}
    settings |= {name: [result.run.get(name, "") for result in results] for name in RUN_SETTINGS}
    details = {
        "titles": [cell.title for cell in cells],
        "problems": ["" if result.status == "ok" else f"{result.status}: {result.reason}" for result in results],
        "commands": [" ".join(map(quote, cell.command)) for cell in cells],
        "tasks": [cell.task for cell in cells],
        "metricTitles": {task: [measure.title for measure in TASK_MEASURES[task].values()] for task in TASK_MEASURES},
        "metrics": list(map(_format_metrics, results)),
        "settings": [_encode_column(values, partial(_format_setting, name)) for name, values in settings.items()],
    }
    return b64encode(zlib.compress(json.dumps(details, separators=(",", ":")).encode(), level=4)).decode()


def _format_metrics(result: Result) -> list[str]:
    measures = TASK_MEASURES[result.cell.task].values() if result.status == "ok" else ()
    return [measure.format_value(measure.compute(result)) for measure in measures]


def _format_setting(name: str, value: Any) -> list[tuple[str, str]]:
    return [(key, str(item)) for key, item in flatten_setting(name, value) if item != ""]


def _encode_column(values: list[Any], format_value: Callable[[Any], Any]) -> dict[str, list[Any]]:
    """Return the distinct `values` after formatting, and the index of each value among them."""
    keys = list(map(repr, values)) if {dict, list} & set(map(type, values)) else values
    distinct_values = dict(zip(keys, values, strict=True))
    indices = {key: index for index, key in enumerate(distinct_values)}
    return {"values": list(map(format_value, distinct_values.values())), "indices": list(map(indices.get, keys))}
