"""Run the trainings that a preset declares, before its sweep is planned."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from bench.config.sweep_config import SweepConfig
from bench.data.download import forbid_downloads
from bench.models.loaders.spec import split_options
from bench.training.configured_job import prepare_training_job
from bench.utils.console import print_status


@contextmanager
def use_cache_directory(directory: Path | None) -> Iterator[None]:
    """Make `directory` the cache of this process and of the workers that it starts. None keeps the current cache."""
    previous_value = os.environ.get("BENCH_CACHE")
    if directory is not None:
        os.environ["BENCH_CACHE"] = str(directory)
    try:
        yield
    finally:
        if previous_value is None:
            os.environ.pop("BENCH_CACHE", None)
        else:
            os.environ["BENCH_CACHE"] = previous_value


def run_preset_trainings(config: SweepConfig, device: torch.device, *, dry_run: bool) -> bool:
    """Run the trainings in `config.train` in order, except those whose checkpoint is already saved.

    Args:
        config: The sweep's configuration.
        device: The device to train on.
        dry_run: Whether to only print the trainings whose checkpoint is missing.

    Returns:
        Whether the sweep can be planned. In a dry run, one of its models may be a checkpoint that does not exist yet.
    """
    trainings = config.train or []
    with forbid_downloads(dry_run):
        jobs = [prepare_training_job(training, str(device), config.data_dir) for training in trainings]
    missing_paths = set()
    for training, job in zip(trainings, jobs, strict=True):
        path = Path(training.out).expanduser() if training.out else job.cached_path
        if not dry_run:
            job.run(path, overwrite=training.overwrite)
        elif not path.exists():
            print_status(f"The preset first trains {job.architecture} ({job.recipe}) on {training.dataset}: {path}")
            missing_paths.add(path.resolve())
    for spec in config.models or ():
        if Path(split_options(spec)[0]).expanduser().resolve() in missing_paths:
            print_status(f"The cells of {', '.join(config.methods)} are planned after {spec} is trained.")
            return False
    return True
