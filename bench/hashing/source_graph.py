"""Collect the top-level statements that a definition depends on, across first-party modules."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.util import resolve_name
from pathlib import Path
from typing import Self

from bench.hashing import monitor
from bench.hashing.origins import HARNESS_PACKAGE, Origin, classify_module, locate_module
from bench.hashing.statements import Import, ParsedModule, Reference, Statement, Summary, get_first_line, parse_module
from bench.utils import console, errors, files, user_modules
from bench.utils.files import hash_text

# These decide where files go, what is printed and what is run, never what a cell computes.
_INFRASTRUCTURE = tuple(
    f"{name}." for name in (console.__name__, errors.__name__, files.__name__, user_modules.__name__, __package__)
)
_COMMANDS = {"run", "adapt", "load", "method", "corruption"}
_NAMESPACE_ACCESSORS = {("globals",), ("eval",), ("exec",), ("sys", "modules")}


@dataclass
class Dependencies:
    """What hashed code refers to besides its source.

    Attributes:
        owners: The user modules (by file) and live functions whose reads are inputs of this code.
        libraries: The libraries that it imports, by module name.
        user_libraries: The top-level names of the libraries that its user code imports.
        strings: Its string literals, each with the directory of its module.
        locations: The directories of the user modules that use `__file__`.
        harness_names: The qualified names of the harness's functions, classes and variables that it uses.
    """

    owners: set[monitor.Owner] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)
    user_libraries: set[str] = field(default_factory=set)
    strings: set[tuple[str, str]] = field(default_factory=set)
    locations: set[str] = field(default_factory=set)
    harness_names: set[str] = field(default_factory=set)

    def update(self, other: Self) -> None:
        """Add all entries of `other`."""
        for name, entries in vars(other).items():
            getattr(self, name).update(entries)

    def add_library(self, module_name: str, *, by_user: bool) -> None:
        """Add a library module that the harness or user code refers to."""
        self.libraries.add(module_name)
        if by_user:
            self.user_libraries.add(module_name.partition(".")[0])


def _is_infrastructure(module_name: str) -> bool:
    """Return whether `module_name` is a harness module that cannot affect a result."""
    return f"{module_name}.".startswith(_INFRASTRUCTURE)


@dataclass(eq=False)
class _Module:
    name: str
    package: str
    is_user: bool
    file: str | None
    parsed: ParsedModule
    selected: set[Statement] = field(default_factory=set)


class SourceGraph:
    """A growing set of statements. Each `add_*` method also adds all that its statements use."""

    def __init__(self) -> None:
        self.dependencies = Dependencies()
        self._modules: dict[str, _Module | None] = {}
        self._visited: set[tuple[str, Reference]] = set()
        self._tokens: set[str] = set()
        self._pending: list[Callable[[], None]] = []
        self._discovers_subclasses = False

    def add_definition(self, module_name: str, line_number: int) -> None:
        """Add the statement of `module_name` that contains `line_number`."""
        if module := self._load(module_name):
            for statement in module.parsed.statements:
                if get_first_line(statement.node) <= line_number <= (statement.node.end_lineno or 0):
                    self._select(module, statement)

    def add_reference(self, module_name: str, reference: Reference = ()) -> None:
        """Add the statements that define `reference` in `module_name`, or the whole module if it is empty."""
        if (module_name, reference) in self._visited:
            return
        self._visited.add((module_name, reference))
        if module_name == HARNESS_PACKAGE and (not reference or reference[0] in _COMMANDS):
            return
        if not (module := self._load(module_name)):
            return
        if not reference or reference[0] == "__dict__":
            for statement in module.parsed.statements:
                self._select(module, statement)
            for name in module.parsed.bindings:
                self._resolve(module, (name,))
        else:
            self._resolve(module, reference)
            if locate_module(submodule_name := f"{module_name}.{reference[0]}"):
                self._schedule(submodule_name, reference[1:])
            elif module.is_user and reference[0] not in module.parsed.bindings:
                self._resolve(module, ("__getattr__",))

    def add_imports(self, summary: Summary, package: str, *, by_user: bool = True) -> None:
        """Add what the code of `summary` takes from the modules that it imports itself."""
        for entry in summary.imports:
            if by_user:
                self._execute_import(entry, package)
            uses = [reference[1:] for reference in summary.references if reference[0] == entry.variable]
            for attributes in uses if entry.variable else [()]:
                self._follow_import(entry, package, attributes, by_user=by_user)

    def add_patches(self, module_name: str) -> None:
        """Add the statements of `module_name` that assign to an attribute of something that it imports."""
        if module := self._read(module_name):
            imported_names = {entry.variable for statement in module.parsed.statements for entry in statement.imports}
            if any(statement.assigned_objects & imported_names for statement in module.parsed.statements):
                self._load(module_name)

    def compute_digest(self) -> str:
        """Complete the set of statements and hash it. The names of plugin files do not count."""
        while self._pending:
            self._pending.pop()()
            if not self._pending and self._discovers_subclasses:
                self._select_subclasses()
        entries = [
            ("" if user_modules.is_plugin_module(name) else name, module.parsed.hash_statements(module.selected))
            for name, module in self._modules.items()
            if module and module.selected
        ]
        return hash_text(ascii([sorted(entries), sorted(self._tokens)]))

    def list_harness_variables(self) -> Iterator[tuple[str, str, Statement]]:
        """Yield the module name, variable name and binding statement of each harness variable in the graph."""
        for module in filter(None, self._modules.values()):
            for statement in () if module.is_user else module.selected:
                yield from ((module.name, name, statement) for name in statement.names)

    def _schedule(self, module_name: str, reference: Reference) -> None:
        self._pending.append(partial(self.add_reference, module_name, reference))

    def _read(self, name: str) -> _Module | None:
        origin = classify_module(name)
        if origin in (None, Origin.LIBRARY) or _is_infrastructure(name) or not (location := locate_module(name)):
            return None
        source = monitor.read_source(location.file, is_imported=name in sys.modules) if location.file else b""
        if (parsed := parse_module(source)) is None:  # a compiled extension, or a syntax error that fails the cell
            self._tokens.add(hash_text(source))
            return None
        package = name if location.directories else name.rpartition(".")[0]
        return _Module(name, package, origin is Origin.USER, location.file, parsed)

    def _load(self, name: str) -> _Module | None:
        """Return a first-party module, and on first use add the statements that act when it is imported."""
        if name in self._modules:
            return self._modules[name]
        module = self._modules[name] = self._read(name)
        if module is None:
            return None
        if module.is_user and module.file:
            self.dependencies.owners.add(module.file)
        if module.is_user and (parent_name := name.rpartition(".")[0]):
            self._load(parent_name)
        for statement in module.parsed.statements:
            if statement.may_have_effect if module.is_user else not statement.is_declaration:
                self._select(module, statement)
            for entry in statement.imports if module.is_user else ():
                self._pending.append(partial(self._execute_import, entry, module.package))
        return module

    def _select(self, module: _Module, statement: Statement) -> None:
        if statement not in module.selected:
            module.selected.add(statement)
            self._pending.append(partial(self._expand, module, statement))

    def _select_subclasses(self) -> None:
        for module in self._modules.values():
            for statement in module.parsed.statements if module and module.is_user else ():
                if module and getattr(statement.node, "bases", None):
                    self._select(module, statement)

    def _expand(self, module: _Module, statement: Statement) -> None:
        summary = statement.summary
        self.add_imports(summary, module.package, by_user=module.is_user)
        # The harness never evaluates its annotations, but a user's validation library may.
        references = summary.references | summary.annotation_references if module.is_user else summary.references
        for reference in references:
            self._resolve(module, reference)
        if module.is_user and module.file:
            directory = str(Path(module.file).parent)
            self.dependencies.strings |= {(directory, string) for string in summary.strings}
            self._discovers_subclasses |= summary.discovers_subclasses
            if any("__file__" in reference for reference in references):
                self.dependencies.locations.add(directory)
            if any(reference[:2] in _NAMESPACE_ACCESSORS for reference in references):
                self._schedule(module.name, ())

    def _resolve(self, module: _Module, reference: Reference) -> None:
        name, attributes = reference[0], reference[1:]
        for statement in module.parsed.bindings.get(name, ()):
            self._select(module, statement)
            for entry in statement.imports:
                if entry.variable == name:
                    self._follow_import(entry, module.package, attributes, by_user=module.is_user)
        for statement in module.parsed.bindings.get("*", ()):
            self._select(module, statement)
            for entry in statement.imports:
                if entry.variable == "*" and name != "*":
                    module_entry = entry._replace(value=(entry.module,))
                    self._follow_import(module_entry, module.package, reference, by_user=module.is_user)

    def _execute_import(self, entry: Import, package: str) -> None:
        """Add the effects of a user's import, even if nothing uses the imported name."""
        if classify_module(name := _resolve_name(entry.module, package)) is Origin.USER:
            self._load(name)
            if entry.value[1:] and locate_module(submodule_name := f"{name}.{entry.value[1]}"):
                self._load(submodule_name)

    def _follow_import(self, entry: Import, package: str, attributes: Reference, *, by_user: bool) -> None:
        name, imported_name = _resolve_name(entry.value[0], package), _resolve_name(entry.module, package)
        origin = classify_module(imported_name)
        if origin is Origin.LIBRARY:
            self.dependencies.add_library(imported_name, by_user=by_user)
        elif origin is None:
            if by_user:  # the code may behave differently once an optional library is installed
                self._tokens.add(f"missing {name}")
        elif reference := (*entry.value[1:], *attributes):
            self._schedule(name, reference)
        else:  # the module itself is passed on
            self._schedule(name, ())
            self._schedule(imported_name, ())


def _resolve_name(name: str, package: str) -> str:
    """Return an absolute module name, or "" for an invalid relative import, which is left to fail in the cell."""
    with suppress(ImportError):
        return resolve_name(name, package)
    return ""
