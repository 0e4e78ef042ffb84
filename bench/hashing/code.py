"""Hash the code that functions and classes would run, for cache keys.

Definitions in the harness and in plugin files count by their source, because those modules hold nothing that their
source and recorded inputs do not explain. A notebook or script can assign any variable at any time, so its functions
count by their source and by the current values of the variables that they use. Libraries count by name.
"""

import ast
import copyreg
import hashlib
import inspect
import os
import re
import sys
import types
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property
from pathlib import Path, PurePath
from types import FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

from bench.hashing import monitor
from bench.hashing.functions import list_variable_uses, summarize_function
from bench.hashing.inputs import CODE_HASH_SCHEME, source_locations
from bench.hashing.origins import Origin, classify_file, classify_module
from bench.hashing.source_graph import Dependencies, SourceGraph
from bench.hashing.statements import Reference
from bench.utils import user_modules
from bench.utils.files import hash_text

MAX_VALUE_COUNT = 2_000_000  # beyond this, the code counts as unknown

_LAZY_IMPORT_TYPE = getattr(types, "LazyImportType", None)
_SCALAR_TYPES = {type(None), bool, int, float, complex, range, type(...)}
# Objects of these packages change as they are used, and cannot affect a result.
_BOOKKEEPING_PACKAGES = ("logging", "threading", "_thread", "concurrent", "_io", "weakref", "tqdm", "rich")
_COMPILER_MODULES = ("torch._dynamo", "torch._library", "triton", "numba")
_COMPILED_ATTRIBUTES = ("_orig_mod", "fn", "py_func", "value", "_init_fn", "_backward_fn", "_setup_context_fn")
_PATCHABLE_MODULES = ("torch", "torch.nn", "torch.nn.functional", "torch.nn.init", "torch.optim")

_dependencies: dict[str, Dependencies] = {}


def hash_code(*roots: Any, include_patches: bool = False) -> str:
    """Hash `roots` and all the code that they use. Comments, docstrings, paths and unused definitions do not count.

    Args:
        *roots: Functions, classes and values. A result of this function stands for the code that it was computed from.
        include_patches: Whether to add the changes that any loaded user code has made to libraries.

    Returns:
        A hash that starts with `CODE_HASH_SCHEME`. Code that cannot be identified gives a new hash on every call.
    """
    graph = SourceGraph()
    if include_patches:
        roots += tuple(_find_patched_functions())
        for module_name in user_modules.list_loaded_modules():
            graph.add_patches(module_name)
    hasher = _ValueHasher(graph)
    digests = hasher.hash_value(roots) + graph.compute_digest()
    if patches := sorted(_find_harness_patches(graph), key=lambda patch: patch[0]):
        digests += hasher.hash_value(tuple(patches)) + graph.compute_digest()
    code_hash = f"{CODE_HASH_SCHEME}-{hash_text(digests)}"
    graph.dependencies.harness_names |= {f"{module}.{name}" for module, name, _ in graph.list_harness_variables()}
    _dependencies[code_hash], source_locations[code_hash] = graph.dependencies, graph.dependencies.locations
    return code_hash


def get_dependencies(code_hash: str) -> Dependencies:
    """Return the dependencies of the code that this process last gave `code_hash`, which are empty for other hashes."""
    return _dependencies.get(code_hash, Dependencies())


def _find_patched_functions() -> Iterator[tuple[str, str, FunctionType]]:
    """Yield the user functions that were assigned to torch's main modules or to their classes."""
    for module_name in filter(sys.modules.__contains__, _PATCHABLE_MODULES):
        members = vars(sys.modules[module_name])
        classes = {name: vars(value) for name, value in members.items() if issubclass(type(value), type)}
        for owner_name, namespace in [(module_name, members), *sorted(classes.items())]:
            for name, value in namespace.items():
                if _is_user_function(value):
                    yield owner_name, name, value


def _find_harness_patches(graph: SourceGraph) -> Iterator[tuple[str, Any]]:
    """Yield the functions and constants that user code has replaced in the harness code of `graph`."""
    for module_name, name, statement in graph.list_harness_variables():
        namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        value, literal = namespace.get(name), getattr(statement.node, "value", None)
        is_constant = name.isupper() and name in namespace and isinstance(literal, ast.Constant)
        if _is_user_function(value) or (is_constant and value != getattr(literal, "value", None)):
            yield f"{module_name}.{name}", value
        for member_name, member in vars(value).items() if isinstance(statement.node, ast.ClassDef) and value else ():
            if _is_user_function(member):
                yield f"{module_name}.{name}.{member_name}", member


def _is_user_function(value: Any) -> bool:
    if type(value) is not FunctionType or classify_file(value.__code__.co_filename) is not Origin.USER:
        return False
    # Generated functions, such as those of a dataclass, have no file but belong to the module that they run in.
    module_name = value.__globals__.get("__name__") or ""
    return classify_module(module_name) is Origin.USER or user_modules.is_plugin_module(module_name)


