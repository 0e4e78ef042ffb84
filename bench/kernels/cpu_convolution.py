"""Winograd's F(4×4, 3×3) convolution on channels-last fp32 images, compiled by Numba (Lavin and Gray 2016).

Each 6×6 tile of the input and each 3×3 filter is transformed to 36 components. One matrix product per component then
gives a 4×4 tile of the output, with a quarter of the multiplications of a direct convolution. Tiles are processed in
chunks that stay in the cache. The filters are transformed in every call, so no cached copy can become stale.

In the kernels, `shape` is (images, height, width), and a chunk's buffer has the layout (components, tiles, channels).
"""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from bench.kernels.simd import (
    LANES,
    Vector,
    broadcast,
    compile_inline,
    compile_kernel,
    count_threads,
    gather,
    launch_kernel,
    load,
    load_broadcast,
    store,
)
from bench.utils.fast_paths import NUMBA, get_execution_path

type Shape = tuple[int, int, int]
COMPONENTS = 36
BLOCK_ROWS = 6  # of a matrix product; their accumulators fill 12 of AVX2's 16 registers
# The interpolation points are 0, ±P, ±Q and infinity. These round several times less than the usual 1 and 2.
P, Q = 0.625, 1.5
ZERO_SCALE, P_SCALE, Q_SCALE = 1 / (P * Q) ** 2, 0.5 / (P * P * (P * P - Q * Q)), 0.5 / (Q * Q * (Q * Q - P * P))
_FILTER_ROWS = np.array([
    [ZERO_SCALE, 0, 0],
    *([scale, scale * x, scale * x * x] for x, scale in ((P, P_SCALE), (-P, P_SCALE), (Q, Q_SCALE), (-Q, Q_SCALE))),
    [0, 0, 1],
])  # fmt: skip
_FILTER_GRADIENT_TRANSFORM = np.kron(_FILTER_ROWS.T, _FILTER_ROWS.T).astype(np.float32)  # (9, components)


@compile_inline
def _transform_filter_line(g0: Vector, g1: Vector, g2: Vector) -> tuple:
    """Multiply by `_FILTER_ROWS`."""
    even_p, odd_p = broadcast(P_SCALE) * (g0 + broadcast(P * P) * g2), broadcast(P_SCALE * P) * g1
    even_q, odd_q = broadcast(Q_SCALE) * (g0 + broadcast(Q * Q) * g2), broadcast(Q_SCALE * Q) * g1
    return broadcast(ZERO_SCALE) * g0, even_p + odd_p, even_p - odd_p, even_q + odd_q, even_q - odd_q, g2


@compile_inline
def _transform_input_line(x0: Vector, x1: Vector, x2: Vector, x3: Vector, x4: Vector, x5: Vector) -> tuple:
    p, q, p2, q2 = broadcast(P), broadcast(Q), broadcast(P * P), broadcast(Q * Q)
    even_p, odd_p, even_q, odd_q = x4 - q2 * x2, x3 - q2 * x1, x4 - p2 * x2, x3 - p2 * x1
    first, last = even_p - p2 * (x2 - q2 * x0), x5 - q2 * x3 - p2 * odd_p
    return first, even_p + p * odd_p, even_p - p * odd_p, even_q + q * odd_q, even_q - q * odd_q, last


@compile_inline
def _transform_gradient_line(y0: Vector, y1: Vector, y2: Vector, y3: Vector) -> tuple:
    """Apply the transpose of `_transform_output_line`."""
    p, q, p2, q2 = broadcast(P), broadcast(Q), broadcast(P * P), broadcast(Q * Q)
    even_p, odd_p, even_q, odd_q = y0 + p2 * y2, y1 + p2 * y3, y0 + q2 * y2, y1 + q2 * y3
    return y0, even_p + p * odd_p, even_p - p * odd_p, even_q + q * odd_q, even_q - q * odd_q, y3


@compile_inline
def _transform_output_line(m0: Vector, m1: Vector, m2: Vector, m3: Vector, m4: Vector, m5: Vector) -> tuple:
    p2, q2 = broadcast(P * P), broadcast(Q * Q)
    even_p, odd_p, even_q, odd_q = m1 + m2, broadcast(P) * (m1 - m2), m3 + m4, broadcast(Q) * (m3 - m4)
    return m0 + even_p + even_q, odd_p + odd_q, p2 * even_p + q2 * even_q, m5 + p2 * odd_p + q2 * odd_q


@compile_inline
def _load_four(address: int, index: int, stride: int) -> tuple:
    first, second = load(address, index), load(address, index + stride)
    return first, second, load(address, index + 2 * stride), load(address, index + 3 * stride)


