"""The JSON files of a store: the cells that a run requested, and the failures of cells."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.store.cell import Cell
from bench.store.cell_file import FORMAT_VERSION, READ_ERRORS, DamagedFileError, check_format
from bench.utils.console import print_status
from bench.utils.files import hash_json, write_file

# From this version on, an entry of a run record omits the fields that equal those of the preceding entry.
RUN_RECORD_VERSION = 2

type Request = tuple[Cell, str]  # a cell, and the reason why it is n/a or an empty string


def write_record(path: Path, record: dict[str, Any], format_version: int = FORMAT_VERSION) -> None:
    """Write `record` atomically, with its checksum and `format_version`."""
    write_file(path, json.dumps({"format": format_version, "digest": hash_json(record), "record": record}).encode())


def read_record(path: Path) -> dict[str, Any]:
    """Return a JSON record, or an empty dictionary if its file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
        if hash_json(content["record"]) == content["digest"]:
            check_format(content, path, RUN_RECORD_VERSION)
            return content["record"]
    except FileNotFoundError, NotADirectoryError:
        return {}
    except READ_ERRORS:
        pass
    print_status(str(DamagedFileError(path)))
    return {}


def encode_requests(requests: Iterable[Request]) -> list[dict[str, Any]]:
    """Return the entries of a run record."""
    entries: list[dict[str, Any]] = []
    previous: dict[str, Any] = {}
    for cell, skip_reason in requests:
        fields = cell.to_json()
        # Equal dictionaries can differ in JSON, as {"lr": 1} and {"lr": 1.0} do, so only an identical one is omitted.
        changed_fields = {
            name: value
            for name, value in fields.items()
            if value is not previous.get(name) and (type(value) is dict or value != previous.get(name))
        }
        entries.append({"cell": changed_fields, "key": cell.key, "not_applicable": skip_reason})
        previous = fields
    return entries


def decode_requests(entries: list[dict[str, Any]]) -> Iterator[Request]:
    """Yield the requests in the `entries` of a run record of any version."""
    fields: dict[str, Any] = {}
    for entry in entries:
        fields |= entry["cell"]
        yield Cell.from_record(entry | {"cell": fields}), entry["not_applicable"]
