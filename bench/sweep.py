"""Run the stages of a sweep: plan the cells, train the missing models, and compute the cells that are not cached."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bench.config.sweep_config import SweepConfig, build_sweep_configs
from bench.data.download import forbid_downloads
from bench.executors.coordinator import execute_jobs
from bench.executors.worker_devices import resolve_devices, warn_about_speed
from bench.executors.worker_payload import pack_definitions
from bench.planning.dry_run import preview_sweep
from bench.planning.method_config import build_parameter_grids
from bench.planning.objects import extract_objects
from bench.planning.plan import (
    SweepJobs,
    SweepPlan,
    build_jobs,
    check_source_models,
    expand_cells,
    train_missing_models,
)
from bench.planning.preset_training import run_preset_trainings, use_cache_directory
from bench.planning.summary import print_jobs, print_plan
from bench.plugins import load_plugins
from bench.store.data_frame import build_data_frame
from bench.store.store import Result, Store, get_timestamp
from bench.store.versions import resolve_versions
from bench.utils.console import format_count
from bench.utils.errors import CellsFailed
from bench.utils.fast_paths import report_fallback
from bench.utils.files import check_writable

if TYPE_CHECKING:
    from pandas import DataFrame


def run(
    *, preset: str | Path | None = None, dry_run: bool = False, source_data: Any = None, **options: Any
) -> DataFrame:
    """Run a sweep, as `bench run` does.

    Args:
        preset: The name of a built-in preset, or the path of a TOML file.
        dry_run: Whether to only print the plan.
        source_data: The training images of a torch dataset in `datasets`, as another torch dataset.
        **options: The flags of `bench run`, with underscores for hyphens. They override the preset. `methods` also
            accepts functions. `models` accepts modules, and `datasets` torch datasets, optionally in a dict by name.

    Returns:
        One row per prediction of the sweep's cells, in the format of `bench.load`.

    Raises:
        CellsFailed: A cell failed. This is raised after all cells have been attempted.
    """
    options, objects = extract_objects(options, source_data)
    configs = [replace(config, objects=objects) for config in build_sweep_configs(preset, **options)]
    results = run_experiment(configs, dry_run=dry_run)
    raise_failures(results)
    return build_data_frame(results)


def run_experiment(configs: list[SweepConfig], *, dry_run: bool = False) -> list[Result]:
    """Run the trainings and then the sweep of each of `configs`, and return the results of all their cells."""
    for config in configs:
        if config.train or config is not configs[0]:  # Reject invalid methods before any work that precedes the sweep.
            with forbid_downloads(dry_run):
                load_plugins(config.plugins)
            build_parameter_grids(config)
    results: list[Result] = []
    for config in configs:
        with use_cache_directory(config.cache):
            if not config.train or run_preset_trainings(config, resolve_devices(config).local, dry_run=dry_run):
                results += run_sweep(config, dry_run=dry_run)
    return resolve_versions(results) if len(configs) > 1 else results


def run_sweep(config: SweepConfig, *, dry_run: bool = False) -> list[Result]:
    """Compute the uncached cells of `config`, and return the result of every cell. A dry run returns none."""
    store, devices = Store(config.results), resolve_devices(config)
    with forbid_downloads(dry_run):
        load_plugins(config.plugins)
    if not devices.is_serial:
        pack_definitions(config)  # fail before any training if a method cannot be serialized
    warn_about_speed(config, devices)
    if dry_run:
        preview_sweep(config, devices.workers, store)
        return []

    plan = expand_cells(config, devices.workers[0])
    print_plan(plan)
    check_writable(store.directory / "runs" / "run.json")
    train_missing_models(plan, devices.local)
    jobs = build_jobs(plan, store)
    print_jobs(jobs, devices.workers, store)
    check_source_models(plan, jobs, devices.local)
    store.record_request(jobs.requests, jobs.cached_keys)
    execute_jobs(jobs.pending, config, devices, store, jobs.history)
    return load_results(jobs, store)


def plan_sweep(config: SweepConfig) -> SweepPlan:
    """Load the plugins and expand `config` into cells, for a caller that runs the cells itself."""
    load_plugins(config.plugins)
    return expand_cells(config, resolve_devices(config).workers[0])


def load_results(jobs: SweepJobs, store: Store) -> list[Result]:
    """Read the result of every requested cell, and report the newly computed cells that restarted on plain PyTorch."""
    finished_at, computed_keys = get_timestamp(), {job.cell.key for _, job in jobs.pending}
    results = store.read_requested_results(jobs.requests, finished_at)
    for result in results:
        if result.cell.key in computed_keys:  # a worker prints this only to its log
            report_fallback(result.run.get("fallback_reason", ""))
    return resolve_versions(results)


def raise_failures(results: list[Result]) -> None:
    """Raise `CellsFailed` if any of `results` has the status "failed"."""
    if failures := [result for result in results if result.status == "failed"]:
        raise CellsFailed(
            f"{format_count(len(failures), 'cell')} of {len(results):,} failed, and the others are stored. "
            f"The first was {failures[0].cell.title}: {failures[0].reason}"
        )
