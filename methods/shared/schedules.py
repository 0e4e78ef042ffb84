"""Training schedules: which passes over the stream adapt the model, and how the learning rate decays."""

import math
from typing import Literal

import bench

Schedule = Literal["constant", "poly", "cosine"]


def is_adapting(stream: bench.Stream) -> bool:
    """Return whether to adapt on the current batch: always, except in the scored pass of the multi-pass protocol."""
    return not (stream.epochs and stream.scored)


def clamp_warmup(stream: bench.Stream, pass_count: int) -> int:
    """Limit `pass_count` warm-up passes so that one adapting pass remains. The one-pass protocol gives 0."""
    return min(pass_count, max(stream.epochs - 1, 0))


def compute_lr_factor(schedule: Schedule, stream: bench.Stream, step: int, warmup_passes: int = 0) -> float:
    """Return the factor on the learning rate after `step` batches. The decay starts after `warmup_passes`."""
    update_count = step - warmup_passes * _count_batches_per_pass(stream)
    return compute_decay(schedule, stream, update_count, stream.epochs - warmup_passes)


def compute_decay(schedule: Schedule, stream: bench.Stream, update_count: int, pass_count: int) -> float:
    """Return the factor on the learning rate after `update_count` updates, of one per batch in `pass_count` passes."""
    progress = update_count / (max(pass_count, 1) * _count_batches_per_pass(stream))
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return (1 + 10 * progress) ** -0.75 if schedule == "poly" else 1.0


def _count_batches_per_pass(stream: bench.Stream) -> int:
    return len(stream) // (stream.epochs + 1)
