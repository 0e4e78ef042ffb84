"""GroupNorm and ReLU as one pass on one core, compiled by Numba. An image stays in the cache between its two loops.

The loops take (images, rows, width), and bf16 values as their bits. A row holds the channels of several pixels, so that
it is long enough to vectorize. Rows are indexed, because Numba does not know that those of a `for` are contiguous.
"""

from math import gcd
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.kernels.simd import compile_kernel
from bench.utils.fast_paths import NUMBA, get_execution_path

Array = np.ndarray
ROW_LENGTH = 128  # elements, where the shape allows it
CACHE_LINE_BYTES = 64


@compile_kernel
def _to_float32(value: Any) -> Any:
    """Convert a float32, or the bits of a bf16, to float32."""
    if isinstance(value, np.float32):
        return value
    return np.uint32(np.uint32(value) << 16).view(np.float32)


@compile_kernel
def _convert_like(other: Any, value: np.float32) -> Any:
    """Convert `value` to the representation of `other`."""
    if isinstance(other, np.float32):
        return value
    bits = np.float32(value).view(np.uint32)
    return np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)  # the nearest bf16; ties to the even one


@compile_kernel
def _allocate_aligned(count: int, width: int) -> Array:
    """Return zeros that start on a cache line. Otherwise each vector straddles two, which halves the speed."""
    buffer = np.zeros(count * width + CACHE_LINE_BYTES // 4, np.float32)
    start = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // 4
    return buffer[start : start + count * width].reshape(count, width)


@compile_kernel
def _sum_pixels(line: Array, channels: int) -> None:
    """Add each later pixel's channels to the first pixel's."""
    for start in range(channels, len(line), channels):
        for channel in range(channels):
            line[channel] += line[np.uintp(start + channel)]


@compile_kernel
def _broadcast_pixel(line: Array, channels: int) -> None:
    """Copy the first pixel's channels to the later ones."""
    for start in range(channels, len(line), channels):
        for channel in range(channels):
            line[np.uintp(start + channel)] = line[channel]


@compile_kernel
def _set_affine(gain: Array, offset: Array, moments: Array, scale: Array, shift: Array) -> None:
    """Set `gain` and `offset` so that `value * gain + offset` is the normalized, scaled and shifted value."""
    group_size = len(scale) // len(moments)
    for group in range(len(moments)):
        for channel in range(group * group_size, (group + 1) * group_size):
            gain[channel] = scale[channel] * moments[group, 1]
            offset[channel] = shift[channel] - moments[group, 0] * gain[channel]
    _broadcast_pixel(gain, len(scale))
    _broadcast_pixel(offset, len(scale))


@compile_kernel
def _forward(images: Array, output: Array, scale: Array, shift: Array, groups: int, eps: float) -> Array:
    """Write `output`, and return the means and inverse standard deviations, of shape (images, groups, 2)."""
    (count, rows, width), channels, group_size = images.shape, len(scale), len(scale) // groups
    moments, lines = np.empty((count, groups, 2), np.float32), _allocate_aligned(5, width)
    pivot, sums, squares, gain, offset = lines[0], lines[1], lines[2], lines[3], lines[4]
    for image in range(count):
        values, results = images[image], output[image]
        # Sums are taken around a value of the group, or the variance would cancel where the mean is large.
        for first_channel in range(0, channels, group_size):
            pivot[first_channel : first_channel + group_size] = _to_float32(values[rows // 3, first_channel])
        _broadcast_pixel(pivot, channels)
        sums[:], squares[:] = 0, 0
        for row in range(rows):
            for column in range(width):
                centered = _to_float32(values[row, column]) - pivot[column]
                sums[column] += centered
                squares[column] += centered * centered
        _sum_pixels(sums, channels)
        _sum_pixels(squares, channels)
        for group in range(groups):
            mean = square = 0.0
            for channel in range(group * group_size, (group + 1) * group_size):
                mean += sums[channel] * (groups / values.size)
                square += squares[channel] * (groups / values.size)
            moments[image, group, 0] = pivot[group * group_size] + mean
            moments[image, group, 1] = 1 / np.sqrt(np.maximum(square - mean * mean, 0.0) + eps)
        _set_affine(gain, offset, moments[image], scale, shift)
        for row in range(rows):
            for column in range(width):
                value = _to_float32(values[row, column]) * gain[column] + offset[column]
                results[row, column] = _convert_like(values[row, column], np.maximum(value, np.float32(0)))
    return moments


@compile_kernel
def _backward(
    images: Array, gradient: Array, input_grad: Array, scale: Array, shift: Array, moments: Array
) -> tuple[Array, Array]:
    """Write `input_grad`, and return the gradients of the scale and the shift."""
    (count, rows, width), channels, groups = images.shape, len(scale), moments.shape[1]
    scale_grad, shift_grad = np.zeros_like(scale), np.zeros_like(shift)
    group_size, lines = channels // groups, _allocate_aligned(4, width)
    sums, products, gain, offset = lines[0], lines[1], lines[2], lines[3]
    for image in range(count):
        values, gradients, results = images[image], gradient[image], input_grad[image]
        _set_affine(gain, offset, moments[image], scale, shift)
        sums[:], products[:] = 0, 0
        for row in range(rows):
            for column in range(width):
                value = _to_float32(values[row, column])
                is_active = value * gain[column] + offset[column] > 0
                output_grad = _to_float32(gradients[row, column]) * np.float32(is_active)
                sums[column] += output_grad
                products[column] += output_grad * value
        _sum_pixels(sums, channels)
        _sum_pixels(products, channels)
        for group in range(groups):
            mean, inverse_std, mean_term, variance_term = moments[image, group, 0], moments[image, group, 1], 0.0, 0.0
            for channel in range(group * group_size, (group + 1) * group_size):
                product = (products[channel] - np.float64(mean) * sums[channel]) * inverse_std
                scale_grad[channel] += product
                shift_grad[channel] += sums[channel]
                mean_term += sums[channel] * gain[channel] * (groups / values.size)
                variance_term += product * gain[channel] * inverse_std * (groups / values.size)
            # From here on, these hold the gradient through the moments, as `value * products + sums`.
            products[group * group_size : (group + 1) * group_size] = variance_term
            sums[group * group_size : (group + 1) * group_size] = mean_term - mean * variance_term
        _broadcast_pixel(sums, channels)
        _broadcast_pixel(products, channels)
        for row in range(rows):
            for column in range(width):
                value = _to_float32(values[row, column])
                is_active = value * gain[column] + offset[column] > 0
                output_grad = _to_float32(gradients[row, column]) * np.float32(is_active)
                result = output_grad * gain[column] - (value * products[column] + sums[column])
                results[row, column] = _convert_like(values[row, column], result)
    return scale_grad, shift_grad


def _view_as_rows(*tensors: Tensor) -> list[Array]:
    """Return (images, rows, width) views of channels-last tensors of one shape and dtype."""
    count, channels, height, width = tensors[0].shape
    if tensors[0].dtype == torch.bfloat16:
        tensors = tuple(tensor.view(torch.uint16) for tensor in tensors)
    row_length = channels * gcd(height * width, max(ROW_LENGTH // channels, 1))
    return [tensor.numpy().transpose(0, 2, 3, 1).reshape(count, -1, row_length) for tensor in tensors]


class GroupNormReLU(torch.autograd.Function):
    """Compute ReLU(GroupNorm(images)) for channels-last images in fp32 or bf16, and weights in fp32."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, scale: Tensor, shift: Tensor, groups: int, eps: float) -> Tensor:
        output, weights = torch.empty_like(images), (scale.numpy(), shift.numpy())
        moments = _forward(*_view_as_rows(images, output), *weights, groups, eps)
        ctx.arrays, ctx.groups, ctx.eps, ctx.execution_path = (*weights, moments), groups, eps, get_execution_path()
        ctx.save_for_backward(images, scale, shift)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, scale, shift = ctx.saved_tensors
        if torch.is_grad_enabled():  # for `create_graph`, because autograd cannot record the loops
            images, scale, shift = (
                tensor if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in ctx.saved_tensors
            )
            output = F.group_norm(images.float(), ctx.groups, scale, shift, ctx.eps).relu()
            return *torch.autograd.grad(output, (images, scale, shift), gradient.float(), create_graph=True), None, None
        input_grad, gradient = torch.empty_like(images), gradient.contiguous(memory_format=torch.channels_last)
        with ctx.execution_path.guard(NUMBA):
            weight_grad = _backward(*_view_as_rows(images, gradient, input_grad), *ctx.arrays)
        return input_grad, *map(torch.from_numpy, weight_grad), None, None