class _ValueHasher:
    """Hashes live values, and hands the definitions of the harness and of plugin files to a `SourceGraph`."""

    def __init__(self, graph: SourceGraph, visited: Mapping[int, tuple[int, Any]] | None = None) -> None:
        self._graph, self._dependencies, self._visited = graph, graph.dependencies, dict(visited or {})

    def hash_value(self, root: Any) -> str:
        hasher, stack = hashlib.sha256(), [root]
        for _ in range(MAX_VALUE_COUNT):
            if not stack:
                return hasher.hexdigest()
            value = _resolve_lazy_import(stack.pop())
            if type(value) in _SCALAR_TYPES:
                hasher.update(f"{value!a};".encode())
            elif type(value) is str:
                hasher.update(f"{self._describe_string(value)!a};".encode())
            elif type(value) in (bytes, memoryview):
                hasher.update(b"b" + hashlib.sha256(value).digest())
            elif type(value) is tuple:
                hasher.update(b"(%d" % len(value))
                stack += reversed(value)
            elif id(value) in self._visited:
                hasher.update(b"@%d;" % self._visited[id(value)][0])
            else:
                self._visited[id(value)] = len(self._visited), value  # the reference keeps the id from being reused
                stack.append(self._decompose(value))
        return uuid.uuid4().hex

    def _describe_string(self, text: str) -> str:
        """Return `text`, or for a path in the working directory a form that is the same after a move."""
        if text in _dependencies:
            self._dependencies.update(_dependencies[text])
        elif text.startswith(("/", "\\")) or text[1:3] == ":\\":
            text = text.replace(f"{Path.cwd()}{os.sep}", f".{os.sep}", 1) if text != str(Path.cwd()) else "."
        self._dependencies.strings.add(("", text))
        return text

    def _decompose(self, value: Any) -> tuple[Any, ...]:
        """Return the values that decide how `value` behaves."""
        if isinstance(value, ModuleType):
            return self._decompose_module(value)
        if type(value) is FunctionType:
            return self._decompose_function(value)
        if isinstance(value, type):
            return self._decompose_class(value)
        if _is_library(_get_module_name(type(value))) and (name := _find_library_name(value)):
            return type(value), name
        return type(value), *self._decompose_instance(value)

    def _decompose_module(self, module: ModuleType) -> tuple[Any, ...]:
        if _is_library(module.__name__):
            self._dependencies.add_library(module.__name__, by_user=True)
        elif _has_trusted_source(vars(module)):
            self._graph.add_reference(module.__name__)
        else:
            return _list_members(vars(module))
        return (module.__name__,)

    def _decompose_class(self, cls: type) -> tuple[Any, ...]:
        module_name, top_level_name = _get_module_name(cls), cls.__qualname__.partition(".")[0]
        if _is_library(module_name):
            self._dependencies.add_library(module_name, by_user=False)
            return module_name, cls.__qualname__
        namespace = getattr(sys.modules.get(module_name), "__dict__", {})
        if _has_trusted_source(namespace) and top_level_name in namespace:
            self._graph.add_reference(module_name, (top_level_name,))
            return (cls.__qualname__,)
        return type(cls), cls.__name__, cls.__bases__, _list_members(vars(cls))

    def _decompose_function(self, function: FunctionType) -> tuple[Any, ...]:
        code, module_name = function.__code__, function.__globals__.get("__name__") or ""
        closure = dict(_read_closure(function))
        if _is_library(module_name):
            self._dependencies.add_library(module_name, by_user=False)
            exported = getattr(sys.modules.get(function.__module__), function.__name__, None)
            if exported is function and _is_library(function.__module__):
                return function.__module__, function.__name__
            # A library's wrapper, such as that of torch.no_grad, holds its settings and the wrapped function.
            wrapped = getattr(function, "__wrapped__", None)
            settings = () if module_name.startswith(_COMPILER_MODULES) else tuple(closure.items())
            return code.co_qualname, wrapped, settings
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        if _has_trusted_source(function.__globals__) and code.co_filename == function.__globals__.get("__file__"):
            self._graph.add_definition(module_name, code.co_firstlineno)
            is_nested = "<" in code.co_qualname
            return (code.co_qualname, tuple(closure.items()), defaults) if is_nested else (code.co_qualname,)
        return defaults, _list_members(vars(function)), *self._decompose_live_function(function, closure)

    def _decompose_live_function(self, function: FunctionType, closure: dict[str, Any]) -> Iterator[Any]:
        code, namespace = function.__code__, function.__globals__
        summary = summarize_function(code)
        monitor.watch_calls(code)
        self._graph.add_imports(summary, namespace.get("__package__") or "")
        self._dependencies.owners |= {(code.co_filename, nested.co_firstlineno) for nested in monitor.walk_code(code)}
        directory = str(Path(namespace.get("__file__") or "").parent)
        self._dependencies.strings |= {(directory, text) for text in summary.strings}
        yield summary.digest
        for is_global, (name, *attributes) in sorted(set(list_variable_uses(code))):
            scope = namespace if is_global else closure
            if is_global and name in ("globals", "eval", "exec"):
                yield _list_members(namespace)
            elif name in scope and name != "__name__":
                yield name, self._get_member(_resolve_lazy_import(scope[name]), tuple(attributes))

    def _get_member(self, value: Any, attributes: Reference) -> Any:
        """Return the member of a first-party module that a function takes, so that unused members do not count."""
        while attributes and isinstance(value, ModuleType) and not _is_library(value.__name__):
            if _has_trusted_source(vars(value)):
                self._graph.add_reference(value.__name__, attributes)
                return value.__name__
            value, attributes = getattr(value, attributes[0], None), attributes[1:]
        return value

    def _decompose_instance(self, value: Any) -> tuple[Any, ...]:
        module_name = _get_module_name(type(value))
        attributes = _list_members(vars(value)) if hasattr(value, "__dict__") else None
        match value:
            case set() | frozenset():
                return tuple(sorted(_ValueHasher(self._graph, self._visited).hash_value(item) for item in value))
            case dict() | MappingProxyType():
                factory_state = getattr(type(value), "default_factory", None) and _reduce(value)
                return tuple(value.items()), factory_state, attributes
            case Enum():
                return value.name, value.value
            case PurePath():
                return (str(value),)
            case MethodType():
                return value.__func__, value.__self__
            case property():
                return value.fget, value.fset
            case cached_property():
                return (value.func,)
        if module_name.partition(".")[0] in _BOOKKEEPING_PACKAGES:
            return ()
        if module_name.startswith(_COMPILER_MODULES):
            return tuple(getattr(value, name, None) for name in _COMPILED_ATTRIBUTES)
        if (torch := sys.modules.get("torch")) and (contents := _decompose_torch_object(torch, value)):
            return contents
        if _is_library(module_name) and inspect.getattr_static(value, "__wrapped__", None):
            return (value.__wrapped__,)
        return _reduce(value) or (uuid.uuid4().hex if attributes is None else attributes,)


