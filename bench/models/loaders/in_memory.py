"""Load a `torch.nn.Module` that the user passes from Python."""

from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from bench.data.base import DatasetMetadata
from bench.hashing.code import hash_code
from bench.models.components import ModelComponents, Normalization
from bench.models.loaders.factory import describe_network, parametrize_weight_norms
from bench.utils.errors import BenchError


@torch.inference_mode(False)
def copy_network(network: nn.Module) -> nn.Module:
    """Return a trainable fp32 copy of `network` on the CPU and in eval mode. `network` is not changed."""
    if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
        network = network.module
    # `deepcopy` rejects a tensor that is part of an autograd graph, such as an activation that a layer has kept.
    attributes = (value for layer in network.modules() for value in vars(layer).values())
    memo = {id(value): value.detach().clone() for value in attributes if isinstance(value, Tensor) and value.grad_fn}
    try:
        copy = deepcopy(network, memo)
    except Exception as error:
        raise BenchError(
            f"copy.deepcopy fails on the {type(network).__name__}: {type(error).__name__}: {error}\n"
            "Methods adapt a copy, so remove the attribute that cannot be copied."
        ) from error
    return parametrize_weight_norms(copy).cpu().float().eval().requires_grad_()


def load_module_components(
    network: nn.Module, name: str, metadata: DatasetMetadata, normalization: Normalization
) -> ModelComponents:
    """Return the components of a copy of `network`, which takes images with `normalization`."""
    network = copy_network(network)
    # No source code describes how this object was built, so all of its attributes are hashed.
    return replace(describe_network(network, name, name, metadata, hash_code(network)), normalization=normalization)
