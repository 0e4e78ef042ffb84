"""Run any method on the output of another method's input transform, under the name `FIRST+SECOND`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import wraps
from typing import TYPE_CHECKING, Any

from bench.api.method import METHODS, Method
from bench.api.parameters import list_arguments
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError

if TYPE_CHECKING:
    from bench.api.stream import Stream

PARAMETER_PREFIX = "input_"
# Any other declaration of the second method may not hold for transformed images, so it is merged or has its default.
_INHERITED_DECLARATIONS = ("module_name", "file", "recipe", "paper", "batch_size", "min_batch_size")


@dataclass(frozen=True, kw_only=True)
class ComposedMethod(Method):
    """The method `second` on transformed images. `first` has only the hyperparameters of its input transform."""

    first: Method
    second: Method

    def split_parameters(self, parameters: Mapping[str, Any]) -> list[tuple[Method, dict[str, Any]]]:
        return [
            (part, {name: parameters[prefix + name] for name in part.parameters if prefix + name in parameters})
            for part, prefix in ((self.first, PARAMETER_PREFIX), (self.second, ""))
        ]

    def prepare_stream(self, stream: Stream, parameters: Mapping[str, Any]) -> None:
        assert self.input_transform is not None
        stream.transform = self.input_transform(stream, **self.split_parameters(parameters)[0][1])

    def compute_code_hash(self) -> str:
        return hash_code(
            compose_methods, self.input_transform, self.second.compute_code_hash(), self.needs, self.one_core
        )


def compose_methods(first: Method, second: Method) -> ComposedMethod:
    """Return the method that runs `second` on the output of the input transform of `first`."""
    assert first.input_transform is not None
    name = f"{first.name}+{second.name}"
    arguments = {argument.name for argument in list_arguments(first.input_transform)}
    first = replace(first, parameters={key: value for key, value in first.parameters.items() if key in arguments})

    def add_prefix[Value](values: Mapping[str, Value]) -> dict[str, Value]:
        return {PARAMETER_PREFIX + key: value for key, value in values.items() if key in first.parameters}

    if shared_names := second.parameters.keys() & add_prefix(first.parameters).keys():
        raise BenchError(f"{name} has two parameters named {min(shared_names)}. Rename that of {second.name}.")

    @wraps(second.adapt)
    def adapt(model: Any, stream: Stream, **parameters: Any) -> Any:
        return second.adapt(model, stream, **{key: parameters[key] for key in parameters.keys() & second.parameters})

    declarations: dict[str, Any] = {
        **{key: getattr(second, key) for key in _INHERITED_DECLARATIONS},
        "name": name,
        "adapt": adapt,
        "parameters": {
            key: replace(parameter, qualified_name=f"{name}.{key}")
            for key, parameter in (second.parameters | add_prefix(first.parameters)).items()
        },
        "needs": tuple(dict.fromkeys(second.needs + first.needs)),
        "tasks": tuple(task for task in second.tasks if task in first.tasks),
        "state": first.state if second.state == "none" or first.state == "online" else second.state,
        "defaults": {
            scope: {**second.defaults.get(scope, {}), **add_prefix(first.defaults.get(scope, {}))}
            for scope in (*second.defaults, *first.defaults)
        },
        "one_core": first.one_core and second.one_core,
        "input_transform": first.input_transform,
    }
    return ComposedMethod(**declarations, first=first, second=second)


def find_composed_method(name: str) -> ComposedMethod | None:
    """Return the composition of two registered methods that `name` denotes, or None if there is none."""
    for first in METHODS.values():
        if first.input_transform and name.startswith(f"{first.name}+"):
            second = METHODS.get(name.removeprefix(f"{first.name}+"))
            if second:
                return compose_methods(first, second)
    return None
