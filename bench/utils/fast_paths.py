"""Track the fast paths that a computation uses, so that it can restart on plain PyTorch after a failure.

The fast paths are CUDA graphs, Triton and Numba kernels, fused optimizers and torch's private `_foreach` functions.
An error cannot be attributed by its traceback: a faulty kernel may surface much later, in the method's own code.
Therefore any error after the use of a fast path causes one restart, and an error that recurs is the method's own.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import Lock
from typing import Self

import torch

from bench.utils.console import print_status

CUDA_GRAPHS = "cuda-graphs"
TRITON = "triton"
NUMBA = "numba"
FUSED_OPTIMIZER = "fused-optimizer"
FOREACH = "foreach"

_ACTIVE_PATH: ContextVar[ExecutionPath | None] = ContextVar("active_execution_path", default=None)
_REPORT_LOCK = Lock()
_reported_paths: set[str] = set()


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` is an allocation failure on any device. Only CUDA has an exception type for it."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(phrase in str(error) for phrase in phrases)


def summarize_error(error: BaseException) -> str:
    """Return the type and the start of the message of `error`, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@dataclass
class ExecutionPath:
    """The state of one attempt at a cell or a training.

    Attributes:
        allows_fast_paths: False if only plain PyTorch may run. `BENCH_FAST_PATHS=0` makes that the default.
        used_paths: The names of the fast paths that have run.
        failure: The name and the error of the first fast path that raised, even if the method caught the error.
        fallback_reason: The suspected fast paths and the error of the previous attempt, if this one is a restart.
    """

    allows_fast_paths: bool = field(default_factory=lambda: os.environ.get("BENCH_FAST_PATHS") != "0")
    used_paths: set[str] = field(default_factory=set)
    failure: str = ""
    fallback_reason: str = ""

    @property
    def name(self) -> str:
        """The used fast paths joined by "+", or "plain"."""
        return "+".join(sorted(self.used_paths)) or "plain"

    @contextmanager
    def activate(self) -> Iterator[Self]:
        """Make this the path that `get_execution_path` returns, and raise a failure that the block caught."""
        token = _ACTIVE_PATH.set(self)
        try:
            yield self
        finally:
            _ACTIVE_PATH.reset(token)
        self.raise_on_failure()

    @contextmanager
    def guard(self, path_name: str) -> Iterator[None]:
        """Record that the block runs the fast path `path_name`, and record its error, if any."""
        self.used_paths.add(path_name)
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):  # a method may recover from that, with smaller chunks
                self.failure = self.failure or f"{path_name}: {summarize_error(error)}"
                self.allows_fast_paths = False
            raise

    def raise_on_failure(self) -> None:
        """Raise `RuntimeError` if a fast path has failed, because the method's state is then undefined."""
        if self.failure:
            raise RuntimeError(f"A fast path failed. {self.failure}")

    def create_fallback(self, error: BaseException) -> ExecutionPath | None:
        """Return the plain path for a restart after `error`, or None if no fast path can have caused it."""
        if not self.used_paths:
            return None
        return ExecutionPath(False, fallback_reason=self.failure or f"{self.name}: {summarize_error(error)}")

    def to_json(self) -> dict[str, str]:
        """Return the entries for a cell's `run` metadata."""
        fallback = {"fallback_reason": self.fallback_reason} if self.fallback_reason else {}
        return {"execution_path": self.name} | fallback


def report_fallback(reason: str) -> None:
    """Print that a restart succeeded, unless `reason` is empty or this process has reported the same fast path."""
    path_name, _, error_summary = reason.partition(": ")
    with _REPORT_LOCK:
        if reason and path_name not in _reported_paths:
            _reported_paths.add(path_name)
            print_status(
                f"A fast path ({path_name}) failed, so the work was restarted on plain PyTorch, which is slower. "
                f"Run `bench doctor` to check this device. The error was {error_summary}"
            )


def get_execution_path() -> ExecutionPath:
    """Return the active path. Outside a cell or a training, return a new one, whose failures cause no restart."""
    return _ACTIVE_PATH.get() or ExecutionPath()


def release_failed_attempt() -> None:
    """Free the tensors and CUDA graphs that a failed attempt left in reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()


def run_with_fallback[Result](compute: Callable[[], Result]) -> Result:
    """Return `compute()`. If it fails after using a fast path, call it again on plain PyTorch.

    Args:
        compute: A function that builds all of its mutable state itself, so that it can be called twice.
    """
    path = ExecutionPath()
    try:
        with path.activate():
            return compute()
    except Exception as error:
        if (fallback := path.create_fallback(error)) is None:
            raise
    release_failed_attempt()
    with fallback.activate():
        result = compute()
    report_fallback(fallback.fallback_reason)
    return result
