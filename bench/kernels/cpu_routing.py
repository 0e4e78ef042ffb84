"""Route a model's convolutions and normalizations to the Numba kernels.

The choice depends only on shapes, dtypes and the thread count, never on a timing, so rows are reproducible.
"""

from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.kernels.cpu_batch_norm import BatchNorm, compute_batch_moments
from bench.kernels.cpu_convolution import WinogradConvolution
from bench.kernels.deferred_norm import DeferredNorm, has_same_layout
from bench.kernels.layer_router import LayerRouter
from bench.kernels.simd import LANES
from bench.utils.fast_paths import NUMBA, get_execution_path

MIN_WINOGRAD_TILES = 16  # fewer do not repay the transform of the filters
MIN_BATCH_NORM_ELEMENTS = 1 << 16  # fewer do not repay the kernel's Python code


def _are_plain_tensors(*tensors: Tensor | None) -> bool:
    return all(
        tensor is not None
        and type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        for tensor in tensors
    )


def _is_channels_last(images: Tensor) -> bool:
    return images.dim() == 4 and images.numel() > 0 and images.is_contiguous(memory_format=torch.channels_last)


def is_winograd_faster(image_shape: torch.Size, out_channels: int) -> bool:
    """Return whether the Winograd kernel supports, and speeds up, a 3×3 convolution of images of `image_shape`."""
    count, in_channels, height, width = image_shape
    tiles_per_image = ceil(height / 4) * ceil(width / 4)
    has_enough_tiles = count * tiles_per_image >= max(MIN_WINOGRAD_TILES, min(in_channels, out_channels) // 6)
    fills_tiles = 2 * height * width > 16 * tiles_per_image
    return in_channels % LANES == out_channels % LANES == 0 and has_enough_tiles and fills_tiles


def _route_convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not (stride == padding == dilation == (1, 1) and groups == 1) or torch.is_autocast_enabled("cpu"):
        return None
    if not (_are_plain_tensors(input, weight) and _is_channels_last(input)):
        return None
    if weight.shape[1:] != (input.shape[1], 3, 3) or not is_winograd_faster(input.shape, len(weight)):
        return None
    output = WinogradConvolution.apply(input, weight)
    return output if bias is None else output.add_(bias[:, None, None])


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
    running_moments: Any = running_mean, running_var
    vectors: Any = (weight, bias) if training and running_mean is None else (weight, bias, *running_moments)
    if not (_are_plain_tensors(input, *vectors) and _is_channels_last(input)):
        return None
    channels = input.shape[1]
    if channels % LANES or input.numel() < max(MIN_BATCH_NORM_ELEMENTS, 2 * channels):
        return None
    if any(vector.shape != (channels,) for vector in vectors) or any(vector.requires_grad for vector in vectors[2:]):
        return None  # PyTorch raises the error
    with get_execution_path().guard(NUMBA):
        moments = compute_batch_moments(input, running_mean, running_var, momentum) if training else running_moments

    def apply_layer(relu: bool, shortcut: Tensor | None = None) -> Tensor:
        return BatchNorm.apply(input, weight, bias, shortcut, *moments, training, eps, relu)

    return DeferredNorm(apply_layer, lambda shortcut: _are_plain_tensors(shortcut) and has_same_layout(shortcut, input))


class CpuRouter(LayerRouter):
    """Replace the calls that a Numba kernel supports."""

    handlers = {torch.conv2d: _route_convolution, F.batch_norm: _route_batch_norm}  # noqa: RUF012
