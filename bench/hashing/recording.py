"""Turn the observed accesses of a cell's code into the inputs that are stored with the cell."""

import glob
import os
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.hashing import monitor
from bench.hashing.code import get_dependencies, hash_code
from bench.hashing.inputs import (
    UNKNOWN,
    get_file_signature,
    get_library_version,
    hash_file,
    hash_package,
    list_relative_paths,
)
from bench.hashing.monitor import Access, AccessLog, FileAccess
from bench.hashing.origins import (
    Origin,
    classify_module,
    find_top_level_path,
    index_distributions,
    is_large_package,
    locate_module,
)
from bench.hashing.source_graph import Dependencies, SourceGraph
from bench.hashing.syntax import hash_source

_THREAD_LIBRARIES = {"asyncio", "concurrent", "joblib", "multiprocessing", "threading"}


class InputRecording:
    """The inputs of one computation. Create it before the computation starts, and call `collect` afterwards.

    Args:
        code_hashes: The results of `hash_code`, in this process, for all the code that will run.
        parameters: The hyperparameters, whose strings may name files.
    """

    def __init__(self, code_hashes: Iterable[str], parameters: Any = ()) -> None:
        self._start_time, self._code_hashes, self._dependencies = time.time_ns(), list(code_hashes), Dependencies()
        for code_hash in self._code_hashes:
            self._dependencies.update(get_dependencies(code_hash))
        strings = self._dependencies.strings if self._dependencies.owners else set()
        strings |= {("", text) for text in _list_strings(parameters)}
        self._absolute_prefixes = tuple(text for _, text in strings if Path(text).is_absolute() and Path(text).name)
        # A native reader can get a path without a call that is observed, as in `pool.submit(load_file, "a.npz")`.
        self._named_files = {
            os.path.normpath(path.absolute()): FileAccess(
                Access.MENTION, signature, not path.is_absolute(), 0, self._start_time, 0
            )
            for directory, text in strings
            if len(text) <= monitor.MAX_PATH_LENGTH and not text.endswith(".py")
            for path in (Path(text), Path(directory, text))
            if (signature := get_file_signature(str(path)))
        }

    def collect(self) -> dict[str, Any]:
        """Return the JSON form of the inputs, which `find_changed_inputs` compares."""
        inputs: dict[str, dict[str, Any]] = defaultdict(dict)
        module_files = self._follow_dynamic_imports()
        logs = self._list_logs()
        written_paths = {path for log in logs for path in list(log.written_paths)}
        calls_writer = any(log.calls_writer for log in logs)
        for path, access in (entry for log in logs for entry in list(log.files.items())):
            has_read_file = access.access is Access.READ and access.signature
            is_state = has_read_file and access.first_time < self._get_change_time(path)
            if (path in written_paths and not is_state) or (calls_writer and self._is_native_output(path, access)):
                continue
            key = self._format_path(path, is_relative=access.is_relative)
            if inputs["files"].get(key) != UNKNOWN:
                inputs["files"][key] = self._hash_version_read(path, access)
        for log in logs:
            for pattern, (digest, is_relative) in list(log.listings.items()):
                key = self._format_path(pattern, is_relative=is_relative, is_pattern=True)
                inputs["listings"][key] = digest if inputs["listings"].get(key, digest) == digest else UNKNOWN
            inputs["environment"] |= log.environment
            if log.is_incomplete:
                inputs["files"]["one of the many files read before the run"] = UNKNOWN
        for file in module_files:
            source = monitor.read_source(file, is_imported=True)
            inputs["modules"][self._format_path(file)] = hash_source(source) if Path(file).exists() else None
        if any(inputs[kind] for kind in ("files", "listings", "modules")):
            locations = {code_hash: get_dependencies(code_hash).locations for code_hash in self._code_hashes}
            inputs["locations"] = {key: list_relative_paths(paths) for key, paths in locations.items() if paths}
        self._add_libraries(inputs)
        entries = {kind: dict(sorted(values.items())) for kind, values in inputs.items() if values}
        return entries | ({"directory": str(Path.cwd())} if entries.keys() - {"libraries"} else {})

    def _list_logs(self) -> list[AccessLog]:
        uses_threads = self._dependencies.user_libraries & _THREAD_LIBRARIES
        owners = [*self._dependencies.owners, *([monitor.THREAD_OWNER] if uses_threads else [])]
        named_files = {path: access for path, access in self._named_files.items() if monitor.is_input_path(path)}
        return [AccessLog(named_files), *filter(None, map(monitor.access_logs.get, owners))]

    def _follow_dynamic_imports(self) -> set[str]:
        """Add the dependencies of the modules that no hashed statement names, and return their files."""
        hashed_owners, graph = set(self._dependencies.owners), SourceGraph()
        logs = self._list_logs()
        files = {file for log in logs for file in list(log.executed_files)} - hashed_owners
        names = {name for log in logs for name in list(log.imported_modules) if not name.startswith(".")}
        if files:
            modules = list(sys.modules.items())
            names |= {name for name, module in modules if getattr(module, "__dict__", {}).get("__file__") in files}
        for name in names:
            if classify_module(name) is Origin.LIBRARY:
                graph.dependencies.add_library(name, by_user=True)
            graph.add_reference(name)
        graph.compute_digest()
        self._dependencies.update(graph.dependencies)
        return files | {owner for owner in graph.dependencies.owners if isinstance(owner, str)}

    @staticmethod
    def _get_change_time(path: str) -> int:
        return (get_file_signature(path) or (0, 0, 0))[2]

    def _is_native_output(self, path: str, access: FileAccess) -> bool:
        """Return whether a native writer in this computation explains the file's present state."""
        if get_file_signature(path) != access.signature:
            return access.access is not Access.READ or not access.signature or not Path(path).exists()
        return not access.superseded_time and self._get_change_time(path) > self._start_time

    def _hash_version_read(self, path: str, access: FileAccess) -> str | None:
        """Hash the file, unless its present content may differ from what the code read."""
        digest = hash_file(path)
        is_outdated_mention = access.access is Access.MENTION and access.last_time < self._start_time
        is_unchanged = get_file_signature(path) == access.signature and access.superseded_time < self._start_time
        return digest if is_unchanged or is_outdated_mention else UNKNOWN

    def _format_path(self, path: str, *, is_relative: bool = False, is_pattern: bool = False) -> str:
        """Return `path` relative to the working directory if it would move with the project."""
        escape = glob.escape if is_pattern else str
        project_directories = [Path.cwd(), *(Path(location).parent for location in self._dependencies.locations)]
        is_in_project = any(Path(path).is_relative_to(escape(str(directory))) for directory in project_directories)
        if is_relative or (is_in_project and not path.startswith(self._absolute_prefixes)):
            return list_relative_paths([path], escape(str(Path.cwd())))[0]
        return Path(path).as_posix()

    def _add_libraries(self, inputs: dict[str, dict[str, Any]]) -> None:
        for name in self._dependencies.libraries:
            package = name.partition(".")[0]
            is_imported_library = package in sys.modules and package not in sys.stdlib_module_names
            if not is_imported_library or not (location := locate_module(package)):
                continue
            for top_level_path in filter(None, map(find_top_level_path, location.directories or [location.file or ""])):
                distribution_names = index_distributions(top_level_path.parent).get(package, [])
                inputs["libraries"] |= {name: get_library_version(name) for name in distribution_names}
                if not distribution_names and is_large_package(top_level_path):
                    inputs["packages"][self._format_path(str(top_level_path))] = hash_package(str(top_level_path))


def hash_code_and_inputs(code_hash: str, exercise: Callable[[], object]) -> str:
    """Hash code together with the content of the files that it reads, for a key that has no recorded inputs.

    Args:
        code_hash: A result of `hash_code`.
        exercise: Runs the code on sample data. It is called only if the code has a string that may be part of a path.
    """
    recording, dependencies = InputRecording([code_hash]), get_dependencies(code_hash)
    if dependencies.locations or any({".", "/"} & set(text) for _, text in dependencies.strings if " " not in text):
        exercise()
    inputs = recording.collect()
    # The code may pick a file at random from a listing, so all the listed files count.
    listed_files = [path for pattern in inputs.get("listings", ()) for path in glob.glob(pattern, recursive=True)]  # noqa: PTH207
    contents = dict.fromkeys(map(os.path.normpath, listed_files)) | inputs.get("files", {})
    digests = [digest or hash_file(path) for path, digest in sorted(contents.items())]
    digests += [digest for kind in ("modules", "listings", "environment") for digest in inputs.get(kind, {}).values()]
    return hash_code(code_hash, uuid.uuid4().hex if UNKNOWN in digests else digests) if digests else code_hash


def _list_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_strings(item)
