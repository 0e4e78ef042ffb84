"""The Parquet file of one cell: its rows, with its description in the footer."""

import hashlib
import json
import os
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bench.store.cell import Cell
from bench.store.checksums import find_description, has_valid_checksum, insert_file_checksum, make_checksum_entry
from bench.store.metrics import TASK_METRICS, Rows
from bench.utils.errors import BenchError
from bench.utils.files import hash_json, write_file

FORMAT_VERSION = 1
# Repeated on every row, so that plain pandas needs no footer.
CELL_COLUMNS = ("method", "dataset", "model", "corruption", "severity", "seed", "recipe", "weights")
_DISTINCT_COLUMNS = ("sample", "confidence", "nll", "brier")
READ_ERRORS = (OSError, pa.ArrowException, ValueError, KeyError, TypeError)
FOOTER_BYTES = 1 << 16  # a longer footer is read through pyarrow


class DamagedFileError(BenchError):
    """A stored file is missing, unreadable or fails its checksum."""

    def __init__(self, path: str | Path) -> None:
        super().__init__(f"{path} is damaged. Repeat the run that wrote it, and it is computed again.")


def check_format(header: dict[str, Any], path: Path, max_version: int | None = None) -> None:
    """Raise `BenchError` if a later release wrote the file at `path`. `max_version` defaults to `FORMAT_VERSION`."""
    max_version = max_version or FORMAT_VERSION
    if header["format"] > max_version:
        raise BenchError(
            f"{path} has format version {header['format']}, and this ttabench reads up to {max_version}. "
            "Upgrade ttabench."
        )


def write_cell(path: Path, cell: Cell, rows: Rows, run: dict[str, Any]) -> None:
    """Write a cell's file atomically.

    Args:
        path: The destination.
        cell: The description for the footer.
        rows: The per-image columns.
        run: The time, memory, library versions, hardware and recorded inputs.
    """
    metrics = {}
    for name, metric in TASK_METRICS[cell.task].items():
        # The rows took hours and the metrics take milliseconds: a reader computes any that is absent.
        with suppress(Exception):
            metrics[name] = metric.compute(rows)
    description = {"format": FORMAT_VERSION, **cell.to_record(), "run": run, "metrics": metrics}
    row_count = len(rows["sample"])
    table = pa.table({name: pa.repeat(getattr(cell, name), row_count) for name in CELL_COLUMNS} | dict(rows))
    text = json.dumps(description).encode()
    footer = {
        "bench": text,
        "bench.digest": hash_json(description),
        "bench.rows": _hash_table(table),
        "bench.checksums": make_checksum_entry(text),
    }
    # Statistics, Arrow's copy of the schema and dictionaries of distinct values only make a file larger and slower.
    repetitive_columns = [field.name for field in table.schema if field.name not in _DISTINCT_COLUMNS]
    options = {"use_dictionary": repetitive_columns, "write_statistics": False, "store_schema": False}
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, table.schema, compression="zstd", write_page_checksum=True, **options) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(footer)
    write_file(path, insert_file_checksum(buffer.getvalue().to_pybytes()))


def read_outcome(path: str, cell: Cell, *, verify_rows: bool = False) -> dict[str, Any]:
    """Return the footer's "run" and "metrics".

    Args:
        path: The file of `cell`.
        cell: The cell that the file must hold.
        verify_rows: Whether to read and verify the whole file.

    Raises:
        DamagedFileError: The file is missing, damaged, or another cell's.
    """
    content = _read_bytes(path, None if verify_rows else FOOTER_BYTES)
    text = find_description(content[-FOOTER_BYTES:], b'{"format": %d, "cell": ' % FORMAT_VERSION)
    _, _, outcome_text = text.partition(b', "key": "%s", ' % cell.key.encode())
    if outcome_text and (not verify_rows or has_valid_checksum(content)):
        return json.loads("{" + outcome_text.decode())
    description = read_description(Path(path))
    if description.get("key") != cell.key or (verify_rows and len(read_table(Path(path))) != cell.n):
        raise DamagedFileError(path)
    return description


def _read_bytes(path: str | Path, max_length: int | None = None) -> bytes:
    """Return the last `max_length` bytes of a file (None: all), or raise `DamagedFileError`."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (creating a Path takes as long as this read)
            if max_length:
                file.seek(max(0, file.seek(0, os.SEEK_END) - max_length))
            return file.readall()
    except OSError as error:
        raise DamagedFileError(path) from error


def read_description(path: Path) -> dict[str, Any]:
    """Return the footer's "cell", "key", "run" and "metrics", or raise `DamagedFileError`."""
    try:
        with path.open("rb") as file:
            footer = pq.read_metadata(file).metadata
        description = json.loads(footer[b"bench"])
        if hash_json(description) != footer[b"bench.digest"].decode():
            raise DamagedFileError(path)
    except READ_ERRORS as error:
        raise DamagedFileError(path) from error
    check_format(description, path)
    return description


def read_table(path: Path, excluded_columns: Container[str] = ()) -> pa.Table:
    """Return all columns except `excluded_columns` after verifying the file, or raise `DamagedFileError`."""
    content = _read_bytes(path)
    is_verified = has_valid_checksum(content)
    try:
        reader = pq.ParquetReader()
        reader.open(pa.BufferReader(content), page_checksum_verification=not is_verified)
        indices = [index for index, (name, *_) in enumerate(reader.column_paths) if name not in excluded_columns]
        if is_verified:
            return reader.read_all(indices, use_threads=False)
        table = reader.read_all(use_threads=False)
        table.validate()
        if _hash_table(table) != reader.metadata.metadata[b"bench.rows"].decode():
            raise DamagedFileError(path)
    except READ_ERRORS as error:
        raise DamagedFileError(path) from error
    return table.select([name for name in table.column_names if name not in excluded_columns])


def _hash_table(table: pa.Table) -> str:
    """Hash names and values. Parquet's checksums omit page headers and column names, where damage can go unnoticed."""
    hasher = hashlib.sha256()
    for name, column in zip(table.column_names, table.columns, strict=True):
        hasher.update(f"{name}:{len(column)}:{column.null_count};".encode())
        if pa.types.is_primitive(column.type):
            hasher.update(column.to_numpy().dtype.str.encode() + column.to_numpy().tobytes())
    return hasher.hexdigest()


def extract_rows(table: pa.Table) -> Rows:
    """Return the per-image columns as arrays, in stream order."""
    return {name: table[name].to_numpy() for name in table.column_names if name not in CELL_COLUMNS}
