"""Compute cells in this process, and store each one when it finishes."""

from collections.abc import Callable

import torch
from safetensors.torch import save_file

from bench.config.sweep_config import SweepConfig
from bench.engine.cell_runner import Job
from bench.engine.debugging import debug_failure
from bench.engine.scheduler import compute_jobs
from bench.executors.failures import FailureReporter
from bench.planning.plan import is_job_cached
from bench.store.cell import Cell
from bench.store.store import Store
from bench.utils.files import write_atomically


def compute_and_store(
    jobs: list[Job],
    config: SweepConfig,
    device: torch.device,
    store: Store,
    advance: Callable[[float], None] = lambda sample_count: None,
    finish_cell: Callable[[Cell, float | None], None] = lambda cell, seconds: None,
) -> FailureReporter:
    """Compute `jobs` on `device`, and write each result or failure to `store`.

    Args:
        jobs: The jobs, in the order in which to start them.
        config: The sweep.
        device: The device to compute on.
        store: The sweep's store.
        advance: Receives each increase in the number of finished samples.
        finish_cell: Receives each cell that ends, with its seconds if it was computed.

    Returns:
        The reporter that has printed the failures.
    """
    reporter, methods = FailureReporter(store, config.fail_fast), {job.cell.method: job.method for job in jobs}

    def is_pending(job: Job) -> bool:
        # Another run on the same store may have computed a cell after this run looked it up.
        if is_cached := is_job_cached(job, store):
            finish_cell(job.cell, None)
        return not is_cached

    for outcome in compute_jobs(jobs, device, advance, is_pending, fail_fast=config.fail_fast, debug=config.pdb):
        finish_cell(cell := outcome.cell, None if outcome.failure else outcome.run["seconds"])
        if failure := outcome.failure:
            store.record_failure(cell, failure.reason, failure.traceback, failure.user_traceback)
            reporter.print_failure(cell)
            if failure.error:
                debug_failure(failure.error, methods[cell.method])
            continue
        store.write_cell(cell, outcome.rows, outcome.run)
        if outcome.weights is not None:
            with write_atomically(store.get_weights_path(cell)) as temporary_path:
                save_file(outcome.weights, temporary_path)
    return reporter
