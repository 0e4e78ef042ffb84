"""Estimate the remaining time of a sweep from the measured cost of each method."""

import time
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable
from statistics import median_low
from typing import NamedTuple

from bench.engine.cell_runner import Job
from bench.engine.scheduler import count_job_samples
from bench.store.cell import Cell
from bench.store.result import Result
from bench.utils.console import format_duration

MAX_MEASUREMENTS = 15  # per cost key; later ones replace earlier ones


class CostKey(NamedTuple):
    """Cells with equal keys take about the same time per sample."""

    method: tuple[str, ...]  # with the model, the dataset and the device type
    variant: tuple[str | int, ...] | None  # None stands for any settings of the method


def get_cost_key(cell: Cell) -> CostKey:
    """Return the cost key of `cell`."""
    variant = cell.overrides_json, cell.batch_size, cell.stream, cell.protocol, cell.precision
    return CostKey((cell.method, cell.model_id, cell.dataset_id, cell.device), variant)


class TimeEstimate:
    """The time that the unfinished `jobs` will take.

    Args:
        jobs: The jobs to compute.
        history: Stored results in request order, whose times apply until this sweep has measured its own.
        worker_count: The number of workers that share the jobs.
    """

    def __init__(self, jobs: Iterable[Job], history: Iterable[Result], worker_count: int = 1) -> None:
        self.worker_count = worker_count
        self._unfinished = OrderedDict((job.cell.key, (get_cost_key(job.cell), count_job_samples(job))) for job in jobs)
        self._sample_counts = Counter[CostKey]()
        for key, sample_count in self._unfinished.values():
            self._sample_counts[key] += sample_count
        self._stored_costs: dict[CostKey, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_MEASUREMENTS))
        self._new_costs: dict[CostKey, deque[float]] = defaultdict(lambda: deque(maxlen=MAX_MEASUREMENTS))
        for result in history:
            if result.is_local and result.run:  # a merged cell ran on another machine
                _add_measurement(self._stored_costs, result.cell, result.run["seconds"])
        self._active_count, self._active_since = 0.0, time.monotonic()

    def get_cost(self, key: CostKey) -> float | None:
        """Return the seconds per sample of `key`, or else of its method with any settings, or else None."""
        for candidate in key, key._replace(variant=None):
            if costs := self._new_costs.get(candidate) or self._stored_costs.get(candidate):
                return median_low(costs)  # a method's first cell also compiles kernels and reads source images
        return None

    def prioritize_cells(self, cells: list[Cell]) -> None:
        """Record that `cells` run before the others."""
        for cell in reversed(cells):
            self._unfinished.move_to_end(cell.key, last=False)

    def add_samples(self, sample_count: float) -> None:
        """Record progress within the first unfinished cell, or within the cells that run concurrently with it."""
        self._active_count += sample_count

    def finish_cell(self, cell: Cell, seconds: float | None = None) -> None:
        """Record that `cell` took `seconds`, or with None that it failed or was computed by another run."""
        key, sample_count = self._unfinished.pop(cell.key, (get_cost_key(cell), 0))  # a task may be reported twice
        self._sample_counts[key] -= sample_count
        if seconds is not None:
            _add_measurement(self._new_costs, cell, seconds)
        self._active_count, self._active_since = 0, time.monotonic()

    def format_remaining(self) -> str:
        """Return "about H:MM:SS", "at least H:MM:SS" while a method is unmeasured, or "" while all are."""
        sample_counts = dict[CostKey, float](+self._sample_counts)
        costs = {key: self.get_cost(key) for key in sample_counts}
        if self._active_count and self._unfinished:
            active_key, _ = next(iter(self._unfinished.values()))
            sample_counts[active_key] = max(0, sample_counts[active_key] - self._active_count)
            active_cost = (time.monotonic() - self._active_since) / self._active_count
            costs |= {key: active_cost for key in costs if costs[key] is None and key.method == active_key.method}
        if not (durations := [cost * sample_counts[key] for key, cost in costs.items() if cost is not None]):
            return ""
        duration = format_duration(sum(durations) / min(self.worker_count, len(self._unfinished)))
        return f"{'about' if len(durations) == len(costs) else 'at least'} {duration}"


def _add_measurement(costs: dict[CostKey, deque[float]], cell: Cell, seconds: float) -> None:
    for key in (exact_key := get_cost_key(cell)), exact_key._replace(variant=None):
        costs[key].append(seconds / (cell.n * (cell.epochs + 1)))
