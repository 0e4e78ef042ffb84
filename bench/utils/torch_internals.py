"""Every use of a private torch API. Each name is resolved when it is called, so a missing one cannot break an import.

Where a private function is missing, an operation runs through public functions instead, and a query returns the
answer that disables the fast path.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from bench.utils.fast_paths import FOREACH, get_execution_path

type Operand = Sequence[Tensor] | Tensor | float
"""One tensor for each tensor of a list, or a single value for all of them."""


def _find_private(name: str) -> Any:
    """Return the attribute of `torch` with the dotted `name`, or None."""
    return _query_private(lambda: attrgetter(name)(torch), None)


def _query_private(query: Callable[[], Any], default: Any) -> Any:
    """Return `query()`, or `default` if the private API that it reads is missing or has changed."""
    try:
        return query()
    except Exception:
        return default


def _apply_foreach(name: str, tensors: Sequence[Tensor], *operands: Operand, **options: Any) -> Any:
    """Apply the `Tensor` method `name` to each tensor, in one kernel launch where possible."""
    path, function = get_execution_path(), _find_private(f"_foreach_{name}")
    if function is not None and path.allows_fast_paths:
        with path.guard(FOREACH):
            return function(tensors, *operands, **options)
    columns = (operand if isinstance(operand, Sequence) else repeat(operand, len(tensors)) for operand in operands)
    return [getattr(tensor, name)(*row, **options) for tensor, *row in zip(tensors, *columns, strict=True)]


def foreach_add(tensors: Sequence[Tensor], other: Operand) -> Sequence[Tensor]:
    """Return `tensor + other` for each tensor."""
    return _apply_foreach("add", tensors, other)


def foreach_sub(tensors: Sequence[Tensor], other: Operand) -> Sequence[Tensor]:
    """Return `tensor - other` for each tensor."""
    return _apply_foreach("sub", tensors, other)


def foreach_mul(tensors: Sequence[Tensor], other: Operand) -> Sequence[Tensor]:
    """Return `tensor * other` for each tensor."""
    return _apply_foreach("mul", tensors, other)


def foreach_norm(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return the L2 norm of each tensor."""
    return _apply_foreach("norm", tensors)


def foreach_add_(tensors: Sequence[Tensor], others: Sequence[Tensor], *, alpha: float = 1) -> None:
    """Add `alpha * other` to each tensor in place."""
    _apply_foreach("add_", tensors, others, alpha=alpha)


def foreach_div_(tensors: Sequence[Tensor], other: Operand) -> None:
    """Divide each tensor by `other` in place."""
    _apply_foreach("div_", tensors, other)


def foreach_lerp_(tensors: Sequence[Tensor], ends: Sequence[Tensor], weight: float) -> None:
    """Move each tensor toward its end by the fraction `weight`, in place."""
    _apply_foreach("lerp_", tensors, ends, weight)


