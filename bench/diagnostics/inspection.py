"""Collect the data of `bench inspect`: one cell's features before and after adaptation, and learned augmentations."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.api.stream import Stream
from bench.config.sweep_config import SweepConfig
from bench.engine.cell_runner import CellRunner
from bench.engine.scheduler import count_job_samples
from bench.models.model import Model
from bench.planning.cell_spec import CellSpec
from bench.planning.plan import SweepPlan, train_missing_models
from bench.report.inspection import Inspection, Outputs
from bench.runtime.devices import configure_device
from bench.streams.batch_loader import load_input_batches
from bench.sweep import plan_sweep
from bench.utils.console import track_progress
from bench.utils.errors import BenchError

MAX_IMAGE_COUNT = 2000
MIN_IMAGE_COUNT = 10
MAX_AUGMENTED_IMAGES = 8


def inspect_cell(config: SweepConfig) -> Inspection:
    """Run the single cell that `config` describes, without storing it, and return the data to plot."""
    plan = plan_sweep(config)
    spec, device = _select_cell(plan), plan.builder.device
    train_missing_models(plan, device)
    configure_device(device)
    job, streams = plan.build_job(spec), []

    def capture_stream(model: Model, stream: Stream, **parameters: Any) -> Any:
        streams.append(stream)
        return job.method.adapt(model, stream, **parameters)

    job.images.prepare()
    runner = CellRunner(replace(job, method=replace(job.method, adapt=capture_stream)), device)
    with track_progress(f"Running {job.cell.method}", count_job_samples(job)) as advance:
        for sample_count in runner.iterate_steps():
            advance(sample_count)
    loader = load_input_batches(job.images, job.model.preprocess, device, job.cell.batch_size, MAX_IMAGE_COUNT)
    batches, positions = zip(*loader, strict=True)
    source_model = deepcopy(job.model).to(device).eval()
    return Inspection(
        cell=job.cell,
        classes=plan.builder.get_model_ref(spec).dataset.metadata.classes,
        labels=job.images.labels[np.concatenate(positions)],
        before=_compute_outputs(source_model, batches),
        after=_compute_outputs(runner.driver.probe, batches),
        augmented=_collect_augmentations(streams[-1].probe, batches[0][:MAX_AUGMENTED_IMAGES]),
    )


def _select_cell(plan: SweepPlan) -> CellSpec:
    """Return and validate the cell to inspect. By default, it has the first corruption at its highest severity."""
    config, shifts = plan.builder.config, [spec.domain_sequence[0] for spec in plan.cell_specs]
    selected_shift = max(shift for shift in shifts if shift[0] == shifts[0][0])
    spec = plan.cell_specs[shifts.index(selected_shift)]
    has_several_corruptions = config.corruptions is not None and len(dict(shifts)) > 1
    if shifts.count(selected_shift) > 1 or has_several_corruptions or len(config.severities or ()) > 1:
        raise BenchError("`bench inspect` plots one cell, but the options describe several. Pass one value to each.")
    if spec.skip_reason:
        raise BenchError(f"{spec.method.name} {spec.skip_reason}. Choose another --model.")
    model_ref, image_count = plan.builder.get_model_ref(spec), len(plan.build_job(spec).images)
    if model_ref.dataset.metadata.task != "classification" or "features" not in model_ref.model.get_capabilities():
        raise BenchError("`bench inspect` needs a classifier with a final linear layer. Choose another --model.")
    if image_count < MIN_IMAGE_COUNT:
        raise BenchError(f"The plot needs at least {MIN_IMAGE_COUNT} images, got {image_count}. Raise --limit.")
    return spec


@torch.no_grad()
def _compute_outputs(predict: Callable[[Tensor], Tensor], batches: tuple[Tensor, ...]) -> Outputs:
    """Return the predicted classes of `batches`, and their features: the input of the last linear layer."""
    last_input: list[Tensor] = []

    def record_input(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if isinstance(layer, nn.Linear):
            last_input[:] = inputs[:1]

    # The hook is global, because a method may predict with a separate teacher model.
    with nn.modules.module.register_module_forward_pre_hook(record_input):
        pairs = [(predict(images).argmax(1), last_input[0].flatten(1).float()) for images in batches]
    predictions, features = (torch.cat(part).cpu().numpy() for part in zip(*pairs, strict=True))
    if not np.isfinite(features).all():
        raise BenchError("The features are not finite, so the method diverged. Lower its learning rate with --set.")
    return Outputs(predictions, features)


@torch.no_grad()
def _collect_augmentations(probe: Any, images: Tensor) -> dict[str, np.ndarray]:
    """Return `images` and their augmentations by title, or nothing if `probe` has no `augmentations` method."""
    augmented = probe.augmentations(images) if hasattr(probe, "augmentations") else {}
    rows = {"input": images} | augmented if augmented else {}
    return {title: row.movedim(1, -1).clamp(0, 1).cpu().numpy() for title, row in rows.items()}
