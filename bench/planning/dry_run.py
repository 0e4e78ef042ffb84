"""Print the plan of a sweep and the files that it would download, without downloading or computing anything."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from bench.config.sweep_config import SweepConfig
from bench.data.base import Preprocess
from bench.data.download import DownloadRequired, PendingDownload, forbid_downloads
from bench.data.split import open_split_images
from bench.planning.job_builder import JobBuilder
from bench.planning.method_config import build_parameter_grids
from bench.planning.plan import build_jobs, expand_cells
from bench.planning.summary import print_jobs, print_plan
from bench.store.store import Store
from bench.utils.console import format_count, print_status
from bench.utils.errors import MissingSourceData


@forbid_downloads()
def preview_sweep(config: SweepConfig, devices: Sequence[torch.device], store: Store) -> None:
    """Print the plan and the pending downloads. Cells that depend on a download are not counted."""
    downloads: list[PendingDownload] = []
    try:
        _preview_cells(config, devices, store, downloads)
    except DownloadRequired:
        for dataset_spec in config.datasets:
            _find_downloads(JobBuilder(config, devices[0]), dataset_spec, downloads)
            for models in [[model_spec] for model_spec in config.models] if config.models else [None]:
                try:
                    _preview_cells(replace(config, datasets=[dataset_spec], models=models), devices, store, downloads)
                except DownloadRequired as error:
                    downloads += error.downloads
                    specs = ", ".join([dataset_spec, *(models or ())])
                    print_status(f"The cells of {specs} are planned after the downloads.")
    if downloads:
        print_status("A dry run downloads nothing. Without --dry-run, the command would:")
    for download in dict.fromkeys(downloads):
        print_status(f"  {download}")


@contextmanager
def _collect_downloads(downloads: list[PendingDownload]) -> Iterator[None]:
    """End the block at a forbidden download, and append that download to `downloads`."""
    try:
        yield
    except DownloadRequired as error:
        downloads += error.downloads


def _preview_cells(
    config: SweepConfig, devices: Sequence[torch.device], store: Store, downloads: list[PendingDownload]
) -> None:
    """Print the plan of `config`, and append to `downloads` the data that training would need."""
    plan = expand_cells(config, devices[0])
    jobs = build_jobs(plan, store)
    print_plan(plan)
    print_jobs(jobs, devices, store)
    counts = Counter(f"{cell.method} on {cell.dataset}, {cell.flags['--models']}" for cell, _ in jobs.requests)
    for description, count in counts.items():
        print_status(f"  {description}: {format_count(count, 'cell')}")
    for training, _ in plan.find_missing_models():
        with _collect_downloads(downloads):
            training.dataset.train_images(training.initial_model.preprocess)


def _find_downloads(builder: JobBuilder, dataset_spec: str, downloads: list[PendingDownload]) -> None:
    """Append to `downloads` the missing data and weights for one dataset.

    Planning stops at the first missing file, so each model and each set of images is opened separately.
    """
    config, grids = builder.config, build_parameter_grids(builder.config)
    with _collect_downloads(downloads):
        data = builder.get_data(dataset_spec)
        dataset, preprocess = data.dataset, Preprocess(data.dataset.metadata.side)
        for model_ref in dict.fromkeys(
            builder.find_model_ref(dataset_spec, model_spec, method.name, settings)
            for model_spec in config.models or [dataset.metadata.architecture]
            for method, grid in grids
            for settings in grid
        ):
            with _collect_downloads(downloads):
                _ = model_ref.source if model_ref.is_trained else dataset.train_images(preprocess)
        for shift in data.shifts:
            with _collect_downloads(downloads):
                open_split_images(dataset, config.split, shift, config.seeds[0], config.limit, preprocess)
        if any(
            method.list_source_needs(method.get_defaults([dataset.metadata.family]) | settings)
            for method, grid in grids
            for settings in grid
        ):
            with suppress(MissingSourceData):
                dataset.source_images(preprocess, 1)
