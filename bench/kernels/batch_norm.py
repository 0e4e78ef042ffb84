"""Channels-last BatchNorm, with the shortcut's addition and the ReLU that follow it in the same pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.kernels import guard_triton_backward
from bench.utils.fast_paths import get_execution_path

TILE_SIZE = 4096  # elements
TARGET_PROGRAM_COUNT = 1024  # to fill the GPU
REDUCTION_CHANNELS = 8


@triton.jit
def _locate_tile(
    start: tl.tensor, pixels: tl.tensor, channels: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple:
    """Return this program's channels, their offsets in ROWS pixels from `start`, and the bounds mask."""
    channel = tl.program_id(0) % (channels // WIDTH) * WIDTH + tl.arange(0, WIDTH)
    row = start + tl.arange(0, ROWS)[:, None]
    return channel, row * channels + channel[None, :], row < pixels


@triton.jit
def _sum_values(
    images: tl.tensor, partial_sums: tl.tensor, pixels: tl.tensor, channels: tl.tensor, spans: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    span = tl.program_id(0) // (channels // WIDTH)
    channel, _, _ = _locate_tile(0, pixels, channels, ROWS, WIDTH)
    # Sums are taken around a value of the channel, or the variance would cancel where the mean is large.
    pivot = tl.load(images + pixels // 3 * channels + channel).to(tl.float32)[None, :]
    sums, squares = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(span * ROWS, pixels, spans * ROWS):
        _channel, offsets, mask = _locate_tile(start, pixels, channels, ROWS, WIDTH)
        centered = tl.where(mask, tl.load(images + offsets, mask, 0.0).to(tl.float32) - pivot, 0.0)
        sums += centered
        squares += centered * centered
    tl.store(partial_sums + span * channels + channel, tl.sum(sums, 0))
    tl.store(partial_sums + (spans + span) * channels + channel, tl.sum(squares, 0))


@triton.jit
def _reduce_moments(
    images: tl.tensor, partial_sums: tl.tensor, moments: tl.tensor, running_mean: tl.tensor,
    running_variance: tl.tensor, momentum: tl.tensor, pixels: tl.tensor, channels: tl.tensor, spans: tl.tensor,
    SPANS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel, offsets, mask = _locate_tile(0, spans, channels, SPANS, WIDTH)
    offset = tl.sum(tl.load(partial_sums + offsets, mask, 0.0), 0) / pixels
    square = tl.sum(tl.load(partial_sums + spans * channels + offsets, mask, 0.0), 0) / pixels
    mean = tl.load(images + pixels // 3 * channels + channel).to(tl.float32) + offset
    variance = tl.maximum(square - offset * offset, 0.0)
    tl.store(moments + channel, mean)
    tl.store(moments + channels + channel, variance)
    if running_mean is not None:
        old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
        tl.debug_barrier()  # several threads hold one channel, and all must read before any writes
        tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
        tl.store(
            running_variance + channel, old_variance + momentum * (variance * pixels / (pixels - 1) - old_variance)
        )


@triton.jit
def _load_weights(weights: tl.tuple, eps: tl.tensor, channel: tl.tensor) -> tuple:
    """Load the mean, variance, scale and shift, and convert the variance to an inverse standard deviation."""
    mean, inverse_std = tl.load(weights[0] + channel), tl.rsqrt(tl.load(weights[1] + channel) + eps)
    scale, shift = tl.load(weights[2] + channel), tl.load(weights[3] + channel)
    return mean[None, :], inverse_std[None, :], scale[None, :], shift[None, :]


@triton.jit
def _forward(
    images: tl.tensor, shortcut: tl.tensor, output: tl.tensor, weights: tl.tuple, eps: tl.tensor,
    pixels: tl.tensor, channels: tl.tensor, RELU: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    channel, offsets, mask = _locate_tile(tl.program_id(0) // (channels // WIDTH) * ROWS, pixels, channels, ROWS, WIDTH)
    mean, inverse_std, scale, shift = _load_weights(weights, eps, channel)
    values = (tl.load(images + offsets, mask, 0.0).to(tl.float32) - mean) * inverse_std * scale + shift
    if shortcut is not None:
        values += tl.load(shortcut + offsets, mask, 0.0).to(tl.float32)
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # keeps a NaN, as PyTorch does
    tl.store(output + offsets, values.to(output.dtype.element_ty), mask)


@triton.jit
def _sum_gradients(
    images: tl.tensor, gradient: tl.tensor, output: tl.tensor, shortcut_grad: tl.tensor, partial_sums: tl.tensor,
    weights: tl.tuple, eps: tl.tensor, pixels: tl.tensor, channels: tl.tensor, spans: tl.tensor,
    RELU: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sum the gradients of scale and shift. The ReLU mask is recomputed, or read from `output` after a shortcut."""
    span = tl.program_id(0) // (channels // WIDTH)
    channel, _, _ = _locate_tile(0, pixels, channels, ROWS, WIDTH)
    mean, inverse_std, scale, shift = _load_weights(weights, eps, channel)
    sums, products = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for start in range(span * ROWS, pixels, spans * ROWS):
        _channel, offsets, mask = _locate_tile(start, pixels, channels, ROWS, WIDTH)
        normalized = (tl.load(images + offsets, mask, 0.0).to(tl.float32) - mean) * inverse_std
        output_grad = tl.load(gradient + offsets, mask, 0.0).to(tl.float32)
        if output is not None:
            output_grad = tl.where(tl.load(output + offsets, mask, 0.0) > 0, output_grad, 0.0)
            tl.store(shortcut_grad + offsets, output_grad.to(shortcut_grad.dtype.element_ty), mask)
        if RELU:
            output_grad = tl.where(normalized * scale + shift > 0, output_grad, 0.0)
        sums += output_grad
        products += output_grad * normalized
    tl.store(partial_sums + span * channels + channel, tl.sum(products, 0))
    tl.store(partial_sums + (spans + span) * channels + channel, tl.sum(sums, 0))


@triton.jit
def _backward(
    images: tl.tensor, gradient: tl.tensor, totals: tl.tensor, input_grad: tl.tensor, weights: tl.tuple, eps: tl.tensor,
    pixels: tl.tensor, channels: tl.tensor, RELU: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the input's gradient. With batch statistics, `totals` holds the gradients of scale and shift."""
    channel, offsets, mask = _locate_tile(tl.program_id(0) // (channels // WIDTH) * ROWS, pixels, channels, ROWS, WIDTH)
    mean, inverse_std, scale, shift = _load_weights(weights, eps, channel)
    normalized = (tl.load(images + offsets, mask, 0.0).to(tl.float32) - mean) * inverse_std
    output_grad = tl.load(gradient + offsets, mask, 0.0).to(tl.float32)
    if RELU:
        output_grad = tl.where(normalized * scale + shift > 0, output_grad, 0.0)
    if totals is not None:
        variance_term = (tl.load(totals + channel) / pixels)[None, :]
        output_grad -= (tl.load(totals + channels + channel) / pixels)[None, :] + normalized * variance_term
    tl.store(input_grad + offsets, (output_grad * (scale * inverse_std)).to(input_grad.dtype.element_ty), mask)


def is_supported_input(images: Tensor) -> bool:
    """Return whether the kernels support the layout, size and dtype of `images`."""
    if images.dim() != 4 or not images.is_contiguous(memory_format=torch.channels_last):
        return False
    has_valid_size = images.shape[1] % REDUCTION_CHANNELS == 0 and images.shape[1] < images.numel() < 1 << 30
    return has_valid_size and images.dtype in (torch.float32, torch.bfloat16)


class _Tiling:
    """The launch grids and tile sizes for one input. A span is the set of pixels that one program sums."""

    def __init__(self, images: Tensor) -> None:
        channels = images.shape[1]
        width = min(channels & -channels, 128)
        pixels, rows, columns = images.numel() // channels, TILE_SIZE // width, channels // width
        self.size, self.tile = (pixels, channels), (rows, width)
        self.grid = (triton.cdiv(pixels, rows) * columns,)
        # Spans are summed afterwards, not with atomics, so that the result is deterministic.
        self.spans = max(1, min(pixels // (2 * rows), TARGET_PROGRAM_COUNT // columns, 512))
        self.span_grid = (self.spans * columns,)
        self.sums_shape = 2, self.spans, channels


def compute_batch_moments(
    images: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, momentum: float
) -> Tensor:
    """Return each channel's mean and biased variance, and update the running ones. `BatchNorm` adds their gradient."""
    tiling, channels = _Tiling(images), images.shape[1]
    partial_sums = images.new_empty(tiling.sums_shape, dtype=torch.float32)
    moments = partial_sums.new_empty(2, channels)
    _sum_values[tiling.span_grid](images, partial_sums, *tiling.size, tiling.spans, *tiling.tile)
    reduction_tile = max(64, triton.next_power_of_2(tiling.spans)), REDUCTION_CHANNELS
    inputs = images, partial_sums, moments, running_mean, running_variance, momentum
    _reduce_moments[(channels // REDUCTION_CHANNELS,)](*inputs, *tiling.size, tiling.spans, *reduction_tile)
    return moments


class BatchNorm(torch.autograd.Function):
    """Compute ReLU(normalized images + shortcut), where the shortcut and the ReLU are both optional."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None,
        mean: Tensor, variance: Tensor, is_training: bool, eps: float, relu: bool,
    ) -> Tensor:  # fmt: skip
        tiling, output = _Tiling(images), torch.empty_like(images)
        weights = mean, variance, scale, shift
        _forward[tiling.grid](images, shortcut, output, weights, eps, *tiling.size, relu, *tiling.tile)
        ctx.execution_path = get_execution_path()
        ctx.save_for_backward(images, scale, shift, output if relu and shortcut is not None else None)
        # Not among the saved tensors: PyTorch too lets running moments change before the backward pass.
        ctx.moments, ctx.settings = (mean, variance), (is_training, eps, relu)
        return output

    @staticmethod
    @guard_triton_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, scale, shift, output), (is_training, eps, relu) = ctx.saved_tensors, ctx.settings
        tiling, weights, relu = _Tiling(images), (*ctx.moments, scale, shift), relu and output is None
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        output_grad = gradient if output is None else torch.empty_like(images)
        partial_sums = scale.new_empty(tiling.sums_shape)
        tensors = images, gradient, output, output_grad, partial_sums
        _sum_gradients[tiling.span_grid](*tensors, weights, eps, *tiling.size, tiling.spans, relu, *tiling.tile)
        totals, input_grad = partial_sums.sum(1), torch.empty_like(images) if ctx.needs_input_grad[0] else None
        if input_grad is not None:
            buffers = images, output_grad, totals if is_training else None, input_grad
            _backward[tiling.grid](*buffers, weights, eps, *tiling.size, relu, *tiling.tile)
        return input_grad, *totals, output_grad if ctx.needs_input_grad[3] else None, *[None] * 5
