"""Split a module into top-level statements, and summarize what each one binds and uses."""

import ast
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from bench.hashing.syntax import hash_node, is_inert

type Reference = tuple[str, ...]  # a variable and the attributes taken from it, such as ("torch", "nn", "Linear")

IMPORT_FUNCTIONS = ("import_module", "__import__")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_REGISTERING_DECORATORS = {"method", "corruption"}
# Any other decorator may add its function to a registry, from which code takes it without naming it.
_PURE_DECORATORS = {
    *("cache", "contextmanager", "dataclass", "lru_cache", "total_ordering", "wraps"),
    *("autocast", "compile", "enable_grad", "graphed", "inference_mode", "jit", "njit", "no_grad", "script"),
}


class Import(NamedTuple):
    """One imported name."""

    variable: str  # "*" for a star import, and "" for a call of `import_module` with a literal
    module: str  # with leading dots if relative
    value: Reference  # the variable's value, as a module and an optional member


@dataclass(frozen=True)
class Summary:
    """The hash of a syntax tree, and all that it takes from outside."""

    digest: str
    references: frozenset[Reference]
    annotation_references: frozenset[Reference]
    imports: tuple[Import, ...]
    strings: frozenset[str]
    discovers_subclasses: bool


def summarize_node(root: ast.AST) -> Summary:
    """Return the summary of a statement or a function."""
    references: dict[bool, set[Reference]] = {False: set(), True: set()}
    imports: list[Import] = []
    strings, discovers_subclasses = set(), False
    stack = [(root, False)]
    while stack:
        node, is_annotation = stack.pop()
        attributes: list[str] = []
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        discovers_subclasses |= "__subclasses__" in attributes or getattr(node, "name", "") == "__init_subclass__"
        match node:
            case ast.Name(id=name):
                references[is_annotation].add((name, *attributes))
                continue
            case ast.Constant(value=value):
                strings.add(value if isinstance(value, str) else "")
                continue
            case ast.Import() | ast.ImportFrom():
                imports += list_imports(node)
            case ast.Call(args=[ast.Constant(value=str(name)), *_]) if _get_callee(node) in IMPORT_FUNCTIONS:
                imports.append(Import("", name, (name,)))
            case ast.keyword(arg="metaclass"):
                discovers_subclasses = True
        for field_name, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST) and not is_inert(child):
                    stack.append((child, is_annotation or field_name in ("annotation", "returns")))
    in_code, in_annotations = frozenset(references[False]), frozenset(references[True])
    return Summary(hash_node(root), in_code, in_annotations, tuple(imports), frozenset(strings), discovers_subclasses)


def list_imports(node: ast.Import | ast.ImportFrom) -> Iterator[Import]:
    """Yield one entry per name of an import statement, lazy or not."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            yield Import(alias.asname or alias.name, module, (module, alias.name))
        else:
            package = alias.name.partition(".")[0]
            yield Import(alias.asname or package, alias.name, (alias.name if alias.asname else package,))


def get_first_line(node: ast.stmt | ast.expr) -> int:
    """Return the first line of `node`, including its decorators."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _get_callee(node: ast.expr) -> str:
    function = node.func if isinstance(node, ast.Call) else node
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _walk_module_scope(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from _walk_module_scope(child)


class Statement:
    """A top-level statement.

    Attributes:
        names: The module variables that it binds.
        imports: The imports that it executes when the module is imported.
        is_declaration: Whether it is an import, a definition or an assignment to plain names.
        may_have_effect: Whether it may do more than bind its names.
        assigned_objects: The variables on whose attributes it assigns, as in `torch.nn.Module.scale = 2`.
    """

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.names: set[str] = set()
        self.imports: list[Import] = []
        self.assigned_objects: set[str] = set()
        has_call = mutates = False
        for child in _walk_module_scope(node):
            match child:
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self.names.add(child.name)
                case ast.Name(ctx=ast.Store()):
                    self.names.add(child.id)
                case ast.Import() | ast.ImportFrom():
                    self.imports += list_imports(child)
                case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                    mutates = True
                    self.assigned_objects.add(ast.unparse(child).partition(".")[0])
                case ast.Call():
                    has_call = True
                    if _get_callee(child) == "setattr" and child.args:
                        self.assigned_objects.add(ast.unparse(child.args[0]).partition(".")[0])
        self.names |= {entry.variable for entry in self.imports}
        self.is_import = isinstance(node, ast.Import | ast.ImportFrom)
        is_assignment = isinstance(node, ast.Assign | ast.AnnAssign | ast.TypeAlias) and not mutates
        self.is_declaration = self.is_import or is_assignment or isinstance(node, _DEFINITIONS)
        decorators = set(map(_get_callee, getattr(node, "decorator_list", ())))
        may_register = bool(decorators - _PURE_DECORATORS) and not decorators & _REGISTERING_DECORATORS
        self.may_have_effect = has_call or may_register or not self.is_declaration

    @cached_property
    def summary(self) -> Summary:
        """The statement's summary, which is computed only if the statement counts."""
        return summarize_node(self.node)


class ParsedModule:
    """A module's top-level statements in order, and the statements that bind each name."""

    def __init__(self, tree: ast.Module) -> None:
        self.statements = [Statement(node) for node in _flatten(tree.body)]
        self.bindings: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in statement.names:
                self.bindings.setdefault(name, []).append(statement)

    def hash_statements(self, selected: set[Statement]) -> list[str]:
        """Return the digests of `selected` in source order. Functions and imports that can move freely are sorted."""

        def get_position(index: int, statement: Statement) -> int:
            is_hoistable = statement.is_import or isinstance(statement.node, ast.FunctionDef)
            is_unique = all(len(self.bindings[name]) == 1 for name in statement.names)
            return -1 if is_hoistable and is_unique and not statement.may_have_effect else index

        entries = [(index, entry) for index, entry in enumerate(self.statements) if entry in selected]
        ordered = sorted((get_position(index, entry), entry.summary.digest) for index, entry in entries)
        return [digest for _, digest in ordered]


@lru_cache(maxsize=2000)
def parse_module(source: bytes) -> ParsedModule | None:
    """Parse `source`, or return None if it is not valid Python."""
    try:
        return ParsedModule(ast.parse(source))
    except SyntaxError, ValueError:
        return None


def _flatten(nodes: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield one statement per imported name, and omit docstrings and the block that runs only in a script."""
    for node in nodes:
        condition = ast.unparse(node.test) if isinstance(node, ast.If) else ""
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                single_import = copy(node)
                single_import.names = [alias]
                yield single_import
        elif isinstance(node, ast.If) and condition == "__name__ == '__main__'":
            yield from _flatten(node.orelse)
        elif isinstance(node, ast.If) and condition.rpartition(".")[2] == "TYPE_CHECKING":
            # A package that imports its members on first use declares them in this block.
            yield from _flatten(node.body + node.orelse)
        elif not is_inert(node):
            yield node
