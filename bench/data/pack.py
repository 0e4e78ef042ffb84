"""The cache file of generated images: a line of JSON, the records, their offsets and a CRC-32."""

import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bench.utils.files import write_atomically

FORMAT_VERSION = 1
OFFSET_DTYPE = np.dtype("<i8")
CHECKSUM_BYTES = 4
CRC32_RESIDUE = 0x2144DF1C  # the CRC-32 of any content followed by its little-endian CRC-32


def write_records(path: Path, description: dict[str, Any], records: Iterable[bytes]) -> None:
    """Write `records` to `path` atomically, with `description` as the JSON header."""

    def iterate_chunks() -> Iterator[bytes]:
        header = json.dumps(description).encode() + b"\n"
        yield header
        offsets = [len(header)]
        for record in records:
            yield record
            offsets.append(offsets[-1] + len(record))
        yield np.array(offsets, OFFSET_DTYPE).tobytes()

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        checksum = 0
        for chunk in iterate_chunks():
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(checksum.to_bytes(CHECKSUM_BYTES, "little"))


def verify_checksum(path: Path) -> bool:
    """Return whether the file at `path` exists and matches its checksum."""
    checksum = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                checksum = zlib.crc32(chunk, checksum)
    except OSError:
        return False
    return checksum == CRC32_RESIDUE


def read_records(path: Path, record_count: int, positions: np.ndarray) -> list[memoryview]:
    """Return the records at `positions` of a file that has `record_count` records.

    The memory map is closed when the returned views are released, so resident memory does not grow.
    """
    content = np.memmap(path, np.uint8, "r").data[:-CHECKSUM_BYTES]
    offsets = np.frombuffer(content[-(record_count + 1) * OFFSET_DTYPE.itemsize :], OFFSET_DTYPE)
    starts, ends = offsets[:-1][positions].tolist(), offsets[1:][positions].tolist()
    return [content[start:end] for start, end in zip(starts, ends, strict=True)]
