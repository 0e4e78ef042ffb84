"""Apply a preset to `bench report`."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from bench.config.sweep_config import SweepConfig, build_sweep_config
from bench.presets import expand_run_parts, read_preset, read_report_options
from bench.report.config import ReportConfig
from bench.report.formatting import group_by
from bench.report.hyperparameter_filter import Settings, get_method_settings, has_values
from bench.schema.axes import parse_list
from bench.store.filters import FILTERS, filter_results
from bench.store.shift_results import split_by_shift
from bench.store.store import Result
from bench.utils.errors import BenchError, make_unknown_name_error

OPTION_TYPES = get_type_hints(ReportConfig) | {"published": str | bool, "mark_state": bool}
del OPTION_TYPES["color_order"]
_ORDERED_AXES = {"methods": "methods", "models": "models", "datasets": "datasets", "stream": "streams"}


def get_report_options(preset: str | Path) -> dict[str, Any]:
    """Return the `[report]` table of `preset` as keyword arguments for `render_report`."""
    options = read_report_options(preset)
    if "column_groups" in options:
        options["column_groups"] = parse_list(options["column_groups"])
    for key, value in options.items():
        if key not in OPTION_TYPES:
            raise make_unknown_name_error("report option", key, OPTION_TYPES)
        if not _has_type(value, expected := OPTION_TYPES[key]):
            type_name = expected.__name__ if isinstance(expected, type) else str(expected).removesuffix(" | None")
            raise BenchError(f"The report option {key} in {preset} must have the type {type_name}, got {value!r}.")
    options.pop("mark_state", None)
    if isinstance(options.get("published"), bool):
        options["published"] = "" if options["published"] else None
    return options | {"order": get_filter_order(read_preset(preset)) | options.get("order", {})}


def _has_type(value: Any, expected: Any) -> bool:
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:
        return any(_has_type(value, argument) for argument in arguments)
    if origin in (list, dict) and isinstance(value, origin):
        return all(_has_type(item, arguments[-1]) for item in (value.values() if origin is dict else value))
    return type(value) is expected or (expected is float and type(value) is int)


def get_filter_order(filters: dict[str, Any]) -> dict[str, list[str]]:
    """Return the display order of each axis that `filters` lists, such as the order of --methods."""
    return {axis: list(map(str, parse_list(filters[key]))) for key, axis in _ORDERED_AXES.items() if filters.get(key)}


def select_preset_results(
    preset: str | Path, results: list[Result], overrides: dict[str, Any], settings: Settings | None = None
) -> list[Result]:
    """Return the `results` that `preset` requests.

    Args:
        preset: The name or path of the preset.
        results: The results to select from.
        overrides: Filters. Each one that is not None replaces the preset's.
        settings: Hyperparameter values that replace the preset's.
    """
    results, selected_ids, errors = split_by_shift(results), set[int](), []
    for part in expand_run_parts(preset):
        try:
            selected_ids.update(map(id, _select_part_results(part, results, overrides, settings)))
        except BenchError as error:
            errors.append(error)
    # A filter may exclude some of the parts in `run-parts`, but not all of them.
    if errors and not (selected_ids and (settings or any(overrides.values()))):
        raise errors[0]
    selected = [result for result in results if id(result) in selected_ids]
    return list(map(_add_state_note, selected)) if read_report_options(preset).get("mark_state") else selected


def _select_part_results(
    preset: str, results: list[Result], overrides: dict[str, Any], settings: Settings | None
) -> list[Result]:
    filters = {name: value for name, value in read_preset(preset).items() if name in FILTERS.keys() - {"device"}}
    filters |= {name: value for name, value in overrides.items() if value is not None}
    for axis in filters.keys() & {"datasets", "models"}:
        filters[axis] = [name for spec in parse_list(filters[axis]) for name in _find_names(results, axis, str(spec))]
    config = build_sweep_config(preset, set=settings)
    if not (selected := [result for result in filter_results(results, **filters) if _matches_settings(result, config)]):
        raise BenchError(f"No stored cell has the settings of {preset}. Run it first, or omit --preset.")
    # An axis that the preset omits has its default value, unless the preset was only run with other values.
    for axis in "stream", "order", "protocol", "precision":
        if axis not in filters:
            selected = [
                result for result in selected if getattr(result.cell, axis) in getattr(config, axis)
            ] or selected
    if "seeds" not in filters:  # a seed that only some of the methods have comes from a different run
        by_seed = group_by(selected, lambda result: result.cell.seed)
        counts = {seed: len({result.cell.method for result in members}) for seed, members in by_seed.items()}
        seeds = {*config.seeds, *(seed for seed, count in counts.items() if count == max(counts.values()))}
        selected = [result for result in selected if result.cell.seed in seeds]
    return selected


def _add_state_note(result: Result) -> Result:
    cell = result.cell
    note = f"{cell.method} keeps state from one image to the next, so it follows a different protocol."
    return replace(result, cell=cell.relabel(notes=[*cell.notes, note])) if cell.state == "online" else result


def _find_names(results: list[Result], axis: str, spec: str) -> set[str]:
    """Return the names that tables show for the model or dataset `spec`, which may be a path."""
    cells = (result.cell for result in results if (f"--{axis}", spec) in pairwise(result.cell.command))
    return {getattr(cell, FILTERS[axis]) for cell in cells} or {spec}


def _matches_settings(result: Result, config: SweepConfig) -> bool:
    """Return whether `result` is tuned as in `config`, and each hyperparameter has its value there or its default."""
    cell, expected = result.cell, get_method_settings(config.set, result.cell.method)
    is_tuned = config.tuning is not None and cell.method in config.tuning.methods
    return bool(cell.tuning) == is_tuned and cell.overrides.keys() <= expected.keys() and has_values(cell, expected)
