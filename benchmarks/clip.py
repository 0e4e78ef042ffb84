"""Time the CLIP methods beside another harness, in fp32: `python -m benchmarks.clip`."""

import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from PIL import Image

from bench.config.sweep_config import build_sweep_config
from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT, get_wordnet_ids
from bench.engine.scheduler import compute_jobs
from bench.models.clip.class_names import get_prompt_names
from bench.plugins import load_file
from bench.runtime.devices import choose_device, describe_hardware, synchronize
from bench.sweep import plan_sweep
from benchmarks.table import TableFile, get_default_path

VIEW_COUNT, CONFIDENT_FRACTION, PHOTO_SIZE = 64, 0.1, (500, 375)
SINGLE_VIEW_METHODS = ("tda", "onzeta")
# The methods that both harnesses have and that train no tower and no prompt, with the values of the second sweep.
OTHER_VALUES = {
    "zero": {"fraction": 0.5},
    "mta": {"affinity_weight": 2.0},
    "tps": {"lr": 1e-3},
    "tda": {"alpha": 1.0},
    "boostadapter": {"alpha": 1.0},
    "dmn": {"alpha": 0.5},
    "onzeta": {"proxy_lr": 0.25},
}


@dataclass(frozen=True)
class Workload:
    """One row of the table. Workloads with the same `cache_name` share a feature cache, which starts empty."""

    name: str
    settings: dict[str, dict[str, Any]]  # by method
    cache_name: str
    goal: int


WORKLOADS = (
    Workload("TPT", {"tpt": {}}, "tpt", 4),
    Workload("Sweep of the frozen-tower methods", {method: {} for method in OTHER_VALUES}, "sweep", 5),
    Workload("Second sweep, with other hyperparameters", OTHER_VALUES, "sweep", 50),
)


@dataclass(frozen=True)
class Trial:
    """The conditions of all workloads. `scale` reduces the classes and the views alike."""

    model_spec: str
    directory: Path
    device: torch.device
    scale: float
    uses_cpu_time: bool

    @property
    def view_count(self) -> int:
        return max(2, round(VIEW_COUNT * self.scale))

    @property
    def classes(self) -> list[str]:
        """Evenly spaced classes of ImageNet, so that the lengths of the names are representative."""
        indices = np.linspace(0, IMAGENET_CLASS_COUNT - 1, max(2, round(IMAGENET_CLASS_COUNT * self.scale)), dtype=int)
        return [get_wordnet_ids()[index] for index in indices]

    def write_images(self) -> None:
        """Write one smooth random JPEG of a typical size per class."""
        generator = np.random.default_rng(0)
        for name in self.classes:
            (directory := self.directory / "images" / name).mkdir(parents=True)
            image = Image.fromarray(generator.integers(0, 256, (24, 32, 3), np.uint8))
            image.resize(PHOTO_SIZE, Image.Resampling.BILINEAR).save(directory / "image.jpg")

    def _measure_seconds(self, compute: Callable[[], object]) -> float:
        read_clock = time.process_time if self.uses_cpu_time else time.perf_counter
        synchronize(self.device)
        start_time = read_clock()
        compute()
        synchronize(self.device)
        return read_clock() - start_time

    def time_ttabench(self, workload: Workload, image_count: int) -> float:
        """Return the seconds per image of all the workload's cells. Loading the model is not timed."""
        os.environ["BENCH_CACHE"] = str(self.directory / workload.cache_name)
        settings = {
            method: values | ({} if method in SINGLE_VIEW_METHODS else {"views": self.view_count})
            for method, values in workload.settings.items()
        }
        config = build_sweep_config(
            methods=list(settings),
            set=settings,
            models=self.model_spec,
            datasets=f"folder:{self.directory / 'images'}",
            limit=image_count,
            device=str(self.device),
        )
        plan = plan_sweep(config)
        jobs = [*map(plan.build_job, plan.cell_specs)]

        def compute_cells() -> None:
            for outcome in compute_jobs(jobs, self.device, lambda _: None, lambda _: True):
                if outcome.failure:
                    raise click.ClickException(f"{outcome.cell.method} failed: {outcome.failure.traceback}")

        return self._measure_seconds(compute_cells) / len(jobs[0].images)

    def time_peer(self, peers_file: str, name: str, methods: Sequence[str], image_count: int) -> float:
        """Return the sum of the seconds per image of `methods` in the harness `name`, without their setup."""
        prepare_method, paths = (
            load_file(peers_file).PEERS[name],
            sorted(self.directory.glob("images/*/*"))[:image_count],
        )
        arguments = get_prompt_names(self.classes), self.view_count, max(CONFIDENT_FRACTION, 1 / self.view_count)

        def time_method(method: str) -> float:
            predict = prepare_method(method, *arguments, self.device)
            if self.device.type != "cpu":
                predict(paths[0])  # loads the kernels
            return self._measure_seconds(lambda: [*map(predict, paths)]) / len(paths)

        return sum(map(time_method, methods))


