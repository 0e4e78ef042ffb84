"""Observe the source that Python executes, and the files that user code touches.

Importing this module installs the observers for the rest of the process. An audit hook sees each file that Python opens
and each directory that it lists. Native readers and existence tests raise no audit event, so `sys.monitoring` also
reports each call in user code whose first argument is a path.

An observation belongs to the user code on the stack, not to the running cell. It therefore applies to all cells that
use this code, including one that gets the file's content from a cache which an earlier cell filled.
"""

# The observers run for every opened file, so they use os.path on strings.
# ruff: noqa: PTH100, PTH118

import glob
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path, PurePath
from types import CodeType, FrameType
from typing import Any, NamedTuple

from bench.hashing.inputs import FileSignature, get_file_signature, hash_environment_variable, hash_listing
from bench.hashing.origins import Origin, classify_file
from bench.hashing.statements import IMPORT_FUNCTIONS

type Owner = str | tuple[str, int]  # a module's file, or a function's file and first line

THREAD_OWNER = "<thread>"  # owns the reads of threads that run library code only
# This bounds the memory of a script that imports the harness and then reads a dataset of its own.
MAX_ENTRIES_OUTSIDE_RUN = 2000
MAX_PATH_LENGTH = 1024

# sys.monitoring reserves 4 and 3 for no kind of tool. Another library may have taken either.
_TOOL_ID = next(tool_id for tool_id in (4, 3, 5, 2, 1, 0) if sys.monitoring.get_tool(tool_id) is None)
_SYSTEM_PREFIXES = ("/proc/", "/sys/", "/dev/")
# What these read, they read for themselves: modules, metadata, source for tracebacks, and caches of compiled kernels.
# A standard module may be frozen, as linecache is since Python 3.15.
_BOOKKEEPING_CODE = re.compile(
    r"<frozen (importlib|linecache|tempfile|platform)"
    r"|[/\\](importlib[/\\]metadata|_dynamo|_inductor|triton|numba|(linecache|tempfile|platform)\.py)"
)
_PROBE_FUNCTION = re.compile(r"exists|is_?file|is_?dir|^l?stat$|^access$|getsize")
_READER_FUNCTION = re.compile(r"load(?!s)|(?<!th)read|_open$|pretrained|from_?file")
_WRITER_FUNCTION = re.compile(r"save|write|export")


class Access(IntEnum):
    """The evidence that code depends on a path. Weaker evidence never replaces stronger evidence."""

    MENTION = 0
    PROBE = 1
    READ = 2


class FileAccess(NamedTuple):
    """The latest access to a path, with times in nanoseconds since the epoch."""

    access: Access
    signature: FileSignature
    is_relative: bool
    first_time: int
    last_time: int
    superseded_time: int  # when an earlier version of the file was last accessed, or 0


@dataclass
class AccessLog:
    """All that one owner has touched. Paths and patterns are absolute."""

    files: dict[str, FileAccess] = field(default_factory=dict)
    written_paths: set[str] = field(default_factory=set)
    listings: dict[str, tuple[str, bool]] = field(default_factory=dict)  # digest, and whether it was relative
    executed_files: set[str] = field(default_factory=set)
    imported_modules: set[str] = field(default_factory=set)
    environment: dict[str, str | None] = field(default_factory=dict)
    calls_writer: bool = False  # a native writer, such as torch.save, raises no event
    is_incomplete: bool = False


access_logs: dict[Owner, AccessLog] = {}
_executed_sources: dict[str, bytes] = {}


def read_source(file: str, *, is_imported: bool) -> bytes:
    """Return the bytes from which an imported module was compiled, and otherwise the file's current content."""
    if is_imported and file in _executed_sources:
        return _executed_sources[file]
    with suppress(OSError):
        return Path(file).read_bytes()
    return os.urandom(16)  # source that cannot be read must match no stored hash


def forget_accesses(files: Iterable[str]) -> None:
    """Drop the observations of modules that will be executed again, and all knowledge of earlier writes."""
    for owner in (*files, THREAD_OWNER):
        access_logs.pop(owner, None)
    for log in list(access_logs.values()):
        for path in log.written_paths:
            log.files.pop(path, None)
        log.written_paths.clear()


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and all code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def watch_calls(root: CodeType) -> None:
    """Report the calls that `root` and its nested functions make."""
    for code in walk_code(root):
        sys.monitoring.set_local_events(_TOOL_ID, code, sys.monitoring.events.CALL)


