"""Updates that depend on a condition or a mask, without synchronizing the host with the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bench.optimizers import OptimizerName, descend, make_optimizer
from bench.utils.torch_internals import foreach_copy_, set_skip_flag


class ConditionalOptimizer:
    """An optimizer whose steps and resets take a scalar Boolean tensor, so that a CUDA graph replays both outcomes.

    Attributes:
        parameters: The parameters to optimize.
        source_parameters: Copies of their initial values.
        source_vector: The same values as one vector.
    """

    def __init__(self, name: OptimizerName, parameters: list[Tensor], lr: float) -> None:
        self.parameters = parameters
        self.source_parameters = [parameter.detach().clone() for parameter in parameters]
        self.source_vector = flatten_tensors(self.source_parameters)
        self._optimizer = make_optimizer(name, parameters, lr)

    def step(self, loss: Tensor, *, condition: Tensor) -> None:
        """Minimize `loss` if `condition` holds. Otherwise the weights, momentum and step count stay unchanged."""
        if is_known_false(condition):
            return
        set_skip_flag(self._optimizer, ~condition)
        descend(self._optimizer, loss)

    @torch.no_grad()
    def reset(self, *, condition: Tensor) -> None:
        """Restore the source parameters and zero the optimizer's state if `condition` holds."""
        if is_known_false(condition):
            return
        _overwrite_tensors(self.parameters, self.source_vector, condition)
        states = [state for state in self._optimizer.state.values() if state]
        for name in states[0] if states else ():
            _overwrite_tensors([state[name] for state in states], 0.0, condition)


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the elements of `tensors` into one vector."""
    return torch.cat([tensor.flatten() for tensor in tensors])


def assign_vector(tensors: list[Tensor], vector: Tensor) -> None:
    """Copy `vector`, which has the layout of `flatten_tensors(tensors)`, into `tensors`."""
    foreach_copy_(tensors, [*map(Tensor.view_as, vector.split([*map(Tensor.numel, tensors)]), tensors)])


def _overwrite_tensors(tensors: list[Tensor], replacement: Tensor | float, condition: Tensor) -> None:
    # Select instead of multiplying by zero, which would preserve NaN. Flattening keeps the kernel count constant.
    vector = flatten_tensors(tensors)
    assign_vector(tensors, torch.where(condition.to(vector.device), replacement, vector))


def is_known_false(condition: Tensor) -> bool:
    """Return whether `condition` is false and on the CPU. Reading it from another device would block the host."""
    return condition.is_cpu and not condition


def compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean of the rows of `values` that `mask` selects, or zero if it selects none."""
    return values.movedim(0, -1).where(mask, 0).sum(-1) / mask.sum().clamp(min=1)
