"""A convolution in which each copy has its own weights, as matrix products over gathered pixels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.kernels import guard_triton_backward
from bench.utils.fast_paths import get_execution_path

TARGET_PROGRAM_COUNT = 1024  # to fill the GPU


@triton.jit
def _convolve(
    source: tl.tensor, taps: tl.tensor, target: tl.tensor, pixels: tl.tensor,
    SOURCE_H: tl.constexpr, SOURCE_W: tl.constexpr, SOURCE_C: tl.constexpr,
    TARGET_H: tl.constexpr, TARGET_W: tl.constexpr, TARGET_C: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr, BACKWARD: tl.constexpr,
    TILE_PIXELS: tl.constexpr, TILE_SOURCE: tl.constexpr, TILE_TARGET: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the output from the input or, with BACKWARD, the input's gradient from the output's."""
    copy = tl.program_id(2).to(tl.int64)
    pixel = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channel = tl.program_id(1) * TILE_TARGET + tl.arange(0, TILE_TARGET)
    image, row, column = pixel // (TARGET_H * TARGET_W), pixel // TARGET_W % TARGET_H, pixel % TARGET_W
    source += copy * (pixels // (TARGET_H * TARGET_W)) * (SOURCE_H * SOURCE_W * SOURCE_C)
    taps += copy * (KERNEL * KERNEL * SOURCE_C * TARGET_C)
    chunks: tl.constexpr = (SOURCE_C + TILE_SOURCE - 1) // TILE_SOURCE
    total = tl.zeros((TILE_PIXELS, TILE_TARGET), tl.float32)
    for index in range(KERNEL * KERNEL * chunks):
        tap = index // chunks
        source_channel = index % chunks * TILE_SOURCE + tl.arange(0, TILE_SOURCE)
        if BACKWARD:
            y, x = row + PADDING - tap // KERNEL, column + PADDING - tap % KERNEL
            mask = (y >= 0) & (x >= 0) & (y % STRIDE == 0) & (x % STRIDE == 0)
            y, x = y // STRIDE, x // STRIDE
            tap_offsets = source_channel[:, None] * TARGET_C + channel[None, :]
        else:
            y, x = row * STRIDE - PADDING + tap // KERNEL, column * STRIDE - PADDING + tap % KERNEL
            mask = (y >= 0) & (x >= 0)
            tap_offsets = source_channel[:, None] + channel[None, :] * SOURCE_C
        mask = mask & (y < SOURCE_H) & (x < SOURCE_W) & (pixel < pixels)
        start = ((image * SOURCE_H + y) * SOURCE_W + x) * SOURCE_C
        has_source_channel = source_channel < SOURCE_C
        values = tl.load(
            source + start[:, None] + source_channel[None, :], mask[:, None] & has_source_channel[None, :], 0.0
        )
        has_weight = has_source_channel[:, None] & (channel < TARGET_C)[None, :]
        total = tl.dot(values, tl.load(taps + tap * (SOURCE_C * TARGET_C) + tap_offsets, has_weight, 0.0), total)
    target += (copy * pixels + pixel[:, None]) * TARGET_C + channel[None, :]
    tl.store(target, total.to(target.dtype.element_ty), (pixel < pixels)[:, None] & (channel < TARGET_C)[None, :])


@triton.jit
def _sum_weight_gradient_span(
    images: tl.tensor, gradient: tl.tensor, partial_sums: tl.tensor, pixels: tl.tensor, span: tl.tensor,
    IN_H: tl.constexpr, IN_W: tl.constexpr, IN_C: tl.constexpr,
    OUT_H: tl.constexpr, OUT_W: tl.constexpr, OUT_C: tl.constexpr,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    TILE_PIXELS: tl.constexpr, TILE_TERMS: tl.constexpr, TILE_OUT: tl.constexpr,
) -> None:  # fmt: skip
    """Sum over one span of a copy's output pixels. A term is one tap of one input channel."""
    copy, span_index = tl.program_id(2).to(tl.int64), tl.program_id(1)
    terms: tl.constexpr = KERNEL * KERNEL * IN_C
    term_tiles: tl.constexpr = (terms + TILE_TERMS - 1) // TILE_TERMS
    term = tl.program_id(0) % term_tiles * TILE_TERMS + tl.arange(0, TILE_TERMS)
    channel = tl.program_id(0) // term_tiles * TILE_OUT + tl.arange(0, TILE_OUT)
    tap, source_channel = term // IN_C, term % IN_C
    images += copy * (pixels // (OUT_H * OUT_W)) * (IN_H * IN_W * IN_C)
    gradient += copy * pixels * OUT_C
    total = tl.zeros((TILE_TERMS, TILE_OUT), tl.float32)
    for offset in range(0, span, TILE_PIXELS):
        pixel = span_index * span + offset + tl.arange(0, TILE_PIXELS)
        y = (pixel // OUT_W % OUT_H * STRIDE - PADDING)[:, None] + (tap // KERNEL)[None, :]
        x = (pixel % OUT_W * STRIDE - PADDING)[:, None] + (tap % KERNEL)[None, :]
        has_pixel = (pixel < pixels)[:, None]
        mask = has_pixel & (tap < KERNEL * KERNEL)[None, :] & (y >= 0) & (y < IN_H) & (x >= 0) & (x < IN_W)
        start = (((pixel // (OUT_H * OUT_W))[:, None] * IN_H + y) * IN_W + x) * IN_C
        values = tl.load(images + start + source_channel[None, :], mask, 0.0)
        output_grad = tl.load(
            gradient + pixel[:, None] * OUT_C + channel[None, :], has_pixel & (channel < OUT_C)[None, :], 0.0
        )
        total = tl.dot(tl.trans(values), output_grad, total)
    partial_sums += (copy * tl.num_programs(1) + span_index) * (OUT_C * terms)
    offsets = channel[None, :] * terms + (source_channel * (KERNEL * KERNEL) + tap)[:, None]
    tl.store(partial_sums + offsets, total, (term < terms)[:, None] & (channel < OUT_C)[None, :])


def _choose_tile_size(channels: int) -> int:
    return min(64, max(16, triton.next_power_of_2(channels)))


def _launch_convolution(
    source: Tensor, taps: Tensor, target: Tensor, geometry: tuple[int, int, int], backward: bool
) -> Tensor:
    # At most 128 bytes of a pixel at a time, to fit the shared memory of smaller GPUs.
    tiles = min(_choose_tile_size(source.shape[-1]), 128 // source.element_size()), _choose_tile_size(target.shape[-1])
    pixels = target[0, ..., 0].numel()
    tile_pixels = 128 if pixels > 64 else 64
    grid = triton.cdiv(pixels, tile_pixels), triton.cdiv(target.shape[-1], tiles[1]), len(source)
    sizes = (*source.shape[2:], *target.shape[2:])
    _convolve[grid](source, taps, target, pixels, *sizes, *geometry, backward, tile_pixels, *tiles)
    return target


class Convolution(torch.autograd.Function):
    """Convolve images (copies, images, height, width, channels) with weights (copies, out, in, size, size)."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weights: Tensor, stride: int, padding: int) -> Tensor:
        copies, out_channels, in_channels, kernel_size, _ = weights.shape
        taps = images.new_empty(copies, kernel_size, kernel_size, out_channels, in_channels)
        taps.copy_(weights.permute(0, 3, 4, 1, 2))
        ctx.execution_path = get_execution_path()
        ctx.save_for_backward(images, taps)
        ctx.geometry = kernel_size, stride, padding
        output_size = [(length + 2 * padding - kernel_size) // stride + 1 for length in images.shape[2:4]]
        output = images.new_empty(*images.shape[:2], *output_size, out_channels)
        return _launch_convolution(images, taps, output, ctx.geometry, False)

    @staticmethod
    @guard_triton_backward
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, taps), gradient = ctx.saved_tensors, gradient.contiguous()
        input_grad = torch.empty_like(images) if ctx.needs_input_grad[0] else None
        if input_grad is not None:
            _launch_convolution(gradient, taps, input_grad, ctx.geometry, True)
        weight_grad = _sum_weight_gradient(images, gradient, ctx.geometry) if ctx.needs_input_grad[1] else None
        return input_grad, weight_grad, None, None


def _sum_weight_gradient(images: Tensor, gradient: Tensor, geometry: tuple[int, int, int]) -> Tensor:
    copies, in_channels, out_channels, kernel_size = len(images), images.shape[-1], gradient.shape[-1], geometry[0]
    pixels, tile_pixels, tile_terms = gradient[0, ..., 0].numel(), 64, 64
    tile_out = _choose_tile_size(out_channels)
    tiles = triton.cdiv(kernel_size * kernel_size * in_channels, tile_terms) * triton.cdiv(out_channels, tile_out)
    # Spans are summed afterwards, not with atomics, so that the result is deterministic.
    spans = max(1, min(TARGET_PROGRAM_COUNT // (copies * tiles), pixels // 1024))
    span = triton.cdiv(pixels, spans * tile_pixels) * tile_pixels
    weight_shape = out_channels, in_channels, kernel_size, kernel_size
    partial_sums = images.new_empty(copies, spans, *weight_shape, dtype=torch.float32)
    constants = *images.shape[2:], *gradient.shape[2:], *geometry, tile_pixels, tile_terms, tile_out
    _sum_weight_gradient_span[tiles, spans, copies](images, gradient, partial_sums, pixels, span, *constants)
    return partial_sums.sum(1) if spans > 1 else partial_sums.squeeze(1)
