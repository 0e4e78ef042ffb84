"""The stored form of a cell's recorded inputs, and their comparison with the current state.

A computed cell stores this JSON object as `run["inputs"]`. Every entry is optional.

    {
        "directory": "/home/ada/project",           the working directory of the run
        "files": {"config.json": DIGEST},           content; null for a file that did not exist
        "modules": {"helper.py": DIGEST},           syntax tree of a module that was imported dynamically
        "listings": {"priors/*.npy": DIGEST},       names that match a glob pattern
        "packages": {"../transformers": DIGEST},    content of a large package outside site-packages
        "libraries": {"numpy": "2.5.4"},            version of an installed distribution
        "environment": {"SHIFT": DIGEST},           value of an environment variable; null if unset
        "locations": {CODE_HASH: ["methods"]},      directories of the modules that find files through `__file__`
    }

Paths are relative to the working directory wherever possible, so that a moved project stays cached.
"""

import glob
import hashlib
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from bench.hashing.syntax import hash_source
from bench.utils.files import DIGEST_LENGTH, hash_text

type Inputs = Mapping[str, Any]
type FileSignature = tuple[int, ...] | None

CODE_HASH_SCHEME = "ast1"
UNKNOWN = "unknown"  # recorded for an input that changed while the cell ran; it matches no digest

# The present counterpart of "locations". It tells apart two copies of one plugin that have different data files.
source_locations: dict[str, set[str]] = {}


def get_hash_scheme(code_hash: str) -> str:
    """Return the scheme that wrote a stored code hash. Hashes of different schemes must not be compared.

    Returns:
        `CODE_HASH_SCHEME` for a current hash, a name such as "py3.11" for a bytecode hash, and "" for an empty hash.
    """
    return code_hash.rpartition("-")[0]


def get_file_signature(path: str) -> FileSignature:
    """Return a value that changes with the file's content: empty for a directory, None for a missing path."""
    try:
        status = os.stat(path)  # noqa: PTH116 (called for every string that user code passes)
    except OSError, ValueError:
        return None
    is_file = stat.S_ISREG(status.st_mode)
    return (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino) if is_file else ()


@lru_cache(maxsize=100_000)
def _hash_content(path: str, signature: FileSignature, is_module: bool) -> str | None:
    if not signature:
        return None if signature is None else "directory"
    try:
        with Path(path).open("rb") as file:
            if is_module:
                return hash_source(file.read())
            return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]
    except OSError:
        return "unreadable"


def hash_file(path: str) -> str | None:
    """Hash a file's content, or return None if it does not exist."""
    return _hash_content(path, get_file_signature(path), False)


def hash_module_file(path: str) -> str | None:
    """Hash a Python file's syntax tree, or return None if it does not exist."""
    return _hash_content(path, get_file_signature(path), True)


def hash_listing(pattern: str) -> str:
    """Hash the names that match a glob pattern, relative to the pattern's fixed prefix."""
    matches = [path for path in glob.glob(pattern, recursive=True) if "__pycache__" not in path]  # noqa: PTH207
    prefix = next((parent for parent in Path(pattern).parents if not glob.has_magic(str(parent))), Path())
    return hash_text(ascii(sorted(Path(os.path.relpath(path, prefix)).as_posix() for path in matches)))


@cache
def hash_package(directory: str) -> str:
    """Hash the Python files of a package, once per process, like the import of that package."""
    paths = sorted(Path(directory).rglob("*.py"))
    return hash_text(ascii([(path.relative_to(directory).as_posix(), hash_file(str(path))) for path in paths]))


@cache
def get_library_version(distribution_name: str) -> str | None:
    """Return the version of an installed distribution, or None if it is not installed."""
    from importlib import metadata

    try:
        return metadata.version(distribution_name)
    except metadata.PackageNotFoundError:
        return None


def hash_environment_variable(name: str) -> str | None:
    """Hash an environment variable's value, or return None if it is unset."""
    return hash_text(ascii(os.environ[name])) if name in os.environ else None


def list_relative_paths(paths: Iterable[str], start: str = os.curdir) -> list[str]:
    """Return `paths` relative to `start`, sorted. A path on another drive stays absolute."""
    drive = Path(start).absolute().drive
    return sorted(
        Path(os.path.relpath(path, start) if Path(path).drive == drive else path).as_posix() for path in paths
    )


PATH_HASHERS: dict[str, Callable[[str], str | None]] = {
    "files": hash_file,
    "modules": hash_module_file,
    "listings": hash_listing,
    "packages": hash_package,
}


def find_changed_inputs(inputs: Inputs | None, *, for_report: bool = False) -> list[str]:
    """Describe each recorded input that differs from its current state.

    Args:
        inputs: A cell's `run["inputs"]`. None, for a cell that recorded nothing, has no changes.
        for_report: Whether the caller only reads results. A report may run in any directory and shell, so it ignores
            environment variables, and uses the run's working directory if the current one has none of the files.

    Returns:
        Descriptions such as "config.json changed" or "numpy 2.5.4 -> 2.5.5". The cell is current if there are none.
    """
    if not inputs:
        return []
    changes = _find_changed_paths(inputs, Path.cwd())
    if changes and for_report:
        relative_paths = [path for kind in ("files", "modules") for path in inputs.get(kind, ())]
        is_project = any(Path(path).is_file() for path in relative_paths if not Path(path).is_absolute())
        if not is_project and (run_directory := Path(inputs.get("directory", ""))).is_dir():
            changes = _find_changed_paths(inputs, run_directory)
    for name, recorded_version in inputs.get("libraries", {}).items():
        if (version := get_library_version(name)) != recorded_version:
            changes.append(f"{name} {recorded_version} -> {version or 'not installed'}")
    for name, recorded_hash in () if for_report else inputs.get("environment", {}).items():
        if hash_environment_variable(name) != recorded_hash:
            changes.append(f"the environment variable {name} changed")
    for code_hash, directories in () if for_report else inputs.get("locations", {}).items():
        if code_hash in source_locations and list_relative_paths(source_locations[code_hash]) != directories:
            changes.append(f"the code that read files beside it is no longer in {', '.join(directories)}")
    return changes


def _find_changed_paths(inputs: Inputs, base_directory: Path) -> list[str]:
    changes = []
    for kind, hash_path in PATH_HASHERS.items():
        prefix = glob.escape(str(base_directory)) if kind == "listings" else base_directory
        for path, recorded_hash in inputs.get(kind, {}).items():
            if (current_hash := hash_path(os.path.normpath(Path(prefix, path)))) != recorded_hash:
                verb = "was removed" if current_hash is None else "was created" if recorded_hash is None else "changed"
                changes.append(f"the list of {path} changed" if kind == "listings" else f"{path} {verb}")
    return changes
