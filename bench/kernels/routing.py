"""Route a model's convolutions and normalizations to the Triton kernels, inside or outside `vmap`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.kernels.batch_norm import BatchNorm, compute_batch_moments, is_supported_input
from bench.kernels.convolution import Convolution
from bench.kernels.deferred_norm import DeferredNorm, has_same_layout
from bench.kernels.group_norm import MAX_CHANNELS, GroupNorm
from bench.kernels.layer_router import LayerRouter
from bench.utils.torch_internals import get_active_transforms, is_batched_tensor


def _route_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not is_batched_tensor(weight):  # cuDNN is fastest for weights that all images share
        return torch.conv2d(input, _convert_weight(weight, input), bias, stride, padding, dilation, groups)
    is_square = input.dim() == 4 and weight.shape[2] == weight.shape[3]
    is_symmetric = all(isinstance(pair, tuple) and pair[0] == pair[1] for pair in (stride, padding))
    if not (is_square and is_symmetric and dilation == (1, 1) and groups == 1):
        return None
    output = _apply_per_copy(lambda *tensors: Convolution.apply(*tensors, stride[0], padding[0]), input, weight)
    return output if bias is None else output + bias.to(output.dtype)[:, None, None]


def _convert_weight(weight: Tensor, images: Tensor) -> Tensor:
    """Convert dtype and layout in one copy. PyTorch would make one for the dtype, and one per pass for the layout."""
    if images.dim() != 4 or images.stride(1) != 1:
        return weight
    return weight.to(_get_compute_dtype(images), memory_format=torch.channels_last)


def _get_compute_dtype(images: Tensor) -> torch.dtype:
    device_type = images.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else images.dtype


def _route_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> DeferredNorm | None:
    if get_active_transforms() or weight is None or bias is None or not is_supported_input(input):
        return None
    running_moments = running_mean, running_var
    moments = compute_batch_moments(input, *running_moments, momentum) if training else running_moments

    def apply_layer(relu: bool, shortcut: Tensor | None = None) -> Tensor:
        return BatchNorm.apply(input, weight, bias, shortcut, *moments, training, eps, relu)

    return DeferredNorm(apply_layer, partial(has_same_layout, input))


def _route_group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> DeferredNorm | None:
    channels = input.shape[1]
    if input.dim() != 4 or weight is None or bias is None or channels > MAX_CHANNELS or channels.bit_count() != 1:
        return None

    def apply_layer(relu: bool) -> Tensor:
        return _apply_per_copy(lambda *tensors: GroupNorm.apply(*tensors, num_groups, eps, relu), input, weight, bias)

    return DeferredNorm(apply_layer)


class KernelRouter(LayerRouter):
    """Replace the calls that a Triton kernel supports."""

    handlers = {torch.conv2d: _route_convolution, F.batch_norm: _route_batch_norm, F.group_norm: _route_group_norm}  # noqa: RUF012
    supported_transforms = [], ["Vmap"]


def _apply_per_copy(layer: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call `layer` with a leading dimension of model copies: that of `vmap`, or else one of size 1."""
    if any(map(is_batched_tensor, tensors)):
        return _UnwrapVmap.apply(partial(_apply_channels_last, layer), *tensors)
    return _apply_channels_last(layer, *(tensor.unsqueeze(0) for tensor in tensors)).squeeze(0)


def _apply_channels_last(layer: Callable[..., Tensor], images: Tensor, *weights: Tensor) -> Tensor:
    """Call a kernel that takes and returns contiguous tensors of shape (copies, images, height, width, channels)."""
    return layer(images.movedim(2, -1).contiguous().to(_get_compute_dtype(images)), *weights).movedim(-1, 2)


class _UnwrapVmap(torch.autograd.Function):
    """Call a layer with the hidden dimension of `vmap` as each tensor's first. Ordinary autograd records that call."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Do nothing. `vmap` accepts only functions that define this method."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, layer: Callable[..., Tensor], *tensors: Tensor) -> tuple[Tensor, int]:
        stacked_tensors = [
            tensor.expand(info.batch_size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)
            for tensor, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        return layer(*stacked_tensors), 0
