"""A method's hyperparameters: its keyword arguments, with the values that their annotations allow."""

import inspect
import json
import math
import sys
import tomllib
from annotationlib import Format, ForwardRef
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from bench.utils.errors import BenchError, make_unknown_name_error
from bench.utils.files import hash_json


@dataclass(frozen=True)
class Range:
    """The inclusive bounds of a number, for use in `Annotated`."""

    low: float
    high: float = math.inf

    def __str__(self) -> str:
        return f"at least {self.low}" if self.high == math.inf else f"from {self.low} to {self.high}"


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
NonNegative = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

_TYPE_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", NoneType: "none"}
_CONSTANTS = {"none": None, "true": True, "false": False}


@dataclass(frozen=True)
class Parameter:
    """One hyperparameter.

    Attributes:
        qualified_name: Its name in error messages, such as "tent.lr".
        default: The default in the method's signature.
        annotation: Its annotation, or else the type of the default.
    """

    qualified_name: str
    default: Any
    annotation: Any

    def parse(self, raw_value: Any) -> Any:
        """Convert text from the command line, or a value from Python or TOML, to a validated value."""
        alternatives = (
            get_args(self.annotation) if get_origin(self.annotation) in (Union, UnionType) else (self.annotation,)
        )
        if self.default is None or NoneType in alternatives:
            alternatives = (NoneType, *(alternative for alternative in alternatives if alternative is not NoneType))
        for alternative in alternatives[:-1]:
            with suppress(BenchError):
                return self._parse_as(alternative, raw_value)
        return self._parse_as(alternatives[-1], raw_value)

    def describe_values(self) -> str:
        """Describe the values that `parse` accepts, as in "a number, at least 0"."""
        return _describe_annotation(self.annotation)

    def _parse_as(self, annotation: Any, raw_value: Any) -> Any:
        name = self.qualified_name
        if get_origin(annotation) is Annotated:
            value = self._parse_as(get_args(annotation)[0], raw_value)
            for bounds in get_args(annotation)[1:]:
                if isinstance(bounds, Range) and not bounds.low <= value <= bounds.high:
                    raise BenchError(f"{name} must be {bounds}, not {raw_value}.")
            return value
        if get_origin(annotation) is Literal:
            choices = {str(choice): choice for choice in get_args(annotation)}
            for text in (str(raw_value), str(_parse_literal(str(raw_value)))):
                if text in choices:
                    return choices[text]
            raise make_unknown_name_error(f"value of {name}", str(raw_value), choices)
        value = _parse_literal(raw_value) if isinstance(raw_value, str) and annotation is not str else raw_value
        if hasattr(value, "tolist"):  # a NumPy scalar or array
            value = value.tolist()
        is_number = type(value) in (int, float) and (abs(value) <= sys.float_info.max or value == self.default)
        if is_number and (annotation is float or (annotation is int and value % 1 == 0)):
            return annotation(value)
        if (sequence_type := get_origin(annotation) or annotation) in (list, tuple):
            if not isinstance(value, list | tuple):
                raise BenchError(f"{name} must be a list in brackets, such as [1,2], not '{raw_value}'.")
            value = sequence_type(value)
        if annotation in _TYPE_DESCRIPTIONS and (type(value) is not annotation or annotation is float):
            raise BenchError(f"{name} must be {_TYPE_DESCRIPTIONS[annotation]}, not '{raw_value}'.")
        return _require_serializable(name, value)


def _describe_annotation(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        ranges = [str(marker) for marker in arguments if isinstance(marker, Range)]
        return ", ".join([_describe_annotation(arguments[0]), *ranges])
    if origin in (Union, UnionType, Literal):
        return " or ".join(map(str if origin is Literal else _describe_annotation, arguments))
    return "a list" if (origin or annotation) in (list, tuple) else _TYPE_DESCRIPTIONS.get(annotation, "any value")


def _parse_literal(text: str) -> Any:
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    with suppress(tomllib.TOMLDecodeError):
        if isinstance(value := tomllib.loads(f"value = {text}")["value"], list):
            return value
    return text


def _require_serializable(qualified_name: str, value: Any) -> Any:
    with suppress(TypeError, ValueError):
        if hash_json(value) == hash_json(json.loads(json.dumps(value))):
            return value
    raise BenchError(
        f"{qualified_name} is {value!r}, which cannot be stored with the results. "
        "Use a number, text, a Boolean, None or a list of those."
    )


def list_arguments(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the arguments of `function`, whose annotations may use names that only TYPE_CHECKING imports."""
    return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())


def read_parameters(method_name: str, adapt: Callable[..., Any]) -> dict[str, Parameter]:
    """Return the hyperparameters of `adapt` by name: all its arguments after `model` and `stream`.

    Raises:
        BenchError: If the signature lacks those two arguments, or a hyperparameter lacks a serializable default.
    """
    arguments = list_arguments(adapt)
    if len(arguments) < 2 or any(argument.kind is argument.KEYWORD_ONLY for argument in arguments[:2]):
        raise BenchError(f"Method '{method_name}' must start with two arguments: def adapt(model, stream, ...).")
    parameters = {}
    for argument in arguments[2:]:
        name = f"{method_name}.{argument.name}"
        if argument.default is argument.empty:
            raise BenchError(f"{name} has no default. Give every hyperparameter a name and a default.")
        if argument.name == "batch_size":
            raise BenchError(f"{name} is the stream's. Declare it as @bench.method(..., batch_size=N).")
        default = _require_serializable(name, argument.default)
        parameters[argument.name] = Parameter(name, default, _resolve_annotation(adapt, argument))
    return parameters


def _resolve_annotation(adapt: Callable[..., Any], argument: inspect.Parameter) -> Any:
    annotation = argument.annotation
    if annotation is argument.empty:
        # `weight=1` without an annotation does not promise an integer.
        return {int: int | float, NoneType: Any}.get(type(argument.default), type(argument.default))
    if isinstance(annotation, str):  # quoted, or postponed by `from __future__ import annotations`
        annotation = ForwardRef(annotation)
    if isinstance(annotation, ForwardRef):
        with suppress(NameError, AttributeError):
            return annotation.evaluate(globals=getattr(inspect.unwrap(adapt), "__globals__", {}))
        return Any
    return annotation
