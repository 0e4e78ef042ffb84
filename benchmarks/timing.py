"""Measure the seconds per image of ttabench and of a baseline. A short warm-up run precedes each measurement."""

import multiprocessing
import os
import sys
import tempfile
import time
from copy import deepcopy
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import numpy as np
import torch

from bench.config.sweep_config import build_sweep_config
from bench.data.catalog import open_dataset
from bench.models.source import load_source_model
from bench.plugins import load_file
from bench.runtime.devices import synchronize
from bench.sweep import raise_failures, run_sweep
from bench.training.job import TrainingJob
from benchmarks.baseline import BASELINES, Baseline, Images
from benchmarks.inputs import CORRUPTIONS
from benchmarks.workloads import Size, Workload


def load_baselines(peers_file: str | None) -> dict[str, dict[str, Baseline]]:
    """Return the functions of the plain baseline and of each implementation in `peers_file`, by name and method."""
    return {"baseline": BASELINES} | (load_file(peers_file).PEERS if peers_file else {})


def configure_baseline_process() -> None:
    """Run as the published code does. Without fork, every DataLoader worker would import torch inside the timing."""
    torch.backends.cudnn.benchmark = True
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)


@dataclass(frozen=True, order=True)
class Timing:
    """One timed run of ttabench."""

    seconds: float  # per image
    overhead: float = 0.0  # the fraction of the wall time that was spent outside cells
    has_restarted: bool = False  # whether a fast path failed, so that a cell ran on plain PyTorch

    def __str__(self) -> str:
        return f"{self.seconds * 1000:.3g}{' (restarted on plain PyTorch)' * self.has_restarted}"


@dataclass(frozen=True)
class Trial:
    """A workload at one size on one device. `data_directory` holds the files of `write_inputs`."""

    workload: Workload
    size: Size
    data_directory: Path
    device: torch.device
    uses_cpu_time: bool = False

    def _read_clock(self) -> float:
        """Return the wall time, or the CPU time of this process and of its finished data loader workers."""
        synchronize(self.device)
        return time.process_time() + sum(os.times()[2:4]) if self.uses_cpu_time else time.perf_counter()

    def time_baseline(self, name: str, peers_file: str | None) -> float:
        """Return the seconds per image of the implementation `name` in `load_baselines(peers_file)`."""
        workload, directory, count = self.workload, self.data_directory, self.size.baseline_image_count
        run_baseline, batch_size = load_baselines(peers_file)[name][workload.method], workload.batch_size or 1
        metadata = open_dataset(workload.dataset, directory).metadata
        model = load_source_model(str(directory / workload.checkpoint_name), metadata).model
        model.channels_last = False
        images: Images
        if workload.dataset == "imagenet-c":
            images = sorted(directory.glob(f"ImageNet-C/{CORRUPTIONS[0]}/1/*/*"))[:count]
        else:
            images = np.array(np.load(directory / f"CIFAR-10-C/{CORRUPTIONS[0]}.npy", mmap_mode="r")[:count])
        for run_images in (images[:batch_size], images):
            model_copy = deepcopy(model).to(self.device).requires_grad_(True)
            start_time = self._read_clock()
            run_baseline(model_copy, run_images, batch_size)
        return (self._read_clock() - start_time) / len(images)

    def time_ttabench(self, precision: str) -> Timing:
        """Time a whole sweep, with its planning and storing."""
        workload, size, directory = self.workload, self.size, self.data_directory
        if workload.method == "train":
            return Timing(self._time_training(precision))
        options = {"methods": workload.method, "datasets": workload.dataset, "batch_size": workload.batch_size}
        sources = {"models": directory / workload.checkpoint_name, "data_dir": directory, "device": str(self.device)}
        # The warm-up has every batch shape of the timed run, including that of the last, smaller batch.
        per_image_batch_size = 1000 if workload.method.startswith("ttcp") else 500 if self.device.type == "cuda" else 2
        batch_size = workload.batch_size or per_image_batch_size
        warmup_image_count = min(size.image_count, batch_size + size.image_count % batch_size)
        for limit, cell_count in ((warmup_image_count, 1), (size.image_count, size.cell_count)):
            shifts = {"corruptions": CORRUPTIONS[: ceil(cell_count / 5)], "severities": range(1, 6)[:cell_count]}
            with tempfile.TemporaryDirectory() as store:
                start_time, wall_start_time = self._read_clock(), time.perf_counter()
                arguments = {**options, **sources, **shifts}
                config = build_sweep_config(None, limit=limit, results=store, precision=precision, **arguments)
                results = run_sweep(config)
                seconds, wall_seconds = self._read_clock() - start_time, time.perf_counter() - wall_start_time
            raise_failures(results)
        cell_seconds = sum(result.run["seconds"] - result.run.get("saved_seconds", 0) for result in results)
        has_restarted = any("fallback_reason" in result.run for result in results)
        return Timing(
            seconds / sum(result.cell.n for result in results), 1 - cell_seconds / wall_seconds, has_restarted
        )

    def _time_training(self, precision: str) -> float:
        """Time a whole training with its saving, but without the accuracy check, which the baseline lacks."""
        workload, limit = self.workload, self.size.image_count
        dataset = open_dataset(workload.dataset, self.data_directory)
        dataset.source_test_images = lambda preprocess, limit: None  # type: ignore[method-assign]
        for epochs in (1, self.size.cell_count):
            arguments = workload.model, workload.recipe, dataset, self.device
            job = TrainingJob(*arguments, limit=limit, precision=precision, overrides={"epochs": epochs})
            start_time = self._read_clock()
            job.run(self.data_directory / "trained.safetensors", overwrite=True)
        return (self._read_clock() - start_time) / (epochs * limit)
