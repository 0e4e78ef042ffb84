"""Explicit SIMD for Numba, whose vectorizer gives up on loops over many arrays.

A vector holds `LANES` float32 values, and LLVM maps it to the registers of the CPU. Kernels address memory by a
tensor's `data_ptr` and an index in elements, with no bounds check, so their callers must validate every shape.
Numba's disk cache tracks only the file of a kernel: after editing this one, delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from llvmlite import ir
from numba import njit, typeof, types
from numba.extending import intrinsic, models, overload, register_model
from torch import Tensor

from bench.utils.torch_internals import run_on_intra_op_threads

type Vector = Any
LANES = 16
MIN_ELEMENTS_PER_THREAD = 1 << 16
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _VectorType(types.Type):
    """Numba's type of a vector."""


_VECTOR = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _LLVM_VECTOR)


def _define_intrinsic(signature: Any, emit: Callable[..., Any]) -> Any:
    """Return a Numba function with `signature`, whose LLVM instructions `emit(builder, *arguments)` generates."""
    definition = signature, lambda context, builder, _, arguments: emit(builder, *arguments)
    typers = (lambda _, a: definition, lambda _, a, b: definition, lambda _, a, b, c: definition)
    return intrinsic(typers[len(signature.args) - 1])


def _emit_pointer(builder: Any, address: Any, index: Any, pointee: Any) -> Any:
    element = builder.gep(builder.inttoptr(address, ir.FloatType().as_pointer()), [index])
    return builder.bitcast(element, pointee.as_pointer())


def _emit_load(builder: Any, address: Any, index: Any, pointee: Any = _LLVM_VECTOR) -> Any:
    return builder.load(_emit_pointer(builder, address, index, pointee), align=4)


def _emit_store(builder: Any, address: Any, index: Any, vector: Any) -> Any:
    builder.store(vector, _emit_pointer(builder, address, index, _LLVM_VECTOR), align=4)
    return vector


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(_LLVM_VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), LANES)(None))


def _emit_load_broadcast(builder: Any, address: Any, index: Any) -> Any:
    return _emit_broadcast(builder, _emit_load(builder, address, index, ir.FloatType()))


def _emit_gather(builder: Any, address: Any, index: Any, stride: Any) -> Any:
    vector = _LLVM_VECTOR(None)
    for lane in range(LANES):
        value = _emit_load(builder, address, builder.add(index, builder.mul(stride, index.type(lane))), ir.FloatType())
        vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
    return vector


def _emit_gate(builder: Any, condition: Any, vector: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<=", condition, _LLVM_VECTOR(None)), _LLVM_VECTOR(None), vector)


load = _define_intrinsic(_VECTOR(types.intp, types.intp), _emit_load)
"""`load(address, index)` returns the `LANES` elements from `index`."""
store = _define_intrinsic(_VECTOR(types.intp, types.intp, _VECTOR), _emit_store)
"""`store(address, index, vector)` writes the `LANES` elements from `index`."""
broadcast = _define_intrinsic(_VECTOR(types.float32), _emit_broadcast)
"""`broadcast(value)` returns a vector with `value` in every lane."""
load_broadcast = _define_intrinsic(_VECTOR(types.intp, types.intp), _emit_load_broadcast)
"""`load_broadcast(address, index)` returns a vector with the element `index` in every lane."""
gather = _define_intrinsic(_VECTOR(types.intp, types.intp, types.intp), _emit_gather)
"""`gather(address, index, stride)` returns `LANES` elements from `index` that are `stride` apart."""
gate = _define_intrinsic(_VECTOR(_VECTOR, _VECTOR), _emit_gate)
"""`gate(condition, vector)` returns `vector`, with zeros where `condition` <= 0. Like ReLU, it propagates NaN."""


def _overload_operator(python_operator: Any, instruction: str) -> None:
    # "contract" lets LLVM fuse a product and a sum.
    apply = _define_intrinsic(
        _VECTOR(_VECTOR, _VECTOR), lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")


def compile_inline(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    without_wrappers: Any = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # Python cannot pass vectors
    return njit(function, error_model="numpy", forceinline=True, **without_wrappers)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache the machine code on disk. It runs without the GIL."""
    compiled = njit(function, error_model="numpy", fastmath={"contract"}, nogil=True)
    with suppress(RuntimeError):  # if no cache directory is writable, each process compiles again
        compiled.enable_caching()
    return compiled


def count_threads(images: Tensor) -> int:
    """Return the number of threads among which a kernel divides `images`."""
    return max(1, min(torch.get_num_threads(), images.numel() // MIN_ELEMENTS_PER_THREAD))


def launch_kernel(kernel: Any, thread_count: int, *arguments: Any) -> None:
    """Call `kernel(thread, thread_count, *arguments)` for each thread, with tensors as addresses and None as 0."""
    values = [value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value for value in arguments]
    if not kernel.signatures:  # Compile in the calling thread, which has a stack of the usual size.
        kernel.compile(tuple(map(typeof, (0, thread_count, *values))))
    run_on_intra_op_threads(lambda thread: kernel(thread, thread_count, *values), thread_count)
