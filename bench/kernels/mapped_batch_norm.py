"""BatchNorm under `vmap` on CUDA, where cuDNN asks for the input's memory format and `vmap` cannot answer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.utils.torch_internals import has_function_mode


class MappedBatchNorm(TorchFunctionMode):
    """Keep channels-last inputs away from cuDNN's BatchNorm."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_apply_batch_norm if function is F.batch_norm else function)(*args, **(kwargs or {}))


def _apply_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Apply running statistics as `input * scale + shift`, and pass any other call on with a contiguous input."""
    # An outer mode, such as a method's own moments, must receive the call.
    if training or running_mean is None or running_var is None or has_function_mode():
        return F.batch_norm(input.contiguous(), running_mean, running_var, weight, bias, training, momentum, eps)
    return apply_moments(input, running_mean, running_var, weight, bias, eps)


def compute_scale_and_shift(
    mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """Return the scale and the shift for which `input * scale + shift` is BatchNorm with these moments."""
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - mean * scale


def apply_moments(
    inputs: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """Apply BatchNorm elementwise, with moments of the shape (channels,) or (images, channels)."""
    scale, shift = compute_scale_and_shift(mean, variance, weight, bias, eps)
    broadcast = (..., *[None] * (inputs.dim() - 2))
    return torch.addcmul(shift[broadcast], inputs, scale[broadcast]).to(inputs.dtype)