@click.command()
@click.option("--model", "model_spec", default="clip:ViT-B-16", help="The model, which the peers must also use.")
@click.option("--device", "device_name", help="cpu, cuda, cuda:N or mps. Default: CUDA, else MPS, else the CPU.")
@click.option("--peers", "peers_file", metavar="FILE", help="Defines PEERS = {name: function}; see docs/clip.md.")
@click.option("--scale", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Of 1,000 classes and 64 views.")
@click.option("--images", "image_count", type=click.IntRange(1), default=64, help="The images of ttabench's cells.")
@click.option("--peer-images", "peer_image_count", type=click.IntRange(1), default=8, help="The images of a peer's.")
@click.option("--cpu-time", "uses_cpu_time", is_flag=True, help="Measure CPU time, as a busy machine requires.")
@click.option("--output", "output_path", type=click.Path(dir_okay=False, path_type=Path), help="The table's file.")
def main(
    model_spec: str,
    device_name: str | None,
    peers_file: str | None,
    scale: float,
    image_count: int,
    peer_image_count: int,
    uses_cpu_time: bool,
    output_path: Path | None,
) -> None:
    """Time TPT and two sweeps of the frozen-tower methods. The table is saved in docs/benchmarks."""
    device, peer_names = choose_device(device_name), list(load_file(peers_file).PEERS) if peers_file else []
    # A peer has its own process, because ttabench changes the settings of the allocator.
    with tempfile.TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as peer_process:
        trial, title = (
            Trial(model_spec, Path(directory), device, scale, uses_cpu_time),
            f"{describe_hardware(device)}: CLIP",
        )
        trial.write_images()
        caption = (
            f"Milliseconds of {'CPU' if uses_cpu_time else 'wall'} time per image in fp32, and the speedups, with "
            f"{len(trial.classes):,} classes and {trial.view_count} views. Measured with torch {torch.__version__} and "
            f"`--model {model_spec} --scale {scale:g} --images {image_count} --peer-images {peer_image_count}`."
        )
        table = TableFile(
            output_path or get_default_path(title), title, caption, ["Workload", "Goal", "ttabench", *peer_names]
        )
        click.echo(table.header, nl=False)
        peer_seconds: dict[tuple[str, str], float] = {}  # A peer's second sweep costs what its first did.
        for workload in WORKLOADS:
            seconds = trial.time_ttabench(workload, image_count)
            entries = [f"{workload.goal}×", f"{seconds * 1000:,.1f}"]
            for name in peer_names:
                if (key := (name, workload.cache_name)) not in peer_seconds:
                    arguments = str(peers_file), name, list(workload.settings), peer_image_count
                    peer_seconds[key] = peer_process.submit(trial.time_peer, *arguments).result()
                entries.append(f"{peer_seconds[key] * 1000:,.1f}: {peer_seconds[key] / seconds:.1f}×")
            click.echo(table.save_row(workload.name, entries))


if __name__ == "__main__":
    main()