@compile_inline
def _load_six(address: int, index: int, stride: int) -> tuple:
    x0, x1, x2, x3 = _load_four(address, index, stride)
    return x0, x1, x2, x3, load(address, index + 4 * stride), load(address, index + 5 * stride)


@compile_inline
def _store_six(address: int, index: int, stride: int, vectors: tuple) -> None:
    x0, x1, x2, x3, x4, x5 = vectors
    store(address, index, x0)
    store(address, index + stride, x1)
    store(address, index + 2 * stride, x2)
    store(address, index + 3 * stride, x3)
    store(address, index + 4 * stride, x4)
    store(address, index + 5 * stride, x5)


@compile_inline
def _load_padded(is_inside: bool, address: int, index: int) -> Vector:
    return load(address, index) if is_inside else broadcast(0.0)


@compile_inline
def _count_tiles(shape: Shape) -> int:
    return shape[0] * ((shape[1] + 3) // 4) * ((shape[2] + 3) // 4)


@compile_inline
def _locate_tile(tile: int, shape: Shape) -> tuple[int, int, int]:
    """Return the row, the column and the flat index of the first output pixel of `tile`."""
    _, height, width = shape
    row_count, column_count = (height + 3) // 4, (width + 3) // 4
    image, top, left = tile // column_count // row_count, tile // column_count % row_count * 4, tile % column_count * 4
    return top, left, (image * height + top) * width + left


@compile_kernel
def _transform_filters(
    thread: int, thread_count: int, weight: int, strides: tuple, filters: int, in_channels: int, out_channels: int,
    scratch: int,
) -> None:  # fmt: skip
    """Write `filters` in the layout (components, output channels / LANES, input channels, LANES), with padding."""
    (out_stride, in_stride, row_stride, column_stride), scratch = strides, scratch + 4 * thread * COMPONENTS * LANES
    vector_count, stride = out_channels // LANES * in_channels, out_channels * in_channels + LANES
    for vector in range(vector_count * thread // thread_count, vector_count * (thread + 1) // thread_count):
        for row in range(3):
            index = vector // in_channels * LANES * out_stride + vector % in_channels * in_stride + row * row_stride
            g0, g1 = gather(weight, index, out_stride), gather(weight, index + column_stride, out_stride)
            line = _transform_filter_line(g0, g1, gather(weight, index + 2 * column_stride, out_stride))
            _store_six(scratch, row * 6 * LANES, LANES, line)
        for column in range(6):
            g0, g1, g2, _ = _load_four(scratch, column * LANES, 6 * LANES)
            _store_six(filters, column * stride + vector * LANES, 6 * stride, _transform_filter_line(g0, g1, g2))


@compile_kernel
def _transform_tiles(
    images: int, shape: Shape, channels: int, start: int, count: int, buffer: int, stride: int, scratch: int,
    is_gradient: bool,
) -> None:  # fmt: skip
    """Transform `count` tiles from `start` into `buffer`: 6×6 ones of an input, or 4×4 ones of an output's gradient."""
    _, height, width = shape
    margin = 0 if is_gradient else 1
    for tile in range(count):
        top, left, pixel = _locate_tile(start + tile, shape)
        for block in range(channels // LANES):
            for row in range(-margin, 4 + margin):
                index, is_inside = (pixel + row * width) * channels + block * LANES, 0 <= top + row < height
                x0 = _load_padded(is_inside, images, index)
                x1 = _load_padded(is_inside & (left + 1 < width), images, index + channels)
                x2 = _load_padded(is_inside & (left + 2 < width), images, index + 2 * channels)
                x3 = _load_padded(is_inside & (left + 3 < width), images, index + 3 * channels)
                if is_gradient:
                    _store_six(scratch, row * 6 * LANES, LANES, _transform_gradient_line(x0, x1, x2, x3))
                else:
                    before = _load_padded(is_inside & (left > 0), images, index - channels)
                    after = _load_padded(is_inside & (left + 4 < width), images, index + 4 * channels)
                    line = _transform_input_line(before, x0, x1, x2, x3, after)
                    _store_six(scratch, (row + 1) * 6 * LANES, LANES, line)
            for column in range(6):
                if is_gradient:
                    line = _transform_gradient_line(*_load_four(scratch, column * LANES, 6 * LANES))
                else:
                    line = _transform_input_line(*_load_six(scratch, column * LANES, 6 * LANES))
                _store_six(buffer, column * stride + tile * channels + block * LANES, 6 * stride, line)


@compile_inline
def _write_output_tiles(
    output: int, shape: Shape, channels: int, start: int, count: int, buffer: int, stride: int, scratch: int
) -> None:
    _, height, width = shape
    for tile in range(count):
        top, left, pixel = _locate_tile(start + tile, shape)
        for block in range(channels // LANES):
            for column in range(6):
                index = column * stride + tile * channels + block * LANES
                y0, y1, y2, y3 = _transform_output_line(*_load_six(buffer, index, 6 * stride))
                store(scratch, column * LANES, y0)
                store(scratch, (6 + column) * LANES, y1)
                store(scratch, (12 + column) * LANES, y2)
                store(scratch, (18 + column) * LANES, y3)
            for row in range(min(4, height - top)):
                y0, y1, y2, y3 = _transform_output_line(*_load_six(scratch, row * 6 * LANES, LANES))
                index = (pixel + row * width) * channels + block * LANES
                store(output, index, y0)
                if left + 1 < width:
                    store(output, index + channels, y1)
                if left + 2 < width:
                    store(output, index + 2 * channels, y2)
                if left + 3 < width:
                    store(output, index + 3 * channels, y3)


@compile_inline
def _accumulate_block(
    sums: tuple, depth: int, left: int, index: int, row_stride: int, step: int, right: int, right_index: int,
    right_step: int,
) -> tuple:  # fmt: skip
    """Add to `sums` the product of `BLOCK_ROWS` rows of the matrix `left` and `LANES` columns of the matrix `right`."""
    s0, s1, s2, s3, s4, s5 = sums
    for inner in range(depth):
        vector, position = load(right, right_index + inner * right_step), index + inner * step
        s0 = s0 + load_broadcast(left, position) * vector
        s1 = s1 + load_broadcast(left, position + row_stride) * vector
        s2 = s2 + load_broadcast(left, position + 2 * row_stride) * vector
        s3 = s3 + load_broadcast(left, position + 3 * row_stride) * vector
        s4 = s4 + load_broadcast(left, position + 4 * row_stride) * vector
        s5 = s5 + load_broadcast(left, position + 5 * row_stride) * vector
    return s0, s1, s2, s3, s4, s5


@compile_inline
def _get_buffers(buffers: int, thread: int, stride: int) -> tuple[int, int, int]:
    """Return the addresses of a thread's two chunk buffers and of its scratch tile; see `_allocate_buffers`."""
    address, size = buffers + 4 * thread * COMPONENTS * (2 * stride + LANES), 4 * COMPONENTS * stride
    return address, address + size, address + 2 * size


@compile_kernel
def _convolve_tiles(
    thread: int, thread_count: int, images: int, filters: int, output: int, shape: Shape, in_channels: int,
    out_channels: int, buffers: int, chunk_size: int, stride: int,
) -> None:  # fmt: skip
    inputs, products, scratch = _get_buffers(buffers, thread, stride)
    stop, zero = _count_tiles(shape) * (thread + 1) // thread_count, broadcast(0.0)
    zeros = zero, zero, zero, zero, zero, zero
    for start in range(_count_tiles(shape) * thread // thread_count, stop, chunk_size):
        count = min(chunk_size, stop - start)
        _transform_tiles(images, shape, in_channels, start, count, inputs, stride, scratch, np.bool_(False))
        for component in range(COMPONENTS):
            for column in range(0, out_channels, LANES):
                panel = (component * out_channels + column) * in_channels + component * LANES
                for row in range(0, count, BLOCK_ROWS):
                    index = component * stride + row * in_channels
                    sums = _accumulate_block(zeros, in_channels, inputs, index, in_channels, 1, filters, panel, LANES)
                    _store_six(products, component * stride + row * out_channels + column, out_channels, sums)
        _write_output_tiles(output, shape, out_channels, start, count, products, stride, scratch)


@compile_kernel
def _correlate_tiles(
    thread: int, thread_count: int, images: int, gradient: int, totals: int, shape: Shape, in_channels: int,
    out_channels: int, buffers: int, chunk_size: int, stride: int,
) -> None:  # fmt: skip
    """Add to `totals`, of the layout (threads, components, output channels / LANES, padded input channels, LANES)."""
    inputs, gradients, scratch = _get_buffers(buffers, thread, stride)
    stop, row_count = _count_tiles(shape) * (thread + 1) // thread_count, -(-in_channels // BLOCK_ROWS) * BLOCK_ROWS
    for start in range(_count_tiles(shape) * thread // thread_count, stop, chunk_size):
        count = min(chunk_size, stop - start)
        _transform_tiles(images, shape, in_channels, start, count, inputs, stride, scratch, np.bool_(False))
        _transform_tiles(gradient, shape, out_channels, start, count, gradients, stride, scratch, np.bool_(True))
        for component in range(COMPONENTS):
            offset = component * stride
            for column in range(0, out_channels, LANES):
                panel = ((thread * COMPONENTS + component) * out_channels + column) * row_count
                for row in range(0, in_channels, BLOCK_ROWS):
                    sums = _load_six(totals, panel + row * LANES, LANES)
                    sums = _accumulate_block(
                        sums, count, inputs, offset + row, 1, in_channels, gradients, offset + column, out_channels
                    )
                    _store_six(totals, panel + row * LANES, LANES, sums)


def _allocate_buffers(images: Tensor, channels: int, thread_count: int) -> tuple[Tensor, int, int]:
    """Return all threads' buffers, the number of tiles per chunk, and the distance between components in elements."""
    # A larger chunk reads the filters less often, which matters once they exceed the cache.
    chunk_size = BLOCK_ROWS * (4 if channels <= 128 else 8 if channels < 256 else 16)
    # The padding spreads the components over the cache sets, and covers the rows that a last block reads in excess.
    stride = chunk_size * channels + LANES
    return images.new_empty(thread_count, COMPONENTS, 2 * stride + LANES), chunk_size, stride


def _launch_on_tiles(kernel: Any, images: Tensor, operand: Tensor, result: Tensor, out_channels: int) -> None:
    (count, in_channels, height, width), thread_count = images.shape, count_threads(images)
    buffers = _allocate_buffers(images, max(in_channels, out_channels), thread_count)
    sizes = (count, height, width), in_channels, out_channels
    launch_kernel(kernel, thread_count, images, operand, result, *sizes, *buffers)


def _convolve(images: Tensor, weight: Tensor, *, is_transposed: bool = False) -> Tensor:
    """Apply the convolution, or the transposed one, which gives the input's gradient."""
    (out_channels, in_channels), address, strides = weight.shape[:2], weight.data_ptr(), weight.stride()
    if is_transposed:  # Swap the channels, and read each filter backward.
        out_channels, in_channels, address = in_channels, out_channels, address + 4 * 2 * (strides[2] + strides[3])
        strides = strides[1], strides[0], -strides[2], -strides[3]
    thread_count = count_threads(weight)
    filters = weight.new_empty(COMPONENTS, out_channels * in_channels + LANES)
    scratch = weight.new_empty(thread_count, COMPONENTS * LANES)
    launch_kernel(_transform_filters, thread_count, address, strides, filters, in_channels, out_channels, scratch)
    shape = len(images), out_channels, *images.shape[2:]
    output = torch.empty(shape, dtype=images.dtype, device=images.device, memory_format=torch.channels_last)
    _launch_on_tiles(_convolve_tiles, images, filters, output, out_channels)
    return output


def _compute_weight_gradient(images: Tensor, gradient: Tensor, weight: Tensor) -> Tensor:
    out_channels, in_channels = weight.shape[:2]
    row_count = ceil(in_channels / BLOCK_ROWS) * BLOCK_ROWS
    totals = images.new_zeros(count_threads(images), COMPONENTS, out_channels * row_count)
    _launch_on_tiles(_correlate_tiles, images, gradient, totals, out_channels)
    panels = (torch.from_numpy(_FILTER_GRADIENT_TRANSFORM) @ totals).sum(0).view(3, 3, -1, row_count, LANES)
    weight_grad = torch.empty_like(weight)
    weight_grad.unflatten(0, (-1, LANES)).copy_(panels[:, :, :, :in_channels].permute(2, 4, 3, 0, 1))
    return weight_grad


class WinogradConvolution(torch.autograd.Function):
    """Compute a 3×3 convolution with stride 1 and padding 1. Both channel counts must be multiples of `LANES`."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor) -> Tensor:
        ctx.execution_path = get_execution_path()
        ctx.save_for_backward(images if ctx.needs_input_grad[1] else None, weight)
        with ctx.execution_path.guard(NUMBA):
            return _convolve(images, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (images, weight), (needs_input_grad, needs_weight_grad) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # for `create_graph`, because autograd cannot record the loops
            return (
                torch.conv_transpose2d(gradient, weight, padding=1) if needs_input_grad else None,
                conv2d_weight(images, weight.shape, gradient, padding=1) if needs_weight_grad else None,
            )
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        with ctx.execution_path.guard(NUMBA):
            return (
                _convolve(gradient, weight, is_transposed=True) if needs_input_grad else None,
                _compute_weight_gradient(images, gradient, weight) if needs_weight_grad else None,
            )
