"""Explain why two sets of results differ: list the differing settings and compute the paired effect."""

import re
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from bench.report import formatting
from bench.report.formatting import format_numbers, format_settings, format_shifts, group_by, join_names, sanitize_text
from bench.report.measures import MEASURES, get_measure
from bench.report.paired import CONFIDENCE_LEVEL, compute_paired_effect, get_paired_metric, get_resampling_unit
from bench.report.summary import open_results
from bench.store.cell import Cell
from bench.store.cell_file import read_description
from bench.store.shift_results import get_shift
from bench.store.store import Result, Store
from bench.utils.console import format_count
from bench.utils.errors import BenchError, make_unknown_name_error

MAX_LISTED_UNPAIRED = 5

type Pair = tuple[Result, Result]

# Keys that pair cells, from the strictest to the loosest. Each applies to the cells that are still unpaired.
_MATCH_KEYS: list[Callable[[Cell], Hashable]] = [
    lambda cell: (cell.slot, cell.version),
    lambda cell: cell.slot,
    lambda cell: (cell.method, get_shift(cell), cell.seed, format_settings(cell.overrides), cell.dataset, cell.model),
    lambda cell: (cell.method, get_shift(cell), cell.seed, cell.dataset, cell.model),
    lambda cell: (cell.method, get_shift(cell), cell.seed),
]
# These apply only while there is no pair. They allow a different seed, a different method, or any difference.
_FALLBACK_KEYS: list[Callable[[Cell], Hashable]] = [
    lambda cell: (cell.method, get_shift(cell)),
    lambda cell: (get_shift(cell), cell.seed),
    lambda cell: None,
]


def load_diff_operand(name: str, store_directory: str) -> list[Result]:
    """Return the results of `name`: a store, a summary, a Parquet file, or a key prefix in `store_directory`."""
    path = Path(name).expanduser()
    if path.suffix == ".parquet" and path.is_file():
        record = read_description(path)
        return [Result(Cell.from_record(record), "ok", "", "", path, record["run"], record["metrics"])]
    if path.exists():
        return open_results(path)
    if re.fullmatch("[0-9a-f]{6,}", name):
        results = Store(store_directory).read_results(all_versions=True)
        if len(matches := {result.cell.key: result for result in results if result.cell.key.startswith(name)}) == 1:
            return [replace(result, status="ok") if result.path else result for result in matches.values()]
    raise BenchError(
        f"'{name}' is not a directory, a file or the key of exactly one cell in {store_directory}. List the keys "
        "with `bench report --format csv`, and pass at least the first six characters of one."
    )


def explain_difference(first: list[Result], second: list[Result], metric: str | None = None) -> str:
    """Return the text that compares the results `first` (A) and `second` (B) on `metric` (default: the dataset's)."""
    if metric is not None and metric not in MEASURES:
        raise make_unknown_name_error("metric", metric, MEASURES)
    if not (pairs := _pair_results(first, second)):
        raise BenchError(
            "No completed cell of A matches exactly one cell of B. Add filters such as --methods, or pass the files "
            "or keys of two cells."
        )
    groups = group_by(pairs, lambda pair: (pair[0].cell.method, pair[0].cell.dataset, tuple(_list_differences(pair))))
    blocks = [list(_describe_pairs(group, differences, metric)) for (_, _, differences), group in groups.items()]
    paired_ids = {id(result) for pair in pairs for result in pair}
    for operand, results in ("A", first), ("B", second):
        if lines := [f"  {result.cell.title} ({result.status})" for result in results if id(result) not in paired_ids]:
            heading = f"Not compared (incomplete, or no unique match): {format_count(len(lines), 'cell')} of {operand}"
            blocks.append([heading, *lines[:MAX_LISTED_UNPAIRED], *["  ..."] * (len(lines) > MAX_LISTED_UNPAIRED)])
    return "\n\n".join("\n".join(map(sanitize_text, block)) for block in blocks) + "\n"


def _pair_results(first: list[Result], second: list[Result]) -> list[Pair]:
    pairs: list[Pair] = []
    unpaired = [[result for result in results if result.status == "ok"] for results in (first, second)]
    for get_key in _MATCH_KEYS + _FALLBACK_KEYS:
        if pairs and get_key in _FALLBACK_KEYS:
            break
        left, right = (group_by(results, lambda result: get_key(result.cell)) for results in unpaired)  # noqa: B023
        unique_keys = [key for key in left if len(left[key]) == len(right.get(key, ())) == 1]
        pairs += [(left.pop(key)[0], right.pop(key)[0]) for key in unique_keys]
        unpaired = [[result for group in groups.values() for result in group] for groups in (left, right)]
    return pairs


def _list_differences(pair: Pair) -> Iterator[str]:
    first, second = map(formatting.flatten_description, pair)
    for name in first | second:
        # Overrides and dataset defaults already appear in the resolved parameters.
        if first.get(name) != second.get(name) and not name.startswith(("overrides.", "dataset_defaults.")):
            values = f"{first.get(name, '(none)')} -> {second.get(name, '(none)')}"
            yield f"  {name}: {'the images, labels or source data differ' if name == 'data' else values}"


def _describe_pairs(pairs: list[Pair], differences: tuple[str, ...], metric: str | None) -> Iterator[str]:
    cells = [first.cell for first, _ in pairs]
    metric = metric or cells[0].metric
    for _, second in pairs:
        get_measure(second.cell, metric)  # raises if B belongs to a task without this metric
    measure, paired_metric = get_measure(cells[0], metric), get_paired_metric(metric)
    yield (
        f"{cells[0].method} on {cells[0].dataset}, {join_names(cell.model for cell in cells)}: "
        f"{format_shifts(map(get_shift, cells))}; {format_numbers(cell.seed for cell in cells)} "
        f"({format_count(len(pairs), 'pair')} of cells)"
    )
    yield from differences or ["  No setting differs."]
    means = (fmean(map(measure.compute, results)) for results in zip(*pairs, strict=True))
    yield f"  {measure.title}: {' -> '.join(map(measure.format_value, means))}"
    row_pairs = ((first.read_rows(), second.read_rows()) for first, second in pairs)
    if not all(result.path for pair in pairs for result in pair):
        yield "  No paired effect: a summary has no per-image rows."
    elif effect := compute_paired_effect(row_pairs, paired_metric):
        measure = get_measure(cells[0], paired_metric)
        if not effect.is_complete:
            values = map(measure.format_value, (effect.baseline, effect.baseline + effect.change))
            yield f"  {measure.title} on the images in common: {' -> '.join(values)}"
        images = format_count(effect.image_count, get_resampling_unit(paired_metric))
        interval = f"{CONFIDENCE_LEVEL:.0%} interval: {effect.format_change(measure.decimals)}"
        yield f"  {measure.title}, B minus A on the {images} in common, with its {interval}"
        counts = f"{effect.fixed_count:,} fixed, {effect.broken_count:,} broken"
        yield f"  {effect.changed_count:,} of {effect.prediction_count:,} predictions differ: {counts}."
    else:
        yield "  No paired effect: A and B have no images in common, or have different labels for them."