def _is_library(module_name: str | None) -> bool:
    return bool(module_name) and classify_module(module_name or "") is Origin.LIBRARY


def _has_trusted_source(namespace: Mapping[str, Any]) -> bool:
    """Return whether a module belongs to the harness, or was executed from its file for this run."""
    name = namespace.get("__name__") or ""
    is_current = getattr(sys.modules.get(name), "__dict__", None) is namespace
    return is_current and (user_modules.is_user_module(name) or classify_module(name) is Origin.HARNESS)


def _resolve_lazy_import(value: Any) -> Any:
    """Return the object behind a `lazy import` of Python 3.15. One that fails is left to fail in the cell."""
    if type(value) is _LAZY_IMPORT_TYPE:
        with suppress(Exception):
            return value.resolve()
    return value


def _get_module_name(cls: type) -> str:
    # Cython's own types have a descriptor in place of a module name.
    return cls.__module__ if isinstance(cls.__module__, str) else "builtins"


def _read_closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet assigned
            yield name, cell.cell_contents


def _list_members(namespace: Mapping[Any, Any]) -> tuple[tuple[str, Any], ...]:
    """Return the entries of `vars(...)` without the docstring, file, line number and caches of Python and torch."""
    return tuple(
        (name, value)
        for name, value in sorted(namespace.items(), key=lambda entry: str(entry[0]))
        if not str(name).startswith(("_abc_", "__annotate", "__dynamo_disable"))
        and (callable(value) or isinstance(value, classmethod) or not str(name).endswith("__"))
    )


def _find_library_name(value: Any) -> str:
    """Return the name of an object that a library owns, such as os.environ or the generator behind random.choice."""
    if not (module := sys.modules.get(_get_module_name(type(value)))) or module.__name__ == "builtins":
        return ""
    return min((name for name, member in list(vars(module).items()) if member is value), default="")


def _decompose_torch_object(torch: Any, value: Any) -> tuple[Any, ...]:
    """Handle the objects that `_reduce` cannot: tensors hold addresses, and operators fill caches as they are used."""
    if type(value).__name__ in ("OpOverloadPacket", "OpOverload"):
        return (str(value),)
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().to_dense().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return str(value.dtype), tuple(value.shape), value.requires_grad, flat.view(torch.uint8).numpy().data
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        graph = re.sub(r"#.*|__torch__[\w.]*", "", str(value.inlined_graph))  # without file and module names
        return graph, value.state_dict() if isinstance(value, torch.nn.Module) else None
    return ()


def _reduce(value: Any) -> tuple[Any, ...]:
    """Return the state that `copy` would keep, which includes slots and fields of C types, or () if there is none."""
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        return ()
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced)
