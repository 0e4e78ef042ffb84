"""The metrics and costs that a table can show for a cell."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import methodcaller

from bench.store.cell import Cell
from bench.store.metrics import TASK_METRICS
from bench.store.store import Result
from bench.utils.errors import BenchError


@dataclass(frozen=True)
class Measure:
    """A function of a result, with its display settings."""

    title: str
    compute: Callable[[Result], float]
    higher_is_better: bool = False
    decimals: int = 1
    is_cost: bool = False  # a cost depends on the hardware
    is_ranked: bool = True

    def format_value(self, value: float) -> str:
        """Format `value` with this measure's number of decimals."""
        return f"{value:.{self.decimals}f}"


def _compute_time_per_image(result: Result) -> float:
    return 1000 * result.run["seconds"] / result.cell.n


MEASURES = {
    name: Measure(metric.title, methodcaller("get_metric", name), metric.higher_is_better, metric.decimals)
    for metrics in TASK_METRICS.values()
    for name, metric in metrics.items()
    if name != "collapse"  # reported in a footnote, because a mean of step indices is meaningless
}
MEASURES["time"] = Measure("Time per image (ms)", _compute_time_per_image, decimals=3, is_cost=True)
MEASURES["memory"] = Measure("Peak memory (MB)", lambda result: result.run["peak_memory_mb"], decimals=0, is_cost=True)
# A method that fails on every volume would have the lowest standard deviation.
MEASURES["dice-std"] = replace(MEASURES["dice-std"], is_ranked=False)
TASK_MEASURES = {
    task: {name: MEASURES[name] for name in (*metrics, "time", "memory") if name in MEASURES}
    for task, metrics in TASK_METRICS.items()
}
TASK_MEASURES["segmentation"] |= {
    name: replace(MEASURES[name], title=f"Pixel {MEASURES[name].title.lower()}") for name in ("accuracy", "error")
}


def get_measure(cell: Cell, name: str | None = None) -> Measure:
    """Return the measure `name` for the task of `cell`, or the dataset's default measure if `name` is None."""
    measures = TASK_MEASURES[cell.task]
    if name is not None and name not in measures:
        raise BenchError(
            f"The {cell.task} dataset {cell.dataset} has no {name} metric. Exclude the dataset with --datasets, or "
            f"set --metric to one of: {', '.join(measures)}."
        )
    return measures[name or cell.metric]
