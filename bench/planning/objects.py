"""Replace the modules, datasets and functions in the arguments of `bench.run` with specs."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Dataset

from bench.api.method import METHODS, Method, resolve_function
from bench.data.in_memory import MemoryDataset
from bench.models.loaders.in_memory import copy_network
from bench.utils.errors import BenchError

MODULE_PREFIX, DATASET_PREFIX = "module:", "dataset:"


def extract_objects(options: dict[str, Any], source_data: Dataset | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return `options` with a spec or a name for each Python object, and the value of `SweepConfig.objects`.

    Args:
        options: The keyword arguments of `bench.run`.
        source_data: The training images of the torch datasets in `options`.
    """
    options, objects = dict(options), dict[str, Any]()
    if not isinstance(source_data, Dataset | None):
        raise BenchError(f"source_data must be a torch Dataset, but got a {type(source_data).__name__}.")

    def replace_objects(option: str, object_type: type, prefix: str, load: Callable[[str, Any], Any]) -> None:
        if not isinstance(raw_value := options.get(option), object_type | DataLoader | Mapping | list | tuple):
            return
        options[option] = []
        for name, value in _list_entries(raw_value):
            if isinstance(value, DataLoader):
                raise BenchError(f"{option} got a DataLoader, but a sweep forms its own batches. Pass loader.dataset.")
            if isinstance(value, object_type):
                spec = _create_spec(prefix, name or type(value).__name__, objects)
                objects[spec], value = load(spec.removeprefix(prefix), value), spec
            elif name:
                raise BenchError(f"{option}['{name}'] must be a {object_type.__name__}, but got {value!r:.60}.")
            options[option].append(value)

    replace_objects("models", nn.Module, MODULE_PREFIX, lambda _, network: copy_network(network))
    replace_objects("datasets", Dataset, DATASET_PREFIX, lambda name, data: MemoryDataset(name, data, source_data))
    if source_data is not None and not any(spec.startswith(DATASET_PREFIX) for spec in objects):
        raise BenchError(
            "source_data is the training set of a torch Dataset. Pass one as datasets, or omit source_data."
        )
    if callable(methods := options.get("methods")) or isinstance(methods, list | tuple):
        options["methods"] = _register_functions([methods] if callable(methods) else methods)
    return options, objects


def get_object(objects: Mapping[str, Any], spec: str) -> Any:
    """Return the module or the dataset that `spec` stands for, or None if it is an ordinary spec."""
    if spec.startswith((MODULE_PREFIX, DATASET_PREFIX)) and spec not in objects:
        raise BenchError(f"{spec} stands for a Python object. Pass that object to bench.run.")
    return objects.get(spec)


def _list_entries(raw_value: Any) -> list[tuple[str | None, Any]]:
    if isinstance(raw_value, Mapping):
        return [(str(name), value) for name, value in raw_value.items()]
    return [(None, value) for value in (raw_value if isinstance(raw_value, list | tuple) else [raw_value])]


def _create_spec(prefix: str, name: str, objects: Mapping[str, Any]) -> str:
    if not re.fullmatch(r"[^,:=]+", name):
        raise BenchError(f"The name '{name}' contains a comma, a colon or an equals sign. Choose another name.")
    candidates = (f"{prefix}{name}{f'-{number}' * (number > 1)}" for number in range(1, len(objects) + 2))
    return next(spec for spec in candidates if spec not in objects)


def _register_functions(values: list[Any] | tuple[Any, ...]) -> list[Any]:
    """Register the method of each function in `values`, and return `values` with its name instead."""
    methods, names = dict[str, Method](), []
    for value in values:
        if callable(value):
            method = resolve_function(value)
            if methods.setdefault(method.name, method).adapt is not method.adapt:
                raise BenchError(f"methods has two different functions named '{method.name}'. Rename one of them.")
            value = method.name
        names.append(value)
    METHODS.update(methods)
    return names