def is_input_path(path: str) -> bool:
    """Return whether an absolute path can be an input, as opposed to a part of Python, a library or the harness."""
    return not path.startswith(_SYSTEM_PREFIXES) and not path.endswith(".pyc") and classify_file(path) is Origin.USER


def _find_logs(frame: FrameType | None, *, through_imports: bool = False) -> tuple[list[AccessLog], bool]:
    """Return the logs of the user code between `frame` and the nearest harness frame, and whether there is one."""
    owners: list[Owner] = []
    is_in_run = False
    while frame and not is_in_run:
        code, filename = frame.f_code, frame.f_code.co_filename
        if (origin := classify_file(filename)) is Origin.USER:
            owners += [filename, (filename, code.co_firstlineno)]
        elif not (owners or through_imports or code.co_name == "get_data") and _BOOKKEEPING_CODE.search(filename):
            return [], False
        is_in_run, frame = origin is Origin.HARNESS, frame.f_back
    owners = owners or ([] if is_in_run else [THREAD_OWNER])
    logs = [access_logs.setdefault(owner, AccessLog()) for owner in set(owners)]
    for log in () if is_in_run else logs:
        log.is_incomplete |= len(log.files) + len(log.listings) >= MAX_ENTRIES_OUTSIDE_RUN
    return [log for log in logs if is_in_run or not log.is_incomplete], is_in_run


def _note_access(logs: list[AccessLog], raw_path: str, access: Access) -> None:
    if not logs or not is_input_path(path := os.path.abspath(raw_path)):
        return
    if path.endswith(".py") and access is not Access.PROBE:
        for log in logs if access is Access.READ else ():
            log.executed_files.add(path)
        return
    signature, now, is_relative = get_file_signature(path), time.time_ns(), not Path(raw_path).is_absolute()
    for log in logs:
        previous = log.files.get(path)
        if path in log.written_paths or (previous and previous.access > access):
            continue
        if previous and previous.signature == signature:
            log.files[path] = previous._replace(access=access, last_time=now)
        else:
            superseded_time = previous.last_time if previous and previous.access else 0
            log.files[path] = FileAccess(access, signature, is_relative, now, now, superseded_time)


def _note_write(frame: FrameType, raw_path: str) -> None:
    logs, is_in_run = _find_logs(frame)
    path = os.path.abspath(raw_path)
    for log in logs if is_in_run else ():
        previous = log.files.get(path)
        # A file that was read before it was written carries state from one run to the next, and stays an input.
        if not (previous and previous.access is Access.READ and previous.signature):
            log.written_paths.add(path)


def _note_listing(logs: list[AccessLog], directory: str, pattern: str) -> None:
    if logs and is_input_path(os.path.join(absolute_directory := os.path.abspath(directory), "*")):
        absolute_pattern = os.path.normpath(os.path.join(glob.escape(absolute_directory), pattern))
        entry = hash_listing(absolute_pattern), not Path(directory, pattern).is_absolute()
        for log in logs:
            log.listings[absolute_pattern] = entry


def _handle_open(frame: FrameType, path: Any, _mode: Any, flags: int) -> None:
    if not isinstance(path, int):
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            _note_write(frame, os.fsdecode(path))
        else:
            _note_access(_find_logs(frame)[0], os.fsdecode(path), Access.READ)


def _handle_exec(frame: FrameType, code: Any) -> None:
    file = getattr(code, "co_filename", "<")
    if file.startswith("<") or code.co_name != "<module>" or (origin := classify_file(file)) is Origin.LIBRARY:
        return
    if origin is Origin.USER:
        watch_calls(code)
    if _snapshot_source(file) and origin is Origin.USER:
        for log in _find_logs(frame, through_imports=True)[0]:
            log.executed_files.add(os.path.abspath(file))


def _handle_listing(frame: FrameType, directory: Any) -> None:
    # A glob has an event of its own, and depends only on the names that match it.
    is_glob = frame.f_globals.get("__name__") == "glob" or frame.f_code.co_name == "_scandir"
    if not is_glob and not isinstance(directory, int):
        _note_listing(_find_logs(frame)[0], os.fsdecode(directory or "."), "*")


def _handle_glob(frame: FrameType, directory: Any, pattern: Any) -> None:
    _note_listing(_find_logs(frame)[0], os.fsdecode(directory or "."), os.fsdecode(pattern))


