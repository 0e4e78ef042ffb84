"""Measure the time and the memory of cells, and describe the hardware and software that ran them."""

import platform
import threading
import time
from functools import cache
from importlib.metadata import version
from typing import Any, Self

import psutil
import torch

from bench.runtime.devices import describe_hardware, release_host_memory, synchronize

SAMPLE_INTERVAL_SECONDS = 0.02


@cache
def get_versions() -> dict[str, str]:
    """Return the versions of Python and of the packages that compute a cell."""
    packages = "ttabench", "torch", "torchvision", "timm", "numpy", "pillow"
    return {"python": platform.python_version()} | {package: version(package) for package in packages}


class ResourceMonitor:
    """Measure the wall time and the peak memory of a `with` block: of tensors on CUDA, and otherwise of the process."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._peak_bytes = device, 0
        self._stop_event = threading.Event()
        self._sampler = threading.Thread(target=self._sample_memory, daemon=True)

    def __enter__(self) -> Self:
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            release_host_memory()  # or the peak of an earlier cell would be attributed to this one
            self._sampler.start()
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_event.set()
        synchronize(self._device)
        self._seconds = time.perf_counter() - self._start_time
        if self._device.type == "cuda":
            self._peak_bytes = torch.cuda.max_memory_allocated(self._device)
        else:
            self._sampler.join()

    def _sample_memory(self) -> None:
        process = psutil.Process()
        self._peak_bytes = process.memory_info().rss
        while not self._stop_event.wait(SAMPLE_INTERVAL_SECONDS):
            self._peak_bytes = max(self._peak_bytes, process.memory_info().rss)

    def get_usage(self, cell_count: int, saved_seconds: float = 0.0) -> dict[str, Any]:
        """Return the `run` metadata of one of the `cell_count` cells that shared the device during the block.

        `saved_seconds` is the time of the work that the cell reused. It counts toward the cell's `seconds`.
        """
        return {
            "seconds": self._seconds / cell_count + saved_seconds,
            **({"saved_seconds": saved_seconds} if saved_seconds else {}),
            "peak_memory_mb": self._peak_bytes / 2**20,
            "side_by_side": cell_count,
            "hardware": describe_hardware(self._device),
            "versions": get_versions(),
        }