def foreach_copy_(tensors: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its tensor."""
    _apply_foreach("copy_", tensors, sources)


def tree_map(function: Callable[..., Any], tree: Any, *other_trees: Any) -> Any:
    """Apply `function` to the corresponding leaves of nested tuples, lists and dictionaries of equal structure."""
    if private_tree_map := _find_private("utils._pytree.tree_map"):
        return private_tree_map(function, tree, *other_trees)
    if isinstance(tree, dict):
        return {key: tree_map(function, tree[key], *(other[key] for other in other_trees)) for key in tree}
    if isinstance(tree, tuple | list):
        children = [tree_map(function, *nodes) for nodes in zip(tree, *other_trees, strict=True)]
        return getattr(tree, "_make", type(tree))(children)
    return function(tree, *other_trees)


def tree_map_only(leaf_type: type, function: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `function` to the leaves of `tree` that are instances of `leaf_type`, and keep the others."""
    return tree_map(lambda leaf: function(leaf) if isinstance(leaf, leaf_type) else leaf, tree)


def is_batched_tensor(tensor: Tensor) -> bool:
    """Return whether `vmap` hides a batch dimension of `tensor`."""
    if is_batchedtensor := _find_private("_C._functorch.is_batchedtensor"):
        return is_batchedtensor(tensor)
    return torch.func.debug_unwrap(tensor, recurse=False).dim() > tensor.dim()


def get_active_transforms() -> list[str]:
    """Return the names of the active `torch.func` transforms, such as "Vmap", or ["Unknown"]."""
    return _query_private(
        lambda: [interpreter.key().name for interpreter in torch._C._functorch.get_interpreter_stack() or []],
        ["Unknown"],
    )


def has_active_transform() -> bool:
    """Return whether a `torch.func` transform or forward-mode differentiation may be active."""
    return _query_private(
        lambda: torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0, True
    )


def has_function_mode(ignored_type: type | tuple[()] = ()) -> bool:
    """Return whether a `TorchFunctionMode` may be active, other than an instance of `ignored_type`."""
    return _query_private(
        lambda: any(
            not isinstance(torch._C._get_function_stack_at(index), ignored_type)
            for index in range(torch._C._len_torch_function_stack())
        ),
        True,
    )


def has_dispatch_mode() -> bool:
    """Return whether a `TorchDispatchMode` may be active."""
    return _query_private(lambda: torch._C._len_torch_dispatch_stack() > 0, True)


def has_hooks(module: nn.Module, *kinds: str) -> bool:
    """Return whether `module` may have a hook of one of `kinds`: forward, forward_pre, backward or backward_pre."""
    return any(getattr(module, f"_{kind}_hooks", True) for kind in kinds)


def has_global_hooks() -> bool:
    """Return whether a hook may be registered for all modules."""
    return _query_private(lambda: bool(nn.modules.module._has_any_global_hook()), True)


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dictionary that holds the module's direct parameters. It also accepts plain tensors."""
    return module._parameters


def get_global_default_device() -> torch.device | None:
    """Return the argument of the last `torch.set_default_device`, ignoring any `with torch.device(...)` block."""
    if (state := _find_private("_GLOBAL_DEVICE_CONTEXT")) is None:
        return torch.get_default_device()
    return getattr(getattr(state, "device_context", None), "device", None)


def set_skip_flag(optimizer: torch.optim.Optimizer, should_skip: Tensor) -> None:
    """Make the next `bench.optimizers.descend` skip its update if the Boolean scalar `should_skip` is true."""
    vars(optimizer)["found_inf"] = should_skip.float()  # the flag by which gradient scaling skips a fused step


def pop_skip_flag(optimizer: torch.optim.Optimizer) -> bool:
    """Remove the flag of `set_skip_flag`, which only fused optimizers accept, and return its value."""
    return bool(vars(optimizer).pop("found_inf", False))


def supports_onednn_bf16() -> bool:
    """Return whether oneDNN runs bf16 on this CPU. Unlike the CPU's flags, this respects `ONEDNN_MAX_CPU_ISA`."""
    return _query_private(lambda: torch.ops.mkldnn._is_mkldnn_bf16_supported(), True)


@cache
def _find_openmp_launcher() -> Any:
    """Return the function of torch's OpenMP runtime that starts a parallel region, or None."""
    return _query_private(lambda: ctypes.CDLL(torch._C.__file__).GOMP_parallel, None)


def can_use_intra_op_threads() -> bool:
    """Return whether `run_on_intra_op_threads` can run more than one task."""
    return _find_openmp_launcher() is not None


def run_on_intra_op_threads(task: Callable[[int], None], count: int) -> None:
    """Call `task` with each index below `count`, concurrently on torch's OpenMP threads.

    Those threads spin between operations, so a separate thread pool would compete with them for the cores.
    """
    if count == 1:
        task(0)
        return
    thread_count, errors = torch.get_num_threads(), list[BaseException]()
    pending_indices = [-1] * thread_count + list(range(count))  # -1 ends a thread's loop

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def run_tasks(_: Any) -> None:
        try:
            for index in iter(pending_indices.pop, -1):  # OpenMP may start fewer threads than requested
                task(index)
        except BaseException as error:  # ctypes would print and discard it
            errors.append(error)

    # Request the whole team, because OpenMP ends the threads that a smaller region leaves out.
    _find_openmp_launcher()(run_tasks, None, thread_count, 0)
    if errors:
        raise errors[0]


def release_capture_pool(device_index: int, pool: Any) -> None:
    """Stop routing allocations to the memory pool of a CUDA graph whose `capture_end` failed, and free the pool."""
    with suppress(AttributeError, TypeError, RuntimeError):  # RuntimeError: torch has already done it
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


@contextmanager
def count_flops(formulas: dict[Any, Callable[..., int]]) -> Iterator[Callable[[], int]]:
    """Count the floating-point operations of the convolutions and matrix products in the block.

    `FlopCounterMode` is only the fallback. It registers global module hooks, which would switch off the kernels of the
    cells in other threads, and so change their rounding.

    Args:
        formulas: Replacements for torch's formulas, by operator. Each takes the operator's arguments, with shapes in
            place of tensors.

    Yields:
        A function that returns the count.
    """
    from torch.utils import flop_counter  # imports Triton

    dispatch_mode = _find_private("utils._python_dispatch.TorchDispatchMode")
    public_counter = flop_counter.FlopCounterMode(display=False, custom_mapping=formulas)
    registry = getattr(public_counter, "flop_registry", {})
    if dispatch_mode is None or not registry:
        with public_counter:
            yield public_counter.get_total_flops
        return
    counts: list[int] = []

    class FlopCounter(dispatch_mode):  # type: ignore[misc, valid-type]
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            output = function(*args, **kwargs or {})
            if formula := registry.get(function.overloadpacket):
                counts.append(formula(*args, **kwargs or {}, out_val=output))
            return output

    with FlopCounter():
        yield lambda: sum(counts)
