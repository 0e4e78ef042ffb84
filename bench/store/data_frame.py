"""Load stored predictions as a DataFrame."""

from collections.abc import Hashable
from functools import cache
from itertools import batched
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bench.store.cell_file import CELL_COLUMNS, read_table
from bench.store.filters import filter_results
from bench.store.shift_results import split_by_shift
from bench.store.store import Result, Store
from bench.utils.bulk import group_by, pause_garbage_collection
from bench.utils.console import format_count, print_status
from bench.utils.errors import BenchError

if TYPE_CHECKING:
    from pandas import DataFrame

# With `CELL_COLUMNS`, these distinguish any two cells.
_SETTING_COLUMNS = (
    *("n", "batch_size", "order", "stream", "protocol", "precision", "device"),
    *("generated", "oracle", "key", "version"),
)
_LABEL_COLUMNS = (*CELL_COLUMNS, *_SETTING_COLUMNS, "overrides", "outdated")
_SHIFT_COLUMNS = ("corruption", "severity")  # in a stream that spans shifts, these differ between rows
ROWS_PER_LABEL_CHUNK = 1 << 14
FILES_PER_CHUNK = 256  # a small table takes several times the memory of its rows


@pause_garbage_collection()
def load(results: str | Path = "results", *, all_versions: bool = False, **filters: Any) -> DataFrame:
    """Load the predictions of the cells that `bench report` shows as numbers.

    Args:
        results: The store's directory.
        all_versions: Whether to include outdated cells. Their `outdated` column says what changed.
        **filters: The filters of `bench report`, such as `methods="bn,tent"`.

    Returns:
        One row per prediction, with the cell's settings as columns.
    """
    return _convert_table(_build_table(_select_results(Store(results), all_versions, filters)))


def _select_results(store: Store, all_versions: bool, filters: dict[str, Any]) -> list[Result]:
    selected = filter_results(store.read_results(all_versions=all_versions), **filters)
    excluded_statuses = ("missing", "failed") if all_versions else ("missing", "failed", "outdated")
    for status in excluded_statuses:
        if cell_count := len({result.cell.key for result in selected if result.status == status}):
            print_status(f"Left out: {format_count(cell_count, f'{status} cell')}. `bench report` gives the reasons.")
    return [result for result in selected if result.status not in excluded_statuses]


@pause_garbage_collection()
def build_data_frame(results: list[Result]) -> DataFrame:
    """Return the rows of all `results` that have any, with one row per prediction."""
    return _convert_table(_build_table(results))


def _convert_table(table: pa.Table) -> DataFrame:
    """Convert `table`, which must not be used afterwards, and free each column as soon as it is converted."""
    return table.to_pandas(self_destruct=True, use_threads=False)


def _build_table(results: list[Result]) -> pa.Table:
    """Read the rows of `results` with the request's labels, which differ from the file's after a model was renamed."""
    groups = group_by((result for result in split_by_shift(results) if result.path), _get_stream_key).values()
    if not groups:
        row_columns = "sample", "step", "label", "prediction", "confidence"
        return pa.table(dict.fromkeys([*_LABEL_COLUMNS, *row_columns], pa.nulls(0)))
    ordered_results: list[Result] = []
    chunks, index_chunks = [], []
    for chunk_groups in batched(groups, FILES_PER_CHUNK):  # noqa: B911 (the last chunk may be shorter)
        tables, result_indices = [], []
        for shift_results in chunk_groups:
            table, indices = _read_stream_rows(shift_results, len(ordered_results))
            tables.append(table)
            result_indices.append(indices)
            ordered_results += shift_results
        chunks.append(_concatenate_tables(tables).combine_chunks())
        index_chunks.append(np.concatenate(result_indices))
    rows, indices = _concatenate_tables(chunks), np.concatenate(index_chunks)
    labels = {name: _take_labels(_list_labels(name, ordered_results), indices) for name in _LABEL_COLUMNS}
    return pa.table(labels | {name: rows[name] for name in rows.column_names})


def _get_stream_key(result: Result) -> Hashable:
    """Return a key that is equal for the shifts of one stream."""
    cell = result.cell.relabel(corruption="", severity=0) if result.cell.shifts else result.cell
    return cell.key, cell.model, cell.settings


def _read_stream_rows(shift_results: list[Result], first_index: int) -> tuple[pa.Table, np.ndarray]:
    """Return the unlabeled rows of some shifts of one stream, and the index of each row's result from `first_index`."""
    first = shift_results[0]
    assert first.path
    if not first.cell.shifts:
        table = read_table(first.path, CELL_COLUMNS)
        return table, np.full(len(table), first_index, np.int32)
    table = read_table(first.path, set(CELL_COLUMNS) - set(_SHIFT_COLUMNS))
    row_shifts = pc.binary_join_element_wise(table["corruption"], table["severity"].cast(pa.string()), " ")
    shifts = pa.array(f"{result.cell.corruption} {result.cell.severity}" for result in shift_results)
    indices = pc.index_in(row_shifts, shifts)
    return table.drop_columns(_SHIFT_COLUMNS).filter(indices.is_valid()), first_index + indices.drop_null().to_numpy()


def _concatenate_tables(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise BenchError(
            f"Two methods store notes of one name and different types ({error}). Load one method at a time."
        ) from error


def _list_labels(name: str, results: list[Result]) -> list[Any]:
    """Return the value of the column `name` for each of `results`."""
    if name == "overrides":
        return [" ".join(f"{key}={value}" for key, value in result.cell.overrides.items()) for result in results]
    return list(map(attrgetter("reason" if name == "outdated" else f"cell.{name}"), results))


def _take_labels(labels: list[Any], indices: np.ndarray) -> pa.ChunkedArray:
    """Return `labels` at `indices`. Chunks that repeat one value share their memory, also as text in a DataFrame."""
    encoded = pa.array(labels, pa.large_string() if isinstance(labels[0], str) else None).dictionary_encode()
    label_codes, values = encoded.indices.to_numpy(), encoded.dictionary
    repeat_value = cache(lambda code, count: pa.repeat(values[code], count))
    chunks = []
    for start in range(0, len(indices), ROWS_PER_LABEL_CHUNK):
        codes = label_codes[indices[start : start + ROWS_PER_LABEL_CHUNK]]
        chunks.append(repeat_value(int(codes[0]), len(codes)) if (codes == codes[0]).all() else values.take(codes))
    return pa.chunked_array(chunks)
