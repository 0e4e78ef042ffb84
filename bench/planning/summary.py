"""Print what a sweep will skip, train, compute and recompute."""

from collections import Counter
from collections.abc import Sequence

import torch

from bench.planning.plan import SweepJobs, SweepPlan
from bench.planning.time_estimate import TimeEstimate
from bench.store.names import get_priority
from bench.store.store import Store
from bench.store.versions import describe_changes
from bench.utils.console import format_count, print_status


def print_plan(plan: SweepPlan) -> None:
    """Print the reason for each n/a, and the models to train."""
    reasons = dict.fromkeys(
        f"{spec.method.name} on {spec.model_spec}: {spec.skip_reason}" for spec in plan.cell_specs if spec.skip_reason
    )
    for reason in reasons:
        print_status(f"n/a: {reason}")
    if plan.builder.config.models is None and any("this model lacks" in reason for reason in reasons):
        print_status("That is the dataset's default model. Choose another with --models; see `bench list models`.")
    for training, _ in plan.find_missing_models():
        print_status(f"to train: {training.architecture} ({training.recipe}) on {training.dataset.metadata.name}")


def print_jobs(jobs: SweepJobs, devices: Sequence[torch.device], store: Store) -> None:
    """Print the numbers of pending, cached and n/a cells, why cells run again, and the time that they will take."""
    skipped_count = sum(bool(skip_reason) for _, skip_reason in jobs.requests)
    pending_count = len(jobs.requests) - jobs.cached_count - skipped_count
    print_status(
        f"{format_count(len(jobs.requests), 'cell')} on {', '.join(map(str, devices))}: {pending_count:,} to run, "
        f"{jobs.cached_count:,} cached, {skipped_count:,} n/a."
    )
    cells = [job.cell for _, job in jobs.pending if job.cell.weights]
    history = sorted(jobs.history, key=get_priority)
    previous_cells = {result.cell.slot: result.cell for result in history if result.is_local and result.path}
    counts: Counter[str] = Counter()
    for cell in cells:
        if changes := store.find_changed_inputs(cell):
            reason = ", ".join(changes)
        elif store.is_cached(cell):
            reason = "its adapted weights were not saved"
        elif store.get_cell_path(cell).exists():
            reason = "the stored file is damaged"
        elif (result := store.read_result(cell)).status == "failed":
            reason = f"the last attempt failed ({result.reason})"
        elif cell.slot in previous_cells:
            reason = ", ".join(describe_changes(previous_cells[cell.slot], cell))
        else:
            continue
        counts[f"{cell.method} on {cell.dataset}, {cell.model}: {reason}"] += 1
    for description, count in counts.items():
        print_status(f"  to recompute: {format_count(count, 'cell')} of {description}")
    if duration := TimeEstimate((job for _, job in jobs.pending), history).format_remaining():
        print_status(f"Judging by the stored cells of the same methods, this takes {duration} on one device.")
