"""A results directory. Every file is written atomically under a unique name, so stores merge by copying."""

import os
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from bench.hashing.inputs import find_changed_inputs
from bench.store import cell_file
from bench.store.cell import Cell
from bench.store.cell_file import DamagedFileError
from bench.store.metrics import Rows
from bench.store.origins import UNKNOWN_ORIGIN, assign_owners, get_store_id, make_origin
from bench.store.records import RUN_RECORD_VERSION, Request, decode_requests, encode_requests, read_record, write_record
from bench.store.result import Result as Result
from bench.store.versions import resolve_versions
from bench.utils.bulk import group_by, pause_garbage_collection
from bench.utils.console import print_status
from bench.utils.errors import BenchError
from bench.utils.files import check_writable, hash_json, slugify, write_file


def get_timestamp() -> str:
    """Return the current UTC time in ISO format, which sorts chronologically."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


class Store:
    """The cell files, failure records and run records under one directory."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory).expanduser()
        self._cell_directory = str(self.directory / "cells")
        self._shared_inputs: dict[str, dict[str, Any]] = {}

    def get_cell_path(self, cell: Cell) -> Path:
        """Return the path of the cell's Parquet file, which may not exist."""
        return Path(self._get_cell_filename(cell))

    def get_weights_path(self, cell: Cell) -> Path:
        """Return the path at which --save-adapted stores the cell's final weights."""
        path = self.get_cell_path(cell).with_suffix(".safetensors")
        return self.directory / "adapted" / path.parent.name / path.name

    def get_traceback_path(self, cell: Cell) -> Path:
        """Return the path of the text file with the traceback of the cell's failure."""
        return self._get_failure_path(cell).with_suffix(".txt")

    def is_cached(self, cell: Cell) -> bool:
        """Return whether the cell is a cache hit: its file is intact, and its recorded inputs are unchanged."""
        return bool(self.find_cached_keys([cell]))

    def find_cached_keys(self, cells: Iterable[Cell]) -> set[str]:
        """Return the keys of those `cells` for which `is_cached` is true."""
        stored = [(cell.key, run) for cell in cells if (run := self._read_run(cell, verify_rows=True))]
        groups = group_by(stored, lambda pair: id(pair[1].get("inputs"))).values()
        return {key for pairs in groups if not find_changed_inputs(pairs[0][1].get("inputs")) for key, _ in pairs}

    def find_changed_inputs(self, cell: Cell) -> list[str]:
        """Describe each file or library that changed after the cell was stored."""
        return find_changed_inputs(self._read_run(cell).get("inputs"))

    def write_cell(self, cell: Cell, rows: Rows, run: dict[str, Any]) -> None:
        """Store a computed cell with its measurements `run`, and remove the files of its earlier attempts."""
        check_writable(path := self.get_cell_path(cell))
        completion = {"finished": get_timestamp(), "origin": get_store_id(self.directory)}
        cell_file.write_cell(path, cell, rows, run | completion)
        for get_path in self._get_failure_path, self.get_traceback_path, self._get_stale_path, self.get_weights_path:
            get_path(cell).unlink(missing_ok=True)

    def record_failure(self, cell: Cell, reason: str, traceback: str = "", user_traceback: str = "") -> None:
        """Record that computing the cell raised an error. `user_traceback` is the user's part of `traceback`."""
        write_file(self.get_traceback_path(cell), traceback.encode("utf-8", "backslashreplace"))
        details = {"reason": reason, "traceback": traceback, "user_traceback": user_traceback}
        write_record(self._get_failure_path(cell), cell.to_record() | details)

    def read_failure(self, cell: Cell) -> dict[str, Any]:
        """Return what `record_failure` stored, or an empty dictionary."""
        return read_record(self._get_failure_path(cell))

    @pause_garbage_collection()
    def record_request(self, requests: Iterable[Request], cached_keys: Container[str] = ()) -> None:
        """Record the cells that a run requests.

        Args:
            requests: Each cell, with the reason why it is n/a or an empty string.
            cached_keys: The result of `find_cached_keys`. The files of these cells are not read again.
        """
        check_writable(self.directory / "runs" / "run.json")
        requests, failure_keys = list(requests), self._list_failure_keys()
        for cell, _ in requests:
            # A stale file has the name of its replacement, and must not count as that if the run fails or stops.
            run = {} if cell.key in cached_keys else self._read_run(cell)
            if changes := find_changed_inputs(run.get("inputs")):
                write_record(self._get_stale_path(cell), {"finished": run["finished"], "reason": ", ".join(changes)})
            elif cell.key in failure_keys:
                self._get_stale_path(cell).unlink(missing_ok=True)
        store_id = get_store_id(self.directory)
        # The latest record usually has this store's origin, and then the others are not read.
        paths = sorted(self.directory.glob("runs/[!.]*.json"), key=os.path.getmtime)
        origin = read_record(paths[-1]).get("origin", UNKNOWN_ORIGIN) if paths else UNKNOWN_ORIGIN
        if origin["id"] != store_id:
            origin = make_origin((record["origin"] for record in self._read_run_records()), store_id)
        entries = encode_requests(requests)
        path = self.directory / "runs" / f"{hash_json([entries, origin['id']])}.json"
        write_record(path, {"asked": get_timestamp(), "origin": origin, "cells": entries}, RUN_RECORD_VERSION)

    def read_result(self, cell: Cell, skip_reason: str = "", requested_at: str = "") -> Result:
        """Return the stored outcome of one cell, without comparing it with other cells."""
        return self._read_result(cell, skip_reason, {cell.key}, requested_at=requested_at)

    @pause_garbage_collection()
    def read_requested_results(self, requests: Iterable[Request], requested_at: str) -> list[Result]:
        """Return what `read_result` returns for each of `requests`."""
        failure_keys = self._list_failure_keys()
        return [self._read_result(*request, failure_keys, requested_at=requested_at) for request in requests]

    def _read_result(self, cell: Cell, skip_reason: str, failure_keys: Container[str], **fields: Any) -> Result:
        """Return the cell's result with `fields`. Only the cells in `failure_keys` can have files under failures/."""
        if skip_reason:
            return Result(cell, "n/a", reason=skip_reason, **fields)
        filename, has_records = self._get_cell_filename(cell), cell.key in failure_keys
        path, failure = Path(filename), self.read_failure(cell) if has_records else {}
        try:
            outcome = self._read_outcome(filename, cell)
        except DamagedFileError as error:
            if not failure:
                reason = str(error) if path.exists() else "asked for, but not computed"
                return Result(cell, "missing", reason=reason, **fields)
        else:
            stale_record = read_record(self._get_stale_path(cell)) if has_records else {}
            is_stale = stale_record.get("finished") == outcome["run"]["finished"]
            # A stale file, or a damaged file with an intact footer, was recomputed, and that may be what failed.
            if not failure or (not is_stale and self._read_run(cell, verify_rows=True)):
                result = Result(cell, "ok", path=path, run=outcome["run"], metrics=outcome["metrics"], **fields)
                return result.mark_outdated(stale_record["reason"]) if is_stale else result
        return Result(cell, "failed", reason=failure["reason"], **fields)

    @pause_garbage_collection()
    def read_results(self, *, all_versions: bool = False) -> list[Result]:
        """Return the requested cells in request order, as `resolve_versions` marks and selects them."""
        if not (history := self.read_history()):
            raise BenchError(
                f"There are no results in {self.directory}. Compute some with `bench run`, or set --results to another "
                "directory."
            )
        return resolve_versions(history, all_versions=all_versions)

    @pause_garbage_collection()
    def read_history(self) -> list[Result]:
        """Return every version of every cell that a run requested, once per requesting store."""
        if not self.directory.is_dir():
            return []
        records, store_id = self._read_run_records(), get_store_id(self.directory)
        owners = assign_owners([record["origin"] for record in records], store_id)
        # A copied store that has no run in its new directory is local if all its runs come from one store.
        local_owners = {store_id} if store_id in owners or len(set(owners.values())) != 1 else set(owners.values())
        requests = [
            (record["asked"], owners[record["origin"]["id"]], *request)
            for record in records
            for request in decode_requests(record.pop("cells"))
        ]
        for cell, run in self._find_unrecorded_cells({self._get_cell_filename(cell) for _, _, cell, _ in requests}):
            origin_id = run.get("origin", cell.key)
            requests.append((run["finished"], owners.get(origin_id, origin_id), cell, ""))
        requests.sort(key=lambda request: request[0])
        latest_requests = {(request[1], request[2].slot, request[2].key): request for request in requests}
        history, failure_keys, changes_by_inputs = [], self._list_failure_keys(), dict[int, list[str]]()
        for requested_at, owner, cell, skip_reason in latest_requests.values():
            result = self._read_result(
                cell, skip_reason, failure_keys, requested_at=requested_at, owner=owner, is_local=owner in local_owners
            )
            # Only a store in its own directory is next to its cells' input files. Libraries belong to the
            # environment that computes, which need not be the one that reads.
            inputs = result.run.get("inputs") if owner == store_id else None
            if inputs and id(inputs) not in changes_by_inputs:
                changes_by_inputs[id(inputs)] = find_changed_inputs(inputs | {"libraries": {}}, for_report=True)
            changes = changes_by_inputs.get(id(inputs))
            history.append(result.mark_outdated(", ".join(changes)) if changes else result)
        return history

    def _read_run_records(self) -> list[dict[str, Any]]:
        records = filter(None, map(read_record, self.directory.glob("runs/[!.]*.json")))
        return sorted(({"origin": UNKNOWN_ORIGIN} | record for record in records), key=lambda record: record["asked"])

    def _find_unrecorded_cells(self, recorded_filenames: set[str]) -> Iterator[tuple[Cell, dict[str, Any]]]:
        """Yield the cell and the `run` entry of each file that was copied without its run record."""
        filenames = {
            f"{self._cell_directory}/{method}/{name}"
            for method in _list_names(self._cell_directory)
            for name in _list_names(f"{self._cell_directory}/{method}")
            if name.endswith(".parquet") and not name.startswith(".")
        }
        for path in map(Path, sorted(filenames - recorded_filenames)):
            try:
                description = cell_file.read_description(path)
            except DamagedFileError as error:
                print_status(str(error))
            else:
                cell = Cell.from_record(description)
                if self.get_cell_path(cell) == path:  # excludes a file manager's "copy of" files
                    yield cell, description["run"]

    def _get_cell_filename(self, cell: Cell) -> str:
        name = f"{slugify(cell.corruption)}-{cell.severity}-{cell.key}.parquet"
        return f"{self._cell_directory}/{slugify(cell.method)}/{name}"

    def _read_outcome(self, filename: str, cell: Cell, verify_rows: bool = False) -> dict[str, Any]:
        """Read a file's "run" and "metrics". Equal recorded inputs become one object, to be compared only once."""
        outcome = cell_file.read_outcome(filename, cell, verify_rows=verify_rows)
        if (inputs := outcome["run"].get("inputs")) is not None:
            outcome["run"]["inputs"] = self._shared_inputs.setdefault(repr(inputs), inputs)
        return outcome

    def _read_run(self, cell: Cell, verify_rows: bool = False) -> dict[str, Any]:
        try:
            return self._read_outcome(self._get_cell_filename(cell), cell, verify_rows)["run"]
        except DamagedFileError:
            return {}

    def _list_failure_keys(self) -> set[str]:
        return {name.partition(".")[0] for name in _list_names(self.directory / "failures")}

    def _get_failure_path(self, cell: Cell) -> Path:
        return self.directory / "failures" / f"{cell.key}.json"

    def _get_stale_path(self, cell: Cell) -> Path:
        return self.directory / "failures" / f"{cell.key}.stale.json"


def _list_names(directory: str | Path) -> list[str]:
    """Return the names in `directory`, or none if it cannot be listed."""
    with suppress(OSError):
        return os.listdir(directory)  # noqa: PTH208 (a store has too many files to create a Path for each)
    return []
