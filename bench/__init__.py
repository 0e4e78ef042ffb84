"""A benchmark harness for test-time adaptation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bench.api.candidates import Candidates
from bench.api.learning_rates import LearningRate
from bench.api.method import method
from bench.api.parameters import Count, Fraction, NonNegative, Whole
from bench.utils.errors import BenchError, CellsFailed

if TYPE_CHECKING:
    from bench.adapter import Adapter, adapt
    from bench.api.prediction import Prediction, Predictions
    from bench.api.stream import Stream
    from bench.corruptions import corruption
    from bench.models.model import Model
    from bench.runtime.cuda_graphs import graphed
    from bench.store.data_frame import load
    from bench.sweep import run

# The module of each name that is imported on first use. torch and pandas take seconds to import,
# and most commands need neither.
_LAZY_EXPORTS = {
    "Adapter": "bench.adapter",
    "Model": "bench.models.model",
    "Prediction": "bench.api.prediction",
    "Predictions": "bench.api.prediction",
    "Stream": "bench.api.stream",
    "adapt": "bench.adapter",
    "corruption": "bench.corruptions",
    "graphed": "bench.runtime.cuda_graphs",
    "load": "bench.store.data_frame",
    "run": "bench.sweep",
}

__all__ = [
    "Adapter",
    "BenchError",
    "Candidates",
    "CellsFailed",
    "Count",
    "Fraction",
    "LearningRate",
    "Model",
    "NonNegative",
    "Prediction",
    "Predictions",
    "Stream",
    "Whole",
    "adapt",
    "corruption",
    "graphed",
    "load",
    "method",
    "run",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'bench' has no attribute {name!r}")
    return getattr(import_module(_LAZY_EXPORTS[name]), name)


def __dir__() -> list[str]:
    return __all__
