"""Resolve a method's hyperparameters, batch size and epochs from its defaults and the user's options."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import nn

from bench.api.learning_rates import DefaultContext
from bench.api.method import Method
from bench.config.sweep_config import SweepConfig
from bench.data.base import LARGE_IMAGE_SIZE, DatasetMetadata
from bench.hashing.origins import METHODS_PACKAGE
from bench.plugins import find_method
from bench.schema.constants import DATASET_NAMES
from bench.schema.stream_spec import parse_stream
from bench.utils.errors import BenchError, make_unknown_name_error

DEFAULT_EPOCHS = 5
SMALL_IMAGE_BATCH_SIZE, LARGE_IMAGE_BATCH_SIZE = 200, 64  # as in Wang et al. 2021
SEGMENTATION_BATCH_SIZE = 16  # as in Tomar et al. 2023


@dataclass(frozen=True, eq=False)
class MethodConfig:
    """A method's name with all its settings resolved."""

    name: str
    parameters: dict[str, Any]  # every hyperparameter
    overrides: dict[str, Any]  # the values from --set that differ from the defaults
    dataset_defaults: dict[str, Any]  # the defaults that differ from those in the method's signature
    batch_size: int
    epochs: int  # unscored passes


def build_parameter_grids(config: SweepConfig) -> list[tuple[Method, list[dict[str, Any]]]]:
    """Return each method of the sweep with every combination of the values that --set gives it."""
    methods = {name: find_method(name) for name in config.methods}
    axes: dict[str, dict[str, list[Any]]] = {name: {} for name in methods}
    for key, values in config.set.items():
        name, _, parameter = key.rpartition(".")
        if not name:
            raise BenchError(f"The setting '{key}' names no method. Write it as METHOD.{key}.")
        if name not in methods:
            raise BenchError(
                f"--set {key} names a method that is not in --methods. "
                f"{make_unknown_name_error('method', name, methods)}"
            )
        axes[name][parameter] = [methods[name].parse_parameter(parameter, value) for value in values]
    return [
        (methods[name], [dict(zip(method_axes, values, strict=True)) for values in product(*method_axes.values())])
        for name, method_axes in axes.items()
    ]


def expand_method_configs(
    method: Method,
    settings: dict[str, Any],
    config: SweepConfig,
    metadata: DatasetMetadata,
    network: nn.Module,
    image_size: int,
    protocol: str,
    stream: str,
) -> Iterator[MethodConfig]:
    """Yield the method's configuration at each batch size.

    Args:
        method: The registered method.
        settings: One combination of the values from --set.
        config: The sweep, whose batch sizes and epochs override the method's.
        metadata: The dataset's metadata, which selects the defaults.
        network: The source network, on which a default learning rate may depend.
        image_size: The edge length of the model's input in pixels, which selects the defaults.
        protocol: The protocol, which selects the defaults.
        stream: The stream. Its sliding window, if it has one, determines the batch size.
    """
    scopes, shared_batch_size, batch_size = [metadata.family], SMALL_IMAGE_BATCH_SIZE, method.batch_size
    if metadata.family != "folder":  # the name of a user's directory selects nothing
        scopes += [name for name in DATASET_NAMES if re.fullmatch(rf"{name}([-:].*)?", metadata.name)]
    if metadata.task == "segmentation":
        scopes, shared_batch_size = [metadata.task, *scopes], SEGMENTATION_BATCH_SIZE
        if "classification" in method.tasks:
            batch_size = None  # the batch size for classification would not fit in memory
    elif image_size > LARGE_IMAGE_SIZE:
        scopes, shared_batch_size = ["large", *scopes], LARGE_IMAGE_BATCH_SIZE
    scopes += [protocol, *[f"{scope} {protocol}" for scope in scopes]]
    scoped_defaults = method.get_defaults(scopes)
    batch_size = scoped_defaults.pop("batch_size", batch_size)
    # The batch size changes an online method's results. A built-in one declares its authors', which differ by paper.
    is_builtin_online = method.state == "online" and method.module_name.startswith(f"{METHODS_PACKAGE}.")
    if batch_size is None or (is_builtin_online and not config.paper_batch_sizes):
        batch_size = max(metadata.batch_size or shared_batch_size, method.min_batch_size)
    epochs = DEFAULT_EPOCHS if "epochs" in method.parameters else scoped_defaults.pop("epochs", DEFAULT_EPOCHS)
    epochs = (config.epochs or epochs) if protocol == "multi-pass" else 0
    window_size = parse_stream(stream).window_size
    for size in [window_size] if window_size else config.batch_size or [batch_size]:
        defaults = method.resolve_defaults(DefaultContext(scopes, size, network))
        overrides = {name: value for name, value in sorted(settings.items()) if value != defaults[name]}
        dataset_defaults = {
            name: value
            for name, value in defaults.items()
            if value != method.parameters[name].default and name not in overrides
        }
        yield MethodConfig(method.name, defaults | overrides, overrides, dataset_defaults, size, epochs)
