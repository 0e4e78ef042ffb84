"""Serialize syntax trees to a form that is equal on all Python versions."""

import ast

from bench.utils.files import hash_text


def is_inert(node: object) -> bool:
    """Return whether `node` is a statement without effect: a docstring, another bare constant or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def hash_node(root: ast.AST) -> str:
    """Hash a syntax tree without its positions and docstrings.

    Empty fields are omitted, because each Python version adds optional fields to some nodes.
    """
    tokens: list[str] = []
    stack: list[object] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, ast.Constant):
            tokens.append(f"={node.value!a}")
        elif isinstance(node, ast.AST):
            tokens.append(type(node).__name__)
            stack.append(")")
            for field_name in node._fields:
                value = getattr(node, field_name, None)
                if isinstance(value, list):
                    if children := [child for child in value if not is_inert(child)]:
                        stack += ["]", *children, f"{field_name}["]
                elif value:
                    stack += [value, f"{field_name}:"]
        else:
            tokens.append(str(node))
    return hash_text(" ".join(tokens))


def hash_source(source: bytes) -> str:
    """Hash a whole module. Source that does not parse is hashed as bytes."""
    try:
        return hash_node(ast.parse(source))
    except SyntaxError, ValueError:
        return hash_text(source)
