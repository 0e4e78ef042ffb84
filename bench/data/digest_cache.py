"""Cache hashes and other properties of file content until the files change."""

import hashlib
import json
import os
import time
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, Self

from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory, hash_json, write_file

# File timestamps are coarse: a file that changed more recently than this could change again and keep them.
MIN_FILE_AGE_SECONDS = 2.0
STAT_BATCH_SIZE = 256


def make_read_error(error: OSError) -> BenchError:
    """Convert the `error` of reading a file to a message for the user."""
    return BenchError(f"Cannot read {error.filename}: {error.strerror}. Restore it, or correct its permissions.")


def hash_file(path: str | Path) -> str:
    """Read the file at `path` and return its SHA-256 in hexadecimal."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise make_read_error(error) from error


def get_file_hash(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, from the cache if the file has not changed."""
    return FileSignature.from_paths([str(path)]).get_or_compute("sha256", lambda: hash_file(path))


@dataclass(frozen=True)
class FileSignature:
    """A hash of the paths, sizes and timestamps of some files. It changes when any of them is modified."""

    stat_hash: str
    last_change_time: float

    @classmethod
    def from_paths(cls, paths: Iterable[str]) -> Self:
        """Compute the signature of the files at `paths` without reading their content."""
        stat_hash, last_change_time = hashlib.sha256(), 0.0
        for batch in batched(paths, STAT_BATCH_SIZE):  # noqa: B911 (the last batch may be shorter)
            try:
                stats = list(map(os.stat, batch))
            except OSError as error:
                raise make_read_error(error) from error
            # The change time detects an edit that restores the modification time.
            change_times = [stat.st_ctime for stat in stats]
            values = change_times + [stat.st_mtime for stat in stats] + [stat.st_size for stat in stats]
            stat_hash.update(array("d", values))
            stat_hash.update(os.fsencode("\0".join(batch)))
            last_change_time = max(last_change_time, *change_times)
        return cls(stat_hash.hexdigest(), last_change_time)

    def get_or_compute(self, key: object, compute: Callable[[], Any]) -> Any:
        """Return the value that is cached for this signature and `key`, calling `compute` on a miss.

        Both `key` and the result of `compute` must be serializable as JSON.
        """
        cache_path = get_cache_directory() / "digests" / f"{hash_json([key, self.stat_hash])}.json"
        with suppress(OSError, ValueError):
            return json.loads(cache_path.read_bytes())
        is_cacheable = time.time() - self.last_change_time > MIN_FILE_AGE_SECONDS
        value = compute()
        if is_cacheable:
            with suppress(BenchError):  # a read-only cache only costs time
                write_file(cache_path, json.dumps(value).encode())
        return value
