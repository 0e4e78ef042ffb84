"""BatchNorm on channels-last fp32 images, with the shortcut's addition and the ReLU in the same pass, by Numba.

The kernels take `weights` as the rows mean, gain and shift, where the output is `(images - mean) * gain + shift`.
Sums are taken per span of pixels and then added in float64, so they do not depend on the number of threads.
"""

from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bench.kernels.simd import (
    LANES,
    Vector,
    broadcast,
    compile_inline,
    compile_kernel,
    count_threads,
    gate,
    launch_kernel,
    load,
    store,
)
from bench.utils.fast_paths import NUMBA, get_execution_path

SPAN_PIXELS = 256
REGISTER_PIXELS = 8  # the pixels that are summed in registers before the span's sums are updated


@compile_inline
def _apply_gain(centered: Vector, weights: int, channel: int, channels: int) -> Vector:
    return centered * load(weights, channels + channel) + load(weights, 2 * channels + channel)


@compile_kernel
def _sum_spans(
    thread: int, thread_count: int, images: int, weights: int, pixels: int, channels: int, sums: int,
    gradient: int, relu: bool, output: int, shortcut_grad: int,
) -> None:  # fmt: skip
    """Sum `factor` and `factor * (images - mean)`, where `factor` is `gradient` if given, and else `images - mean`.

    The ReLU's mask of `gradient` is recomputed if `relu`. After a shortcut, it is read from `output` instead, and the
    masked gradient is written to `shortcut_grad`.
    """
    span_count = -(-pixels // SPAN_PIXELS)
    # In reverse, so that the cache holds the end of the previous pass and then the start of the next.
    for span in range(span_count * (thread + 1) // thread_count - 1, span_count * thread // thread_count - 1, -1):
        for start in range(span * SPAN_PIXELS, min((span + 1) * SPAN_PIXELS, pixels), REGISTER_PIXELS):
            for block in range(channels // LANES):
                channel, total, product = block * LANES, broadcast(0.0), broadcast(0.0)
                for pixel in range(start, min(start + REGISTER_PIXELS, pixels)):
                    index = pixel * channels + channel
                    centered = load(images, index) - load(weights, channel)
                    factor = load(gradient, index) if gradient else centered
                    if output:
                        factor = gate(load(output, index), factor)
                        store(shortcut_grad, index, factor)
                    elif relu:
                        factor = gate(_apply_gain(centered, weights, channel, channels), factor)
                    total, product = total + factor, product + factor * centered
                index = 2 * span * channels + channel
                store(sums, index, load(sums, index) + total)
                store(sums, index + channels, load(sums, index + channels) + product)


@compile_kernel
def _normalize_pixels(
    thread: int, thread_count: int, images: int, weights: int, pixels: int, channels: int, output: int,
    shortcut: int, relu: bool,
) -> None:  # fmt: skip
    for pixel in range(pixels * thread // thread_count, pixels * (thread + 1) // thread_count):
        for block in range(channels // LANES):
            channel, index = block * LANES, pixel * channels + block * LANES
            value = _apply_gain(load(images, index) - load(weights, channel), weights, channel, channels)
            if shortcut:
                value = value + load(shortcut, index)
            store(output, index, gate(value, value) if relu else value)


@compile_kernel
def _differentiate_pixels(
    thread: int, thread_count: int, images: int, weights: int, pixels: int, channels: int, input_grad: int,
    gradient: int, relu: bool, terms: int,
) -> None:  # fmt: skip
    """Write `input_grad`. The gradient through the batch's moments is `terms[0] + terms[1] * (images - mean)`."""
    for pixel in range(pixels * thread // thread_count, pixels * (thread + 1) // thread_count):
        for block in range(channels // LANES):
            channel, index = block * LANES, pixel * channels + block * LANES
            centered, value = load(images, index) - load(weights, channel), load(gradient, index)
            if relu:
                value = gate(_apply_gain(centered, weights, channel, channels), value)
            value = value - load(terms, channel) - centered * load(terms, channels + channel)
            store(input_grad, index, value * load(weights, channels + channel))


def _count_pixels(images: Tensor) -> int:
    return images.numel() // images.shape[1]


def _launch_on_pixels(kernel: Any, images: Tensor, weights: Tensor, *arguments: Any) -> None:
    launch_kernel(kernel, count_threads(images), images, weights, _count_pixels(images), images.shape[1], *arguments)


def _compute_sums(images: Tensor, weights: Tensor, *arguments: Any) -> Tensor:
    """Return the two sums of `_sum_spans` over all pixels, in float64."""
    sums = images.new_zeros(ceil(_count_pixels(images) / SPAN_PIXELS), 2, images.shape[1])
    _launch_on_pixels(_sum_spans, images, weights, sums, *arguments)
    return torch.from_numpy(sums.numpy().sum(0, np.float64))


@torch.no_grad()
def compute_batch_moments(
    images: Tensor, running_mean: Tensor | None, running_variance: Tensor | None, momentum: float
) -> tuple[Tensor, Tensor]:
    """Return each channel's mean and biased variance, and update the running ones. `BatchNorm` adds their gradient."""
    pixel_count, (_, _, height, width) = _count_pixels(images), images.shape
    # Sums are taken around a value of the channel, or the variance would cancel where the mean is large.
    pivot = images[0, :, height // 2, width // 2].contiguous()
    offset, square = _compute_sums(images, pivot, None, False, None, None) / pixel_count
    mean, variance = (pivot + offset).float(), (square - offset * offset).clamp(min=0).float()
    if running_mean is not None and running_variance is not None:
        # Like PyTorch's layer, leave the version counters unchanged: an earlier pass may have saved these tensors.
        running_mean.data.lerp_(mean, momentum)
        running_variance.data.lerp_(variance * (pixel_count / (pixel_count - 1)), momentum)
    return mean, variance


class BatchNorm(torch.autograd.Function):
    """Compute ReLU(normalized images + shortcut), where the shortcut and the ReLU are both optional."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, scale: Tensor, shift: Tensor, shortcut: Tensor | None,
        mean: Tensor, variance: Tensor, is_training: bool, eps: float, relu: bool,
    ) -> Tensor:  # fmt: skip
        ctx.execution_path, ctx.inverse_std = get_execution_path(), (variance + eps).rsqrt()
        ctx.weights, output = torch.stack([mean, scale * ctx.inverse_std, shift]), torch.empty_like(images)
        with ctx.execution_path.guard(NUMBA):
            _launch_on_pixels(_normalize_pixels, images, ctx.weights, output, shortcut, relu)
        ctx.is_training, ctx.eps, ctx.relu, ctx.has_shortcut = is_training, eps, relu, shortcut is not None
        ctx.save_for_backward(images, scale, shift, output if relu and ctx.has_shortcut else None)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.execution_path.guard(NUMBA):
            # With `create_graph`, grad mode is on, and autograd cannot record the loops.
            *gradients, shortcut_grad = (_record_backward if torch.is_grad_enabled() else _run_backward)(ctx, gradient)
        return *gradients, shortcut_grad if ctx.has_shortcut else None, None, None, None, None, None


def _run_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients of the images, the scale, the shift and the shortcut."""
    (images, _, _, output), input_grad = ctx.saved_tensors, None
    gradient, relu = gradient.contiguous(memory_format=torch.channels_last), ctx.relu and not ctx.has_shortcut
    masked_gradient = gradient if output is None else torch.empty_like(images)
    shift_grad, products = _compute_sums(images, ctx.weights, gradient, relu, output, masked_gradient).float()
    scale_grad = products * ctx.inverse_std
    if ctx.needs_input_grad[0]:
        terms = torch.stack([shift_grad, scale_grad * ctx.inverse_std]) / _count_pixels(images)
        terms, input_grad = terms if ctx.is_training else terms.zero_(), torch.empty_like(images)
        _launch_on_pixels(_differentiate_pixels, images, ctx.weights, input_grad, masked_gradient, relu, terms)
    return input_grad, scale_grad, shift_grad, masked_gradient


def _record_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Compute the results of `_run_backward` with differentiable operations."""
    *inputs, output = ctx.saved_tensors
    inputs = [tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_() for tensor in inputs]
    mean, variance = (None, None) if ctx.is_training else (ctx.weights[0], ctx.inverse_std**-2 - ctx.eps)
    normalized = F.batch_norm(inputs[0], mean, variance, inputs[1], inputs[2], ctx.is_training, eps=ctx.eps)
    if ctx.relu:
        gradient = gradient * ((normalized if output is None else output) > 0)
    return *torch.autograd.grad(normalized, inputs, gradient, create_graph=True), gradient
