"""A teacher model whose weights are an exponential moving average (EMA) of its student's."""

from copy import deepcopy

import torch
from torch import Tensor

import bench
from bench.transforms.augment import expand_draws
from bench.utils.torch_internals import foreach_lerp_


def make_frozen_copy(model: bench.Model) -> bench.Model:
    """Return a deep copy of `model` whose parameters require no gradient."""
    return deepcopy(model).requires_grad_(False)


@torch.no_grad()
def update_ema_teacher(teacher: bench.Model, student: bench.Model, momentum: float, *, buffers: bool = False) -> None:
    """Move the weights of `teacher` toward those of `student` by 1 - `momentum`.

    `buffers` also averages the BatchNorm statistics. Otherwise only the teacher's forward passes update them.
    """
    foreach_lerp_(_list_tensors(teacher, buffers), _list_tensors(student, buffers), 1 - momentum)


def _list_tensors(model: bench.Model, include_buffers: bool) -> list[Tensor]:
    buffers = model.network.buffers() if include_buffers else ()
    return [*model.network.parameters(), *filter(torch.is_floating_point, buffers)]


@torch.no_grad()
def restore_random_weights(model: bench.Model, source_model: bench.Model, probability: float, draw: Tensor) -> None:
    """Reset each weight of `model` to that of `source_model` with `probability`, from the random scalar `draw`."""
    weights = list(model.network.parameters())
    sizes = [weight.numel() for weight in weights]
    masks = (expand_draws(draw, sum(sizes)) < probability).split(sizes)
    for weight, source_weight, mask in zip(weights, source_model.network.parameters(), masks, strict=True):
        torch.where(mask.view(weight.shape), source_weight, weight, out=weight)