_AUDIT_HANDLERS: dict[str, Any] = {
    "open": _handle_open,
    "exec": _handle_exec,
    "os.listdir": _handle_listing,
    "os.scandir": _handle_listing,
    "glob.glob/2": lambda frame, pattern, _recursive, directory, _descriptor: _handle_glob(frame, directory, pattern),
    "pathlib.Path.glob": _handle_glob,
    "pathlib.Path.rglob": lambda frame, directory, pattern: _handle_glob(frame, directory, f"**/{pattern}"),
    "os.mkdir": lambda frame, path, *_: _note_write(frame, os.fsdecode(path)),
    "os.rename": lambda frame, _source, target, *_: _note_write(frame, os.fsdecode(target)),
    "sqlite3.connect": lambda frame, path: _handle_open(frame, path, None, 0),
}


def _handle_audit_event(event: str, arguments: tuple[Any, ...], handlers: dict[str, Any] = _AUDIT_HANDLERS) -> None:
    if event in handlers:
        # An invalid path must fail in the audited call, with that call's message.
        with suppress(OSError, TypeError, ValueError):
            handlers[event](sys._getframe(1), *arguments)


def _handle_call(_code: CodeType, _offset: int, function: Any, argument: Any) -> Any:
    # Only the types are inspected here, because attribute access on an arbitrary object can run user code.
    name = function.__name__ if type(function).__name__.endswith(("function", "method", "method_descriptor")) else ""
    is_path = issubclass(type(argument), str | PurePath)
    if _WRITER_FUNCTION.search(name) and name not in ("write", "writelines", "write_text", "write_bytes"):
        for log in _find_logs(sys._getframe(1))[0]:
            log.calls_writer = True
        return None
    if not is_path:
        return None if argument is None else sys.monitoring.DISABLE
    if 0 < len(path := str(argument)) <= MAX_PATH_LENGTH and "\n" not in path:
        with suppress(OSError, ValueError):
            _note_call(sys._getframe(1), function, name, path)
    return None


def _note_call(frame: FrameType, function: Any, name: str, path: str) -> None:
    if name in IMPORT_FUNCTIONS:
        for log in _find_logs(frame)[0]:
            log.imported_modules.add(path)
    elif _PROBE_FUNCTION.search(name):
        _note_access(_find_logs(frame)[0], path, Access.PROBE)
    # A user's reader may answer from its cache. If it does read the file, that is observed in turn.
    elif (
        _READER_FUNCTION.search(name)
        and classify_file(getattr(getattr(function, "__code__", None), "co_filename", "<frozen")) is not Origin.USER
    ):
        logs = _find_logs(frame)[0]
        _note_access(logs, path, Access.READ)
        if get_file_signature(path) == ():  # a directory, as in from_pretrained
            _note_listing(logs, path, "**/*")
            for file in Path(path).rglob("*"):
                _note_access(logs, str(file), Access.READ)
    elif get_file_signature(path):
        _note_access(_find_logs(frame)[0], path, Access.MENTION)


def _handle_environment_read(_code: CodeType, _offset: int) -> None:
    frame: FrameType | None = sys._getframe(1)
    name = sys._getframe(1).f_locals["key"]
    while (
        frame
        and frame.f_code.co_name in ("__getitem__", "__contains__", "get", "getenv")
        and frame.f_code.co_filename.startswith("<frozen")
    ):
        frame = frame.f_back
    if frame and isinstance(name, str) and classify_file(frame.f_code.co_filename) is Origin.USER:
        for log in _find_logs(frame)[0]:
            log.environment[name] = hash_environment_variable(name)


def _snapshot_source(file: str) -> bool:
    with suppress(OSError):
        _executed_sources[file] = Path(file).read_bytes()
    return file in _executed_sources


def _install_observers() -> None:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and classify_file(file) is not Origin.LIBRARY:
            _snapshot_source(file)
    events = sys.monitoring.events
    sys.monitoring.use_tool_id(_TOOL_ID, __name__)
    sys.monitoring.register_callback(_TOOL_ID, events.CALL, _handle_call)
    sys.monitoring.register_callback(_TOOL_ID, events.PY_START, _handle_environment_read)
    sys.monitoring.set_local_events(_TOOL_ID, type(os.environ).__getitem__.__code__, events.PY_START)
    sys.addaudithook(_handle_audit_event)


_install_observers()
