"""Kernels for the layers that PyTorch runs slowly here: Triton's for NVIDIA GPUs, and Numba's for CPUs.

With one set of weights per image, a convolution becomes a grouped one, which is slow in cuDNN. GroupNorm has no
channels-last kernel and no bf16 one. Normalization, shortcut and ReLU each make a separate pass over memory.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, wraps
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.kernels.deferred_norm import can_defer_norms, materialize_tensors
from bench.kernels.layer_router import LayerRouter
from bench.kernels.mapped_batch_norm import MappedBatchNorm
from bench.utils.fast_paths import NUMBA, TRITON, get_execution_path
from bench.utils.torch_internals import (
    can_use_intra_op_threads,
    has_active_transform,
    has_dispatch_mode,
    has_function_mode,
    has_hooks,
)

BATCH_NORM_TYPES = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm
MAX_NUMBA_THREADS = 32  # each thread takes the GIL once per kernel, so many threads would wait for each other
_KERNELS_ENABLED = ContextVar("kernels_enabled", default=False)


@cache
def supports_triton(device: torch.device) -> bool:
    """Return whether the Triton kernels can be compiled for `device`."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    is_ampere_or_later = is_nvidia and torch.cuda.get_device_capability(device)[0] >= 8
    # Triton builds its launchers with the system's C compiler.
    return is_ampere_or_later and find_spec("triton") is not None and bool(which("gcc") or which("clang"))


@contextmanager
def enable_kernels() -> Iterator[None]:
    """Use the kernels in a graphed step. Launched one by one on a GPU, they cost the host more than they save."""
    token = _KERNELS_ENABLED.set(get_execution_path().allows_fast_paths)
    try:
        yield
    finally:
        _KERNELS_ENABLED.reset(token)


def run_layers(network: nn.Module, inputs: Tensor) -> Any:
    """Return `network(inputs)`, computed with the kernels if they are enabled."""
    if inputs.is_cpu and _KERNELS_ENABLED.get() and not supports_triton(inputs.device) and has_cpu_kernels(network):
        from bench.kernels.cpu_routing import CpuRouter  # imports Numba

        with CpuRouter(defer_norms=can_defer_norms(network)):
            return materialize_tensors(network(inputs))
    with MappedBatchNorm() if _is_mapped_batch_norm(network, inputs) else nullcontext():
        if not (_KERNELS_ENABLED.get() and supports_triton(inputs.device)):
            return network(inputs)
        with get_execution_path().guard(TRITON):
            from bench.kernels.routing import KernelRouter

            with KernelRouter(defer_norms=can_defer_norms(network)):
                return materialize_tensors(network(inputs))


def has_cpu_kernels(network: nn.Module) -> bool:
    """Return whether the Numba kernels may apply to `network`. Routing would slow the attention of other networks."""
    # Transforms and dispatch modes, such as the count of operations, must observe PyTorch's own operations.
    if torch.compiler.is_compiling() or has_active_transform() or has_dispatch_mode():
        return False
    if torch.get_num_threads() > (MAX_NUMBA_THREADS if can_use_intra_op_threads() else 1):
        return False
    return any(isinstance(layer, nn.Conv2d) and layer.in_channels % 16 == 0 for layer in network.modules())


def _is_mapped_batch_norm(network: nn.Module, inputs: Tensor) -> bool:
    """Return whether `network` would call cuDNN's BatchNorm under `vmap`."""
    is_mapped = inputs.is_cuda and has_active_transform()
    return is_mapped and any(isinstance(layer, BATCH_NORM_TYPES) for layer in network.modules())


def apply_norm_relu(norm: nn.Module, images: Tensor) -> Tensor:
    """Return `relu(norm(images))`, in one pass over memory where a kernel applies."""
    if torch.compiler.is_compiling() or not _has_private_output(norm):
        return F.relu(norm(images))
    if not (isinstance(norm, nn.GroupNorm) and can_use_numba(norm, images)):
        return F.relu(norm(images), inplace=True)
    with get_execution_path().guard(NUMBA):
        from bench.kernels.cpu_group_norm import GroupNormReLU

        return GroupNormReLU.apply(images, norm.weight, norm.bias, norm.num_groups, norm.eps)


def _has_private_output(norm: nn.Module) -> bool:
    """Return whether `norm` returns a new tensor that no hook or subclass can observe."""
    return isinstance(norm, nn.BatchNorm2d | nn.GroupNorm) and can_defer_norms(norm)


def can_use_numba(norm: nn.GroupNorm, images: Tensor) -> bool:
    """Return whether the Numba kernel can compute `norm(images)`."""
    if not _KERNELS_ENABLED.get() or torch.get_num_threads() > 1 or not images.is_cpu:
        return False
    # Hooks, modes and transforms must observe PyTorch's own operations.
    if (
        has_hooks(norm, "forward_pre")
        or has_function_mode(LayerRouter)
        or has_dispatch_mode()
        or has_active_transform()
    ):
        return False
    has_dtypes = norm.affine and norm.weight.dtype == torch.float32 and images.dtype in (torch.float32, torch.bfloat16)
    return has_dtypes and images.is_contiguous(memory_format=torch.channels_last)


def guard_triton_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Record the errors of a kernel's `backward` in `ctx.execution_path`, which its `forward` must set.

    On a GPU, autograd calls `backward` in another thread, where the cell's context variables may not be set.
    """

    @wraps(backward)
    def guarded_backward(ctx: Any, gradient: Tensor) -> Any:
        with ctx.execution_path.guard(TRITON):
            if torch.is_grad_enabled():
                raise NotImplementedError("The Triton kernels have first derivatives only, but create_graph is True.")
            return backward(ctx, gradient)

    return guarded_backward
