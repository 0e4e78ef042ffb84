"""The thread pool that reads and decodes image files."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import batched

from bench.utils.console import track_progress

THREAD_COUNT = min(os.process_cpu_count() or 1, 32)  # a cluster job may use only some of its machine's cores
FILES_PER_TASK = 32
IMAGES_PER_TASK = 8


@cache
def _get_thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Return one pool per process: a forked child inherits its parent's pool, but not the threads."""
    return ThreadPoolExecutor(THREAD_COUNT, "bench-data")


def map_slices[T](count: int, function: Callable[[slice], T], max_length: int = IMAGES_PER_TASK) -> list[T]:
    """Call `function` in threads on consecutive slices of `range(count)`, and return the results in order.

    Each slice has at most `max_length` items.
    """
    step = min(max_length, math.ceil(count / THREAD_COUNT))
    slices = (slice(start, start + step) for start in range(0, count, step))
    return list(_get_thread_pool(os.getpid()).map(function, slices))


def map_files[T](title: str, paths: Sequence[str], function: Callable[[str], T]) -> Iterator[T]:
    """Call `function` in threads on each of `paths`, and yield the results in order under the progress bar `title`."""
    batches = batched(paths, FILES_PER_TASK)  # noqa: B911 (the last batch may be shorter)
    with track_progress(title, len(paths)) as advance:
        for results in _get_thread_pool(os.getpid()).map(lambda batch: list(map(function, batch)), batches):
            yield from results
            advance(len(results))
