"""Locate modules without importing them, and tell libraries from the harness and from user code."""

import json
import os
import site
import sys
import sysconfig
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, lru_cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

HARNESS_PACKAGE = __name__.partition(".")[0]
METHODS_PACKAGE = f"{HARNESS_PACKAGE}.methods"
# A larger package, such as a checkout of transformers, is hashed as a whole and never parsed.
MAX_PACKAGE_FILE_COUNT = 400

# In a checkout, the directory of the methods is outside that of the package.
_HARNESS_PREFIXES = tuple(
    f"{Path(directory)}{os.sep}"
    for name in (HARNESS_PACKAGE, METHODS_PACKAGE)
    for directory in getattr(find_spec(name), "submodule_search_locations", ())
)
_SITE_DIRECTORIES = {Path(path) for path in (site.getusersitepackages(), *site.getsitepackages())}
_STDLIB_PREFIX = f"{Path(sysconfig.get_path('stdlib'))}{os.sep}"
_plugin_packages: set[str] = set()


class Origin(Enum):
    """Who wrote a file. Library code counts by its version, and all other code by its source."""

    LIBRARY = auto()
    HARNESS = auto()
    USER = auto()


@dataclass(frozen=True)
class ModuleLocation:
    """A module's file, which a namespace package or built-in module lacks, and the directories of its submodules."""

    file: str | None
    directories: tuple[str, ...]

    @property
    def origin(self) -> Origin:
        """The origin of the module's file or first directory."""
        path = self.file or next((f"{directory}{os.sep}__init__.py" for directory in self.directories), None)
        return classify_file(path) if path else Origin.LIBRARY


def locate_module(name: str) -> ModuleLocation | None:
    """Return the location of the module `name`, or None if it does not exist. Import nothing."""
    if (module := sys.modules.get(name)) is not None:
        namespace = getattr(module, "__dict__", {})
        return ModuleLocation(namespace.get("__file__"), tuple(namespace.get("__path__") or ()))
    parent_name, _, child_name = name.rpartition(".")
    parent = locate_module(parent_name) if parent_name else None
    if not child_name or (parent_name and not (parent and parent.directories)):
        return None
    if parent and parent_name not in sys.modules:  # find_spec would import the parent
        spec = PathFinder.find_spec(child_name, parent.directories)
        directories = [str(path) for base in parent.directories if (path := Path(base, child_name)).is_dir()]
    else:
        spec = find_spec(name)
        directories = list(spec.submodule_search_locations or ()) if spec else []
    return ModuleLocation(spec.origin if spec.has_location else None, tuple(directories)) if spec else None


def classify_module(name: str) -> Origin | None:
    """Return the origin of the module `name`, or None if its top-level package does not exist."""
    package = name.partition(".")[0]
    if package == "__main__":
        return Origin.USER
    if (location := locate_module(package)) is None:
        return None
    is_builtin = package in sys.stdlib_module_names or package.startswith("_cython")
    if not (location.file or location.directories or is_builtin):
        return Origin.USER  # created at run time, as in a notebook
    # The portions of a namespace package can have different origins.
    return (location if location.file else locate_module(name) or location).origin


def register_plugin_package(module_name: str) -> None:
    """Treat the package of `module_name` as user code, even if it was installed from an index."""
    if (package := module_name.partition(".")[0]) not in _plugin_packages:
        _plugin_packages.add(package)
        classify_file.cache_clear()


@lru_cache(maxsize=20_000)
def classify_file(path: str) -> Origin:
    """Return the origin of a file, given its absolute path or the file name of a code object."""
    if path.startswith(_HARNESS_PREFIXES):
        return Origin.HARNESS
    if path.startswith("<"):
        return Origin.LIBRARY if path.startswith(("<frozen", "<eval_with_key", "<decorator")) else Origin.USER
    if path.startswith(_STDLIB_PREFIX) and "-packages" not in path.removeprefix(_STDLIB_PREFIX):
        return Origin.LIBRARY
    if not (top_level_path := find_top_level_path(path)):
        return Origin.USER
    root, package = top_level_path.parent, top_level_path.name.partition(".")[0]
    if package in _plugin_packages:
        return Origin.USER
    is_installed = root in _SITE_DIRECTORIES or package in index_distributions(root)
    if is_installed and package not in _list_source_installs(root):
        return Origin.LIBRARY
    return Origin.LIBRARY if is_large_package(top_level_path) else Origin.USER


def find_top_level_path(path: str) -> Path | None:
    """Return the top-level package or module that contains `path`, or None if no import root contains it."""
    roots = _SITE_DIRECTORIES | {Path(entry) for entry in sys.path}
    candidates = [Path(path), *Path(path).parents]
    packages = [candidate for candidate in candidates[1:] if (candidate / "__init__.py").is_file()]
    # An editable install can map a package that is under no entry of sys.path.
    outermost_package = packages[-1] if packages else None
    return next((candidate for candidate in candidates if candidate.parent in roots), outermost_package)


@cache
def is_large_package(path: Path) -> bool:
    """Return whether `path` is a regular package with more than `MAX_PACKAGE_FILE_COUNT` Python files."""
    return (path / "__init__.py").is_file() and any(islice(path.rglob("*.py"), MAX_PACKAGE_FILE_COUNT, None))


@cache
def _list_source_installs(root: Path) -> set[str]:
    """Return the top-level names under `root` that were installed from a path or a version control URL."""
    packages: set[str] = set()
    for path in root.glob("*.dist-info/direct_url.json"):
        description, installer = json.loads(path.read_bytes()), path.with_name("INSTALLER")
        # conda records the directory in which it built the package.
        is_conda = installer.is_file() and installer.read_bytes().startswith(b"conda")
        if not is_conda and ("vcs_info" in description or description["url"].startswith("file:")):
            packages |= _read_top_level_names(path.parent)
    return packages


@cache
def index_distributions(root: Path) -> dict[str, list[str]]:
    """Map each top-level name under the import root `root` to the distributions that installed it."""
    index: dict[str, list[str]] = {}
    for metadata_directory in sorted(root.glob("*.dist-info")):
        for package in _read_top_level_names(metadata_directory):
            index.setdefault(package, []).append(metadata_directory.name.partition("-")[0].lower())
    return index


def _read_top_level_names(metadata_directory: Path) -> set[str]:
    record = metadata_directory / "RECORD"
    lines = record.read_text("utf-8").splitlines() if record.is_file() else []
    return {entry.partition(".")[0] for entry in {line.partition("/")[0] for line in lines}}
