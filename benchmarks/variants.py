"""Variants of ttabench that lack one kernel or all of them. Each patches the process that times it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench import kernels
from bench.methods.shared import copies
from bench.models import outputs
from bench.runtime.devices import configure_device


def _remove_kernel(function: Callable[..., Tensor], device: torch.device) -> None:
    if device.type == "cuda":
        from bench.kernels.routing import KernelRouter  # imports Triton

        del KernelRouter.handlers[function]
    elif function is F.group_norm:
        kernels.can_use_numba = lambda norm, images: False
    else:
        from bench.kernels.cpu_routing import CpuRouter  # imports Numba

        del CpuRouter.handlers[function]


def _remove_all_kernels(device: torch.device) -> None:
    kernels.supports_triton = lambda device: False  # type: ignore[assignment]
    kernels.has_cpu_kernels = lambda network: False
    kernels.can_use_numba = lambda norm, images: False


def _call_network(network: nn.Module, inputs: Tensor) -> Any:
    return network(inputs)


def _compile_networks(device: torch.device) -> None:
    """Compile each call of a network. A per-image method's whole `vmap` is compiled, as torch requires."""
    _remove_all_kernels(device)
    torch.compiler.config.recompile_limit = 64
    outputs.run_layers = torch.compile(_call_network, dynamic=False)
    copies.vmap = lambda *args, **kwargs: torch.compile(torch.vmap(*args, **kwargs), dynamic=False)


VARIANTS: dict[str, Callable[[torch.device], None]] = {
    "no convolution kernel": partial(_remove_kernel, torch.conv2d),
    "no BatchNorm kernel": partial(_remove_kernel, F.batch_norm),
    "no GroupNorm kernel": partial(_remove_kernel, F.group_norm),
    "no kernels": _remove_all_kernels,
    "torch.compile": _compile_networks,
}


def configure_ttabench_process(device: torch.device, variant: str | None) -> None:
    """Configure this process for `device`, and apply `variant`, if any. CUDA graphs stay on in every variant."""
    configure_device(device)
    if variant is not None:
        VARIANTS[variant](device)
