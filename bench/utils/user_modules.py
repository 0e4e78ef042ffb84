"""Execute users' Python files and the sibling modules that they import. Each run reads them again."""

import ast
import sys
import traceback
from collections.abc import Mapping, Sequence
from importlib import invalidate_caches
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.utils.errors import BenchError
from bench.utils.files import hash_json

_HARNESS_PACKAGE = __name__.partition(".")[0]
_MODULE_PREFIX = "bench_file_"
_plugin_directories: set[Path] = set()
_added_import_paths: set[str] = set()
_sibling_modules: set[str] = set()


class _UncachedLoader(SourceFileLoader):
    """Compiles on every import. Python validates cached bytecode in whole seconds, and would miss a quick edit."""

    def path_stats(self, path: str) -> Mapping[str, Any]:
        raise OSError(path)


class _SiblingFinder:
    """Tracks the modules that user files import from their own directories, at any time during a run."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, _target: Any = None) -> ModuleSpec | None:
        package = name.partition(".")[0]
        if package == _HARNESS_PACKAGE or not any(
            PathFinder.find_spec(package, [str(directory)]) for directory in _plugin_directories
        ):
            return None
        is_user_import = any(
            is_user_module(frame.f_globals.get("__name__", "")) for frame, _ in traceback.walk_stack(sys._getframe())
        )
        if not is_user_import or not (spec := PathFinder.find_spec(name, path)) or not _is_sibling(package, spec):
            return None
        _sibling_modules.add(name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _UncachedLoader(name, spec.loader.path)
        return spec


def get_module_name(path: Path) -> str:
    """Return the name under which the file at `path` is stored in `sys.modules`."""
    return _MODULE_PREFIX + hash_json(str(path))


def is_plugin_module(name: str) -> bool:
    """Return whether the module `name` is a file that the user named."""
    return name.startswith(_MODULE_PREFIX)


def is_user_module(name: str) -> bool:
    """Return whether the module `name` is a file that the user named, or a sibling that such a file imported."""
    return is_plugin_module(name) or name in _sibling_modules


def list_loaded_modules() -> list[str]:
    """Return the names of the user files and siblings that are in `sys.modules`."""
    return list(filter(is_user_module, list(sys.modules)))


def execute_file(path: Path) -> ModuleType:
    """Execute the Python file at the absolute `path` as a new module, which may import its siblings.

    Raises:
        BenchError: If the file raises an exception, or if one of its imports would find a module of another directory.
    """
    _plugin_directories.add(path.parent)
    if (directory := str(path.parent)) not in sys.path:
        # Append it, so that a stray queue.py beside the file cannot break a library.
        sys.path.append(directory)
        _added_import_paths.add(directory)
    if _SiblingFinder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _SiblingFinder)
    invalidate_caches()
    spec = ModuleSpec(get_module_name(path), _UncachedLoader(get_module_name(path), str(path)), origin=str(path))
    spec.has_location = True
    module = module_from_spec(spec)
    sys.modules[module.__name__] = module
    try:
        _check_shadowed_siblings(path, path.parent, {path})
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BenchError:
        raise
    except (Exception, SystemExit) as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f"{path}, line {frames[-1].lineno}" if frames else path
        raise BenchError(f"{location}: {type(error).__name__}: {error}. Fix the file and retry.") from error
    return module


def check_no_plugin_is_executing() -> None:
    """Refuse a run that a plugin starts while it is loaded, because that run would load the plugin again."""
    for frame, line_number in traceback.walk_stack(None):
        if frame.f_code.co_name == "<module>" and is_plugin_module(frame.f_globals.get("__name__", "")):
            raise BenchError(
                f"{frame.f_code.co_filename}, line {line_number}, starts a run while it is read as a plugin. "
                'Put that under `if __name__ == "__main__":`.'
            )


def unload_modules() -> list[str]:
    """Remove all user files and siblings from `sys.modules`, restore `sys.path`, and return the modules' files."""
    modules = [sys.modules.pop(name) for name in list_loaded_modules()]
    sys.path[:] = [directory for directory in sys.path if directory not in _added_import_paths]
    for registry in (_plugin_directories, _added_import_paths, _sibling_modules):
        registry.clear()
    return [file for module in modules if (file := getattr(module, "__file__", None))]


def _is_sibling(package: str, spec: ModuleSpec) -> bool:
    locations = [Path(location).resolve() for location in spec.submodule_search_locations or [spec.origin or ""]]
    roots = [directory / package for directory in _plugin_directories]
    return any(path.is_relative_to(root) or path == root.with_suffix(".py") for path in locations for root in roots)


def _list_imported_packages(file: Path) -> set[str]:
    nodes = list(ast.walk(ast.parse(file.read_bytes(), file)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in names}


def _check_shadowed_siblings(file: Path, directory: Path, visited: set[Path]) -> None:
    """Refuse an `import utils` that would silently give the utils.py of a directory that is earlier in `sys.path`."""
    for name in _list_imported_packages(file) - sys.stdlib_module_names - {_HARNESS_PACKAGE}:
        sibling_spec = PathFinder.find_spec(name, [str(directory)])
        if not sibling_spec or not (sibling_spec.origin or "").endswith(".py"):
            continue
        expected_path, actual_spec = Path(str(sibling_spec.origin)), find_spec(name)
        if expected_path in visited:
            continue
        visited.add(expected_path)
        if actual_spec and actual_spec.origin and Path(actual_spec.origin).resolve() != expected_path.resolve():
            raise BenchError(
                f"{file} imports '{name}', which is {actual_spec.origin} and not {expected_path}. Rename one of them."
            )
        _check_shadowed_siblings(expected_path, directory, visited)
