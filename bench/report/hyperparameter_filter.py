"""Select results by the values of their hyperparameters."""

from typing import Any

from bench.api.parameters import Parameter
from bench.report.formatting import join_names
from bench.store.cell import Cell
from bench.store.store import Result
from bench.utils.errors import BenchError, make_unknown_name_error

DEFAULT_VALUE = "default"  # matches a hyperparameter that was not overridden
_parse_value = Parameter("A --set value", None, Any).parse

type Settings = dict[str, list[Any]]  # the accepted values of each hyperparameter


def get_method_settings(settings: Settings, method_name: str) -> Settings:
    """Return the entries METHOD.NAME of `settings` that belong to `method_name`, by NAME."""
    return {key.rpartition(".")[2]: values for key, values in settings.items() if key.rpartition(".")[0] == method_name}


def has_values(cell: Cell, expected: Settings) -> bool:
    """Return whether each hyperparameter of `cell` that `expected` names has one of the values there."""
    return all(
        cell.parameters.get(name) in (*values, *map(_parse_value, values))
        or (DEFAULT_VALUE in values and name not in cell.overrides)
        for name, values in expected.items()
    )


def filter_by_hyperparameters(results: list[Result], settings: Settings) -> list[Result]:
    """Return the `results` that have the values in `settings`, and all results of the methods that it does not name.

    Raises:
        BenchError: No result has a method, a parameter or a value of `settings`, or their combination.
    """
    for key, values in settings.items():
        method_name, _, name = key.rpartition(".")
        if not (cells := [result.cell for result in results if result.cell.method == method_name]):
            raise make_unknown_name_error("method", method_name, {result.cell.method: None for result in results})
        if name not in (parameter_names := dict.fromkeys(key for cell in cells for key in cell.parameters)):
            raise make_unknown_name_error(f"parameter of {method_name}", name, parameter_names)
        for value in values:
            if not any(has_values(cell, {name: [value]}) for cell in cells):
                stored_values = join_names(str(cell.parameters.get(name)) for cell in cells)
                raise BenchError(f"No selected cell has {key}={value}. Set it to one of: {stored_values}.")
        results = [
            result for result in results if result.cell.method != method_name or has_values(result.cell, {name: values})
        ]
    return results
