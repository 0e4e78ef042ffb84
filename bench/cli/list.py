"""The `bench list` command."""

import inspect
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, get_args

import click

from bench.api.declarations import read_builtin_declarations
from bench.api.learning_rates import DefaultRule
from bench.api.method import METHODS, NEEDS, Method
from bench.cli import flags
from bench.config.overrides import format_parameter_value
from bench.utils.errors import BenchError, make_unknown_name_error

# The function that returns the (name, description) rows of each kind. It is imported on demand.
_ROW_FUNCTIONS = {
    "methods": "bench.cli.list:describe_methods",
    "datasets": "bench.data.catalog:describe",
    "models": "bench.models.catalog:describe",
    "corruptions": "bench.corruptions.registry:describe_corruptions",
    "presets": "bench.presets:describe",
    "recipes": "bench.training.recipes:describe",
}
_RULE_NOTE = "; a rule adjusts this default to the batch size or the network"


@click.command("list")
@click.argument("kind")
@click.argument("name", required=False)
@flags.plugin
def command(kind: str, name: str | None, plugins: tuple[str, ...]) -> None:
    """List the available names, each with a description.

    KIND is methods, datasets, models, corruptions, presets or recipes. `bench list methods NAME` prints the whole help
    of one method.
    """
    from bench.plugins import find_method, load_plugins

    if kind not in _ROW_FUNCTIONS:
        raise make_unknown_name_error("kind", kind, _ROW_FUNCTIONS)
    if name is not None:
        if kind != "methods":
            raise BenchError(f"Only `bench list methods` accepts a name, but got {kind} {name}. Omit the name.")
        load_plugins(plugins)
        click.echo(format_method_help(find_method(name)))
        return
    if kind in ("methods", "corruptions"):
        load_plugins(plugins, include_builtin=False)
    rows = resolve_name(_ROW_FUNCTIONS[kind])()
    width = max(len(name) for name, _ in rows)
    for name, description in rows:
        click.echo(f"{name:{width}}  {description}".rstrip())


def describe_methods() -> list[tuple[str, str]]:
    """Return each method's name with its requirements, paper and default hyperparameters, without importing torch."""
    declarations = read_builtin_declarations() | {
        name: vars(method) | {"parameters": {key: entry.default for key, entry in method.parameters.items()}}
        for name, method in METHODS.items()
    }
    rows = []
    for name, declaration in declarations.items():
        defaults = _format_values(declaration["parameters"])
        rows.append((name, _format_summary(declaration) + f"; parameters: {defaults}" * bool(defaults)))
    return rows


def _format_summary(declaration: dict[str, Any]) -> str:
    needs = " and ".join(NEEDS[need] for need in declaration.get("needs", ()))
    segmentation = "supports segmentation" if "segmentation" in declaration.get("tasks", ()) else None
    return "; ".join(filter(None, [f"needs {needs or 'nothing'}", segmentation, declaration.get("paper")]))


def _format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_parameter_value(value)}" for name, value in values.items())


def format_method_help(method: Method) -> str:
    """Return the declarations, the docstring, the hyperparameters and the scoped defaults of `method`."""
    recipe = method.get_recipe({name: parameter.default for name, parameter in method.parameters.items()})
    declarations = {"state": method.state, "recipe": recipe, "min_batch_size": method.min_batch_size}
    declarations |= {"batch_size": method.batch_size} if method.batch_size else {}
    parameters = [
        f"  {name}={format_parameter_value(parameter.default)}  ({parameter.describe_values()})"
        + _RULE_NOTE * any(isinstance(marker, DefaultRule) for marker in get_args(parameter.annotation))
        for name, parameter in method.parameters.items()
    ]
    scopes = [f"  {scope}: {_format_values(values)}" for scope, values in method.defaults.items()]
    sections = [
        f"{method.name}: {_format_summary(vars(method))}\nDeclares {_format_values(declarations)}",
        inspect.getdoc(method.adapt),
        parameters and "\n".join([f"Hyperparameters, for --set {method.name}.NAME=VALUE:", *parameters]),
        scopes and "\n".join(["Defaults by dataset and protocol:", *scopes]),
    ]
    return "\n\n".join(str(section) for section in sections if section)
