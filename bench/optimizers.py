"""Optimizers whose step is one fused kernel that a CUDA graph can replay."""

from collections.abc import Iterable
from functools import cache
from typing import Literal

import torch
from torch import Tensor

from bench.utils.fast_paths import FUSED_OPTIMIZER, get_execution_path
from bench.utils.torch_internals import pop_skip_flag, set_skip_flag

OptimizerName = Literal["adam", "sgd", "nesterov"]


def make_optimizer(
    name: OptimizerName | Literal["adamw"], parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0
) -> torch.optim.Optimizer:
    """Create an optimizer, which is fused unless the device or the cell's execution path rules that out.

    Args:
        name: "adam", "adamw", or "sgd" or "nesterov", which both have momentum 0.9.
        parameters: The tensors to update, all on one device.
        lr: The learning rate. Change it with `set_lr`.
        weight_decay: The coefficient of the L2 penalty. "adamw" applies it to the weights, not to the gradient.
    """
    parameters, path = list(parameters), get_execution_path()
    device = parameters[0].device
    if path.allows_fast_paths and (device.type in ("cpu", "cuda") or supports_fused_step(name, device)):
        with path.guard(FUSED_OPTIMIZER):
            return _build_optimizer(name, parameters, lr, weight_decay, fused=True)
    return _build_optimizer(name, parameters, lr, weight_decay, fused=False)


def _build_optimizer(
    name: str, parameters: list[Tensor], lr: float, weight_decay: float, *, fused: bool
) -> torch.optim.Optimizer:
    is_capturable = fused and parameters[0].is_cuda
    if name in ("adam", "adamw"):
        optimizer: torch.optim.Optimizer = (torch.optim.Adam if name == "adam" else torch.optim.AdamW)(
            parameters, lr, weight_decay=weight_decay, fused=fused, capturable=is_capturable
        )
    else:
        optimizer = torch.optim.SGD(
            parameters, lr, momentum=0.9, nesterov=name == "nesterov", weight_decay=weight_decay, fused=fused
        )
        _initialize_momentum(optimizer, parameters)
    if is_capturable:
        optimizer.param_groups[0]["lr"] = torch.full((), lr, device=parameters[0].device)
    return optimizer


def _initialize_momentum(optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
    # Fused SGD initializes its momentum wrongly if its first step is skipped, or if a parameter gets its first
    # gradient later than the others.
    optimizer.state.update({tensor: {"momentum_buffer": torch.zeros_like(tensor)} for tensor in parameters})


def add_parameter_group(
    optimizer: torch.optim.Optimizer, parameters: list[Tensor], lr: float, *, maximize: bool = False
) -> None:
    """Make an optimizer from `make_optimizer` also update `parameters` at the constant rate `lr`.

    With `maximize`, they ascend the loss.
    """
    optimizer.add_param_group({"params": parameters, "lr": lr, "maximize": maximize})
    if isinstance(optimizer, torch.optim.SGD):
        _initialize_momentum(optimizer, parameters)


@cache
def supports_fused_step(name: str, device: torch.device) -> bool:
    """Return whether a fused step on `device` runs and obeys the skip flag. On MPS, that needs a recent torch."""
    try:
        weight = torch.ones(1, device=device)
        weight.grad, optimizer = torch.ones_like(weight), _build_optimizer(name, [weight], 0.5, 0.0, fused=True)
        set_skip_flag(optimizer, torch.tensor(True, device=device))
        optimizer.step()
        return weight.item() == 1
    except Exception:
        return False


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Set the learning rate of an optimizer from `make_optimizer` to `lr`, also for the graphs that replay it."""
    group = optimizer.param_groups[0]
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """Take one step of `optimizer` on the gradient of the scalar `loss`."""
    optimizer.zero_grad()
    loss.backward()
    if optimizer.defaults.get("fused"):
        with get_execution_path().guard(FUSED_OPTIMIZER):
            optimizer.step()
    elif not pop_skip_flag(optimizer):
        optimizer.step()
