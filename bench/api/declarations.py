"""Read the declarations of the built-in methods from their source, because importing them would import torch."""

import ast
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from bench.hashing.origins import METHODS_PACKAGE


@cache
def read_builtin_declarations() -> dict[str, dict[str, Any]]:
    """Map each built-in method's name to its decorator's literal arguments and `parameters`, its defaults by name."""
    declarations = {}
    for file in sorted(files(METHODS_PACKAGE).iterdir(), key=lambda file: file.name):
        module = ast.parse(file.read_bytes() if file.name.endswith(".py") else b"")
        for function in (node for node in module.body if isinstance(node, ast.FunctionDef)):
            for decorator in function.decorator_list:
                if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "bench.method":
                    declarations[ast.literal_eval(decorator.args[0])] = _read_declaration(decorator, function.args)
    return declarations


def _read_default(node: ast.expr) -> Any:
    """Return the value of a literal, and otherwise the expression's source."""
    with suppress(ValueError):
        return ast.literal_eval(node)
    return ast.unparse(node)


def _read_declaration(decorator: ast.Call, arguments: ast.arguments) -> dict[str, Any]:
    defaults = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    declaration: dict[str, Any] = {
        "parameters": {argument.arg: _read_default(node) for argument, node in defaults if node}
    }
    for keyword in decorator.keywords:
        with suppress(ValueError):  # not a literal
            declaration[str(keyword.arg)] = ast.literal_eval(keyword.value)
    return declaration
