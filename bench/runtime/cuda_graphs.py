"""CUDA graphs. Launching the thousand small kernels of a step takes longer than running them."""

import gc
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

from bench.kernels import enable_kernels
from bench.runtime.thread_pool import raise_if_canceled
from bench.utils.fast_paths import CUDA_GRAPHS, get_execution_path
from bench.utils.torch_internals import foreach_copy_, release_capture_pool, tree_map_only

MAX_GRAPHS = 4  # per step; each holds its own activations
MAX_WARMUP_CALLS = 2  # a step may synchronize once, while it initializes

# Torch's allocators may keep a pointer to a graph whose capture did not end.
_aborted_graphs: list[torch.cuda.CUDAGraph] = []


@dataclass
class CapturedStep:
    """A CUDA graph with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any

    def replay(self, inputs: tuple[Tensor, ...]) -> Any:
        """Run the graph on `inputs`, and return copies of its outputs."""
        foreach_copy_(self.inputs, inputs)
        self.graph.replay()
        return tree_map_only(Tensor, lambda output: output.detach().clone(), self.outputs)


def graphed[Step: Callable[..., Any]](step: Step) -> Step:
    """Run `step` as a CUDA graph from its second call with the same shapes. On other devices, call it directly.

    Only tensor operations are replayed, so the step must keep its state in tensors that it updates in place. A step
    that synchronizes with the device (`.item()`, a mask as an index) is detected and runs without a graph. If the
    capture or a kernel fails, the cell restarts on plain PyTorch.

    Args:
        step: A function whose positional arguments are all tensors.

    Returns:
        A function with the same arguments and results.
    """
    captured_steps: dict[Any, CapturedStep] = {}
    warmup_counts = Counter[Any]()
    capturable_signatures: set[Any] = set()

    @wraps(step)
    def call(*inputs: Tensor) -> Any:
        if inputs[0].is_cpu:
            raise_if_canceled()
            with enable_kernels():
                return step(*inputs)
        path = get_execution_path()
        if not (inputs[0].is_cuda and path.allows_fast_paths) or torch.cuda.is_current_stream_capturing():
            return step(*inputs)
        signature = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        if signature in capturable_signatures and (signature in captured_steps or len(captured_steps) < MAX_GRAPHS):
            with path.guard(CUDA_GRAPHS):
                if signature not in captured_steps:
                    captured_steps[signature] = _capture_step(step, inputs)
                return captured_steps[signature].replay(inputs)
        warmup_counts[signature] += 1
        if warmup_counts[signature] > MAX_WARMUP_CALLS:
            return step(*inputs)
        outputs, has_synchronized = _warm_up_step(step, inputs)
        if not has_synchronized:
            capturable_signatures.add(signature)
        return tree_map_only(Tensor, Tensor.detach, outputs)

    return cast(Step, call)


@enable_kernels()
def _warm_up_step(step: Callable[..., Any], inputs: tuple[Tensor, ...]) -> tuple[Any, bool]:
    """Run the step, and return its outputs and whether it synchronized with the device."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            outputs = step(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    return outputs, any("called a synchronizing" in str(warning.message) for warning in caught_warnings)


@enable_kernels()
def _capture_step(step: Callable[..., Any], inputs: tuple[Tensor, ...]) -> CapturedStep:
    """Capture the step without running it. After an error, leave the stream and the generator usable."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    static_inputs = [tensor.clone() for tensor in inputs]
    # Each cell captures on its own stream: graphs that shared one would share cuBLAS's workspace.
    stream = torch.cuda.current_stream()
    if stream == torch.cuda.default_stream():
        stream = torch.cuda.Stream()
    was_gc_enabled = gc.isenabled()
    gc.disable()  # freeing an old graph is forbidden during a capture
    with torch.cuda.stream(stream):
        try:
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            outputs = step(*static_inputs)
            graph.capture_end()
        except BaseException:
            _abort_capture(graph, pool, inputs[0].device)
            raise
        finally:
            if was_gc_enabled:
                gc.enable()
    return CapturedStep(graph, static_inputs, outputs)


def _abort_capture(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """Take the stream, the allocator and the CUDA generator out of capture mode, without hiding the first error."""
    with suppress(RuntimeError):
        if torch.cuda.is_current_stream_capturing():
            graph.capture_end()
            return
    # For an invalidated capture, `capture_end` releases the stream and then raises before it resets the other two.
    _aborted_graphs.append(graph)
    release_capture_pool(device.index, pool)
    with suppress(RuntimeError):  # only a capture that ends normally resets the generator
        reset_graph = torch.cuda.CUDAGraph()
        reset_graph.capture_begin(capture_error_mode="thread_local")
        try:
            torch.zeros(1, device=device)  # an empty graph causes a warning
        finally:
            reset_graph.capture_end()
