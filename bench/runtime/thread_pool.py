"""Run tasks that are too small for intra-op parallelism concurrently instead, each on one CPU thread."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from threading import Event

import torch

from bench.runtime.global_state import GlobalStateGuard

MAX_CORES = 8  # the tasks hold the GIL for over a tenth of their time
_CANCEL_EVENT = ContextVar[Event | None]("cancel_event", default=None)


class _Canceled(BaseException):
    """Not an `Exception`, so that no method or cell handles it as its own failure."""


def get_usable_core_count() -> int:
    """Return the number of single-threaded tasks to run concurrently."""
    return min(torch.get_num_threads(), MAX_CORES)


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Limit torch to one thread, and restore all global state on exit, as threads restore it in any order."""
    with GlobalStateGuard(0, torch.device("cpu")).activate():
        torch.set_num_threads(1)
        yield


def run_in_threads[Result](tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run each task in a thread with a copy of the caller's context variables, and return the results in order.

    After an error or a `KeyboardInterrupt`, the other tasks stop at their next `raise_if_canceled`.
    """
    if len(tasks) == 1:
        return [tasks[0]()]
    cancel_event, context = Event(), copy_context()
    context.run(_CANCEL_EVENT.set, cancel_event)
    with ThreadPoolExecutor(len(tasks)) as executor:
        try:
            futures = [executor.submit(context.copy().run, task) for task in tasks]
            for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                future.result()
            return [future.result() for future in futures]
        finally:
            cancel_event.set()


def raise_if_canceled() -> None:
    """Stop the current task if another task of the same `run_in_threads` call has failed."""
    if (cancel_event := _CANCEL_EVENT.get()) and cancel_event.is_set():
        raise _Canceled
