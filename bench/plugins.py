"""Load methods from the built-in modules, from installed packages' entry points, and from files that the user names."""

import pkgutil
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from importlib import import_module
from importlib.metadata import EntryPoints, entry_points
from pathlib import Path
from types import ModuleType

from bench import corruptions
from bench.api.composition import find_composed_method
from bench.api.method import METHODS, Method
from bench.hashing.monitor import forget_accesses
from bench.hashing.origins import METHODS_PACKAGE, register_plugin_package
from bench.utils import user_modules
from bench.utils.console import print_status
from bench.utils.errors import BenchError, make_unknown_name_error

ENTRY_POINT_GROUP = "ttabench.plugins"


def load_plugins(files: Iterable[str | Path] = (), *, include_builtin: bool = True) -> None:
    """Fill the method and corruption registries, and unload the files of an earlier call.

    Args:
        files: The user's plugin files, which are executed again on every call.
        built_in: Whether to import the built-in methods, which imports torch.
    """
    user_modules.check_no_plugin_is_executing()
    _unregister_definitions(user_modules.is_user_module)
    forget_accesses(user_modules.unload_modules())
    import_installed_methods(include_builtin=include_builtin)
    for path in dict.fromkeys(Path(file).expanduser().resolve() for file in files):
        load_file(path)


def import_installed_methods(*, include_builtin: bool = True) -> None:
    """Import the plugins of installed packages, and the built-in methods if `include_builtin` is set."""
    if include_builtin:
        for module in pkgutil.iter_modules(import_module(METHODS_PACKAGE).__path__, f"{METHODS_PACKAGE}."):
            import_module(module.name)
    for entry_point in _scan_entry_points(_get_import_path_state()):
        try:
            register_plugin_package(entry_point.module)
            entry_point.load()
        except Exception as error:
            print_status(f"The installed plugin '{entry_point.name}' is left out, as it does not load: {error!r}")


def _get_import_path_state() -> tuple[tuple[Path, int], ...]:
    """Return the existing entries of `sys.path` with their modification times, which an installation changes."""
    return tuple((path.absolute(), path.stat().st_mtime_ns) for path in map(Path, sys.path) if path.exists())


@lru_cache(maxsize=1)
def _scan_entry_points(_import_path_state: object) -> EntryPoints:
    """Read the metadata of every installed distribution, once per state of the import path."""
    return entry_points(group=ENTRY_POINT_GROUP)


def find_method(name: str) -> Method:
    """Return the registered or composed method `name`, or raise a `BenchError` that suggests similar names."""
    if not (method := METHODS.get(name) or find_composed_method(name)):
        raise BenchError(
            f"{make_unknown_name_error('method', name, METHODS)} For a method of your own, add --plugin FILE."
        )
    return method


def load_file(path: str | Path) -> ModuleType:
    """Execute the user's Python file at `path`, replacing its earlier definitions, and return its module."""
    path = Path(path).expanduser().resolve()
    if not path.is_file():
        raise BenchError(f"There is no file {path}. Give the path of a Python file.")
    _unregister_definitions(lambda module_name: module_name == user_modules.get_module_name(path))
    return user_modules.execute_file(path)


def _unregister_definitions(is_unloaded: Callable[[str], bool]) -> None:
    for name in [name for name, method in METHODS.items() if is_unloaded(method.module_name)]:
        del METHODS[name]
    corruptions.unregister_corruptions(is_unloaded)
