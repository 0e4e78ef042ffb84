"""Measure a method's cost in floating-point operations. Wall time would give different rows on every run."""

from dataclasses import replace
from statistics import fmean
from typing import Any

import torch

from bench.api.stream import Batch
from bench.engine.update_policies import CreateDriver
from bench.models.model import Model
from bench.utils.torch_internals import count_flops

COUNTED_STEPS = 2


def _count_convolution_backward(*arguments: Any, **_: Any) -> int:
    """Count one forward pass per gradient. Torch's own formula overcounts grouped convolutions."""
    from torch.utils.flop_counter import conv_flop_count  # imports Triton

    output_shape, input_shape, weight_shape, is_transposed, output_mask = (
        arguments[index] for index in (0, 1, 2, 7, 10)
    )
    return sum(output_mask[:2]) * conv_flop_count(input_shape, weight_shape, output_shape, is_transposed)


def measure_relative_cost(create_driver: CreateDriver, model: Model, batch: Batch) -> float:
    """Return the operations of one step of the method, divided by those of a forward pass of `model` on `batch`."""
    batch_size, formulas = len(batch.ids), {torch.ops.aten.convolution_backward: _count_convolution_backward}
    with torch.no_grad(), count_flops(formulas) as get_forward_count:
        model(batch.images.clone())
    driver = create_driver(batch_size * (1 + COUNTED_STEPS), 1 + COUNTED_STEPS)

    def count_step(step_index: int) -> int:
        start = step_index * batch_size
        with count_flops(formulas) as get_step_count:
            driver.step(replace(batch, images=batch.images.clone(), ids=batch.ids + start, start=start))
        return get_step_count()

    try:
        # The first step includes the setup, which can be done before a stream starts.
        _, *step_counts = map(count_step, range(1 + COUNTED_STEPS))
    finally:
        driver.close()
    return fmean(step_counts) / max(get_forward_count(), 1)
