"""Load a user's network from the model spec `FILE.py:factory`."""

import re
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from bench.data.base import DatasetMetadata, Preprocess
from bench.hashing.code import hash_code
from bench.models.components import IDENTITY_NORMALIZATION, MAX_INPUT_SIZE, ModelComponents
from bench.plugins import load_file
from bench.utils.errors import BenchError, make_unknown_name_error

FACTORY_SPEC_PATTERN = re.compile(r"(.+\.py):(\w+)")
# The optional attributes of the returned module, each with its validator and a description of the valid values.
_ATTRIBUTE_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "input_size": (
        lambda value: isinstance(value, int) and 1 <= value <= MAX_INPUT_SIZE,
        f"one side of 1 to {MAX_INPUT_SIZE} pixels",
    ),
    "input_crop": (lambda value: isinstance(value, int | float) and 0.1 <= value <= 1, "a fraction from 0.1 to 1"),
    "input_interpolation": (lambda value: value in ("bilinear", "bicubic"), "'bilinear' or 'bicubic'"),
    "input_channels": (lambda value: value in (1, 3), "1 or 3"),
    "clean_accuracy": (lambda value: isinstance(value, int | float) and 1 < value <= 100, "a percentage, such as 94.8"),
    "class_names": (
        lambda value: isinstance(value, list | tuple) and all(isinstance(name, str) for name in value),
        "a list with the name of each output",
    ),
}


def load_factory_components(path: Path, function_name: str, metadata: DatasetMetadata) -> ModelComponents:
    """Call a user's factory, and validate the network that it returns.

    Args:
        path: The Python file that defines the factory.
        function_name: The factory, which takes no arguments.
        metadata: The dataset, which supplies the default channel count.

    Returns:
        The network on the CPU in fp32, with the preprocessing that its attributes declare.
    """
    spec = f"{path}:{function_name}"
    module = load_file(path)
    factory = getattr(module, function_name, None)
    if not callable(factory):
        defined_names = [
            name for name, value in vars(module).items() if getattr(value, "__module__", 0) == module.__name__
        ]
        raise make_unknown_name_error(f"function in {path}", function_name, defined_names)
    code_hash = hash_code(factory)
    try:
        # Every cell works on a copy, so a network that cannot be copied should fail here.
        network = deepcopy(parametrize_weight_norms(factory()))
    except Exception as error:
        raise BenchError(
            f"{spec} failed: {type(error).__name__}: {error}\n"
            "It is called with no arguments, and must return a module that copy.deepcopy can copy."
        ) from error
    if not isinstance(network, nn.Module):
        raise BenchError(f"{spec} must return a torch.nn.Module, not {type(network).__name__}.")
    return describe_network(network, f"{path.stem}:{function_name}", spec, metadata, code_hash)


def describe_network(
    network: nn.Module, model_name: str, spec: str, metadata: DatasetMetadata, code_hash: str
) -> ModelComponents:
    """Return the components of a user's `network`, with what its attributes declare. Errors call it `spec`."""
    attributes = {name: value for name in _ATTRIBUTE_RULES if (value := getattr(network, name, None)) is not None}
    for name, value in attributes.items():
        is_valid, expected = _ATTRIBUTE_RULES[name]
        if not is_valid(value):
            raise BenchError(f"The {name} of {spec} must be {expected}, not {value!r}.")
    return ModelComponents(
        name=model_name,
        network=network.cpu().float(),
        preprocess=Preprocess(
            attributes.get("input_size"),
            attributes.get("input_crop", 1.0),
            attributes.get("input_interpolation", "bilinear"),
            attributes.get("input_channels", metadata.channels),
        ),
        normalization=IDENTITY_NORMALIZATION,
        classes=tuple(attributes["class_names"]) if "class_names" in attributes else None,
        clean_accuracy=attributes.get("clean_accuracy"),
        code=code_hash,
    )


def parametrize_weight_norms(network: Any) -> Any:
    """Replace each hook of `nn.utils.weight_norm` with the equivalent parametrization, and return `network`.

    The hook caches a weight that is part of an autograd graph, which `deepcopy` rejects.
    """
    for layer in list(network.modules()) if isinstance(network, nn.Module) else ():
        parameters = dict(layer.named_parameters(recurse=False))
        for name in [key.removesuffix("_g") for key in parameters if key.endswith("_g")]:
            try:
                nn.utils.remove_weight_norm(layer, name)
            except ValueError:  # The suffix is a coincidence.
                continue
            magnitude, direction = parameters[f"{name}_g"], parameters[f"{name}_v"]
            dims = (dim for dim, size in enumerate(magnitude.shape) if size == magnitude.numel() == direction.size(dim))
            # To weight_norm, dim=-1 means one norm over the whole tensor.
            parametrization = weight_norm(layer, name, next(dims, -1)).parametrizations[name]
            parametrization.original0, parametrization.original1 = magnitude, direction
    return network
