"""Channels-last GroupNorm with an optional ReLU, in which each copy has its own scale and shift."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.kernels import guard_triton_backward
from bench.utils.fast_paths import get_execution_path

MAX_CHANNELS = 512  # and a power of two
TILE_SIZE = 2048  # elements


@triton.jit
def _compute_group_means(
    sums: tl.tensor, PIXELS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr
) -> tl.tensor:
    """Return the mean of each channel's group, given each channel's sum over pixels."""
    group_size: tl.constexpr = CHANNELS // GROUPS
    means = tl.sum(tl.reshape(sums, (GROUPS, group_size)), 1) / (PIXELS * group_size)
    return tl.reshape(tl.broadcast_to(means[:, None], (GROUPS, group_size)), (CHANNELS,))


@triton.jit
def _forward(
    images: tl.tensor, scales: tl.tensor, shifts: tl.tensor, output: tl.tensor, moments: tl.tensor,
    image_count: tl.tensor, scale_stride: tl.tensor, shift_stride: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr, EPS: tl.constexpr, RELU: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    image, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    row = tl.arange(0, ROWS)[:, None]
    tile = row * CHANNELS + channel[None, :]
    images += image * (PIXELS * CHANNELS)
    output += image * (PIXELS * CHANNELS)
    # Sums are taken around a value of the group, or the variance would cancel where the mean is large.
    pivot = tl.load(images + channel // (CHANNELS // GROUPS) * (CHANNELS // GROUPS)).to(tl.float32)
    sums, squares = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, PIXELS, ROWS):
        mask = start + row < PIXELS
        centered = tl.where(
            mask, tl.load(images + start * CHANNELS + tile, mask, 0.0).to(tl.float32) - pivot[None, :], 0.0
        )
        sums += centered
        squares += centered * centered
    offset = _compute_group_means(tl.sum(sums, 0), PIXELS, CHANNELS, GROUPS)
    variance = tl.maximum(_compute_group_means(tl.sum(squares, 0), PIXELS, CHANNELS, GROUPS) - offset * offset, 0.0)
    mean, inverse_std = pivot + offset, tl.rsqrt(variance + EPS)
    tl.store(moments + image * 2 * CHANNELS + channel, mean)
    tl.store(moments + (image * 2 + 1) * CHANNELS + channel, inverse_std)
    scale = tl.load(scales + image // image_count * scale_stride + channel)[None, :]
    shift = tl.load(shifts + image // image_count * shift_stride + channel)[None, :]
    for start in range(0, PIXELS, ROWS):
        mask = start + row < PIXELS
        values = tl.load(images + start * CHANNELS + tile, mask, 0.0).to(tl.float32)
        values = (values - mean[None, :]) * inverse_std[None, :] * scale + shift
        if RELU:
            values = tl.where(values < 0, 0.0, values)  # keeps a NaN, as PyTorch does
        tl.store(output + start * CHANNELS + tile, values.to(output.dtype.element_ty), mask)


@triton.jit
def _load_backward_inputs(
    images: tl.tensor, gradient: tl.tensor, mask: tl.tensor,
    mean: tl.tensor, inverse_std: tl.tensor, scale: tl.tensor, shift: tl.tensor, RELU: tl.constexpr,
) -> tuple:  # fmt: skip
    normalized = (tl.load(images, mask, 0.0).to(tl.float32) - mean) * inverse_std
    output_grad = tl.load(gradient, mask, 0.0).to(tl.float32)
    if RELU:
        output_grad = tl.where(normalized * scale[None, :] + shift > 0, output_grad, 0.0)
    return normalized, output_grad


@triton.jit
def _backward(
    images: tl.tensor, scales: tl.tensor, shifts: tl.tensor, gradient: tl.tensor, moments: tl.tensor,
    input_grad: tl.tensor, weight_grad: tl.tensor, image_count: tl.tensor,
    scale_stride: tl.tensor, shift_stride: tl.tensor,
    PIXELS: tl.constexpr, CHANNELS: tl.constexpr, GROUPS: tl.constexpr, RELU: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    image, channel = tl.program_id(0).to(tl.int64), tl.arange(0, CHANNELS)
    row = tl.arange(0, ROWS)[:, None]
    tile = row * CHANNELS + channel[None, :]
    images += image * (PIXELS * CHANNELS)
    gradient += image * (PIXELS * CHANNELS)
    input_grad += image * (PIXELS * CHANNELS)
    mean = tl.load(moments + image * 2 * CHANNELS + channel)[None, :]
    inverse_std = tl.load(moments + (image * 2 + 1) * CHANNELS + channel)[None, :]
    scale = tl.load(scales + image // image_count * scale_stride + channel)
    shift = tl.load(shifts + image // image_count * shift_stride + channel)[None, :]
    sums, products = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for start in range(0, PIXELS, ROWS):
        offsets, mask = start * CHANNELS + tile, start + row < PIXELS
        normalized, output_grad = _load_backward_inputs(
            images + offsets, gradient + offsets, mask, mean, inverse_std, scale, shift, RELU
        )
        sums += output_grad
        products += output_grad * normalized
    shift_grad, scale_grad = tl.sum(sums, 0), tl.sum(products, 0)
    tl.store(weight_grad + image * CHANNELS + channel, scale_grad)
    tl.store(weight_grad + (tl.num_programs(0) + image) * CHANNELS + channel, shift_grad)
    mean_term = _compute_group_means(shift_grad * scale, PIXELS, CHANNELS, GROUPS)[None, :]
    variance_term = _compute_group_means(scale_grad * scale, PIXELS, CHANNELS, GROUPS)[None, :]
    for start in range(0, PIXELS, ROWS):
        offsets, mask = start * CHANNELS + tile, start + row < PIXELS
        normalized, output_grad = _load_backward_inputs(
            images + offsets, gradient + offsets, mask, mean, inverse_std, scale, shift, RELU
        )
        result = (output_grad * scale[None, :] - mean_term - normalized * variance_term) * inverse_std
        tl.store(input_grad + offsets, result.to(input_grad.dtype.element_ty), mask)


class GroupNorm(torch.autograd.Function):
    """Normalize images of shape (copies, images, height, width, channels) with weights of shape (copies, channels)."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, scales: Tensor, shifts: Tensor, groups: int, eps: float, relu: bool
    ) -> Tensor:
        copies, image_count, height, width, channels = images.shape
        output, rows = torch.empty_like(images), TILE_SIZE // channels
        moments = images.new_empty(copies, image_count, 2, channels, dtype=torch.float32)
        layout = image_count, scales.stride(0), shifts.stride(0), height * width, channels, groups
        _forward[(copies * image_count,)](images, scales, shifts, output, moments, *layout, eps, relu, rows)
        ctx.execution_path = get_execution_path()
        ctx.save_for_backward(images, scales, shifts, moments)
        ctx.settings = (*layout, relu, rows)
        return output

    @staticmethod
    @guard_triton_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, scales, shifts, moments = ctx.saved_tensors
        copies, image_count, *_, channels = images.shape
        input_grad, weight_grad = torch.empty_like(images), moments.new_empty(2, copies, image_count, channels)
        _backward[(copies * image_count,)](
            images, scales, shifts, gradient.contiguous(), moments, input_grad, weight_grad, *ctx.settings
        )
        return input_grad, *(weight_grad.sum(2) if image_count > 1 else weight_grad.squeeze(2)), None, None, None
