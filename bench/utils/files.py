"""Default directories, atomic writes, file locks, and hashes and slugs for file names."""

import hashlib
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import platformdirs

from bench.utils.console import print_status
from bench.utils.errors import BenchError

DIGEST_LENGTH = 20
_SORTED_ENCODER = json.JSONEncoder(sort_keys=True)


def get_cache_directory() -> Path:
    """Return the directory for trained models and generated data: `BENCH_CACHE` or the platform's default."""
    return Path(os.environ.get("BENCH_CACHE") or platformdirs.user_cache_dir("ttabench")).expanduser()


def get_data_directory(override: str | Path | None = None) -> Path:
    """Return the directory for datasets: `override`, `BENCH_DATA` or the platform's default, in that order."""
    return Path(override or os.environ.get("BENCH_DATA") or platformdirs.user_data_dir("ttabench")).expanduser()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception."""
    # Readers of the directory ignore dot files, so they never open the partial file of a killed process.
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
    except OSError as error:
        raise BenchError(
            f"Cannot write {path}: {error.strerror or error}. Free disk space or choose a writable directory, "
            "then repeat the command; completed work is reused."
        ) from error


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def check_writable(path: Path) -> None:
    """Create the parent directory of `path`, and raise `BenchError` if a file cannot be written at `path`."""
    if path.is_dir():
        raise BenchError(f"{path} is a directory. Specify a file path.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise BenchError(f"Cannot write in {path.parent}: {error.strerror}. Choose a writable directory.") from error


@contextmanager
def lock_file(path: Path, owner_description: str) -> Iterator[None]:
    """Hold an inter-process lock for `path`. The operating system releases it if the process is killed.

    Args:
        path: The protected file. The lock file has the same path with the suffix `.lock`.
        owner_description: Completes the message "Waiting for ...", printed if another process holds the lock.
    """
    from filelock import FileLock, Timeout

    check_writable(path)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        print_status(f"Waiting for {owner_description}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def hash_text(text: str | bytes) -> str:
    """Return the first `DIGEST_LENGTH` hexadecimal digits of the SHA-256 of `text`."""
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:DIGEST_LENGTH]


def hash_json(value: Any) -> str:
    """Return `hash_text` of `value` as JSON with sorted keys."""
    return hash_text(_SORTED_ENCODER.encode(value))


@lru_cache(maxsize=1024)
def slugify(text: str) -> str:
    """Convert `text` to a portable file name component. Different texts can collide, so combine it with a hash."""
    component = re.sub(r"[^A-Za-z0-9+_-]+", "-", text).strip("-_")[:40] or "x"
    is_windows_device = re.fullmatch(r"aux|con|nul|prn|(com|lpt)\d", component, re.IGNORECASE)
    return component + "_" if is_windows_device else component
