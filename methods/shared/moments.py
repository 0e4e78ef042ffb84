"""BatchNorm with a mean and variance that a method computes itself, and through which gradients can flow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

import bench
from bench.kernels.mapped_batch_norm import apply_moments, compute_scale_and_shift
from bench.utils.torch_internals import foreach_copy_, is_batched_tensor

Moments = tuple[Tensor, Tensor]  # The mean and variance, each of the shape (channels,) or (images, channels).


class BatchNormOverride(TorchFunctionMode):
    """A context in which BatchNorm normalizes with `compute_moments(inputs, running_moments, eps)`.

    It overrides `F.batch_norm` rather than the layers: timm's layers also contain their activation, and `vmap` does
    not allow hooks to store tensors.
    """

    def __init__(self, compute_moments: Callable[[Tensor, Moments, float], Moments]) -> None:
        super().__init__()
        self._compute_moments = compute_moments

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._apply_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _apply_batch_norm(
        self, inputs: Tensor, *running_moments: Any, weight: Tensor | None, bias: Tensor | None, eps: float, **_: Any
    ) -> Tensor:
        mean, variance = self._compute_moments(inputs, running_moments, eps)
        if mean.dim() > 1 or is_batched_tensor(inputs):
            return apply_moments(inputs, mean, variance, weight, bias, eps)
        if not mean.requires_grad:
            return F.batch_norm(inputs, mean, variance, weight, bias, eps=eps)
        # The fused kernel has no gradient for the moments, so it flows through the scale and shift.
        scale, shift = compute_scale_and_shift(mean, variance, weight, bias, eps)
        return _apply_channel_affine(inputs, mean.detach(), scale, shift + mean.detach() * scale)


def _apply_channel_affine(inputs: Tensor, center: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return (inputs - center) × scale + shift per channel, in the dtype of `inputs`."""
    variance = torch.full_like(center, 0.5)  # With an eps of 0.5, the divisor is 1.
    return torch.batch_norm(inputs, scale, shift, center, variance, False, 0.0, 0.5, False)


class _FusedBatchMoments(torch.autograd.Function):
    """The per-channel mean and biased variance, with one pass over the inputs in each direction."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Moments:
        mean, variance = (inputs.new_zeros(inputs.shape[1], dtype=torch.float32) for _ in range(2))
        torch.batch_norm_update_stats(inputs, mean, variance, 1.0)
        ctx.save_for_backward(inputs, mean)
        return mean, variance * (1 - 1 / inputs[:, 0].numel())

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, variance_gradient: Tensor) -> Tensor:
        inputs, mean = ctx.saved_tensors
        count = inputs[:, 0].numel()
        return _apply_channel_affine(inputs, mean, 2 * variance_gradient / count, mean_gradient / count)


def compute_batch_moments(inputs: Tensor) -> Moments:
    """Return the mean and biased variance of each channel of `inputs`."""
    if is_batched_tensor(inputs) or inputs.is_mps or inputs[:, 0].numel() == 1:  # Unsupported by the fused kernel.
        return pool_moments(compute_image_moments(inputs))
    return _FusedBatchMoments.apply(inputs)


def _promote_to_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def compute_image_moments(inputs: Tensor) -> Moments:
    """Return the mean and biased variance of each channel of each image."""
    # Two sums are many times faster than `var_mean` on a CPU.
    inputs = (inputs if inputs.dim() > 2 else inputs[..., None]).to(_promote_to_fp32(inputs))
    spatial_dims = tuple(range(2, inputs.dim()))
    mean = inputs.mean(spatial_dims)
    return mean, (inputs.square().mean(spatial_dims) - mean.square()).clamp(min=0)


def pool_moments(image_moments: Moments, image_weights: Tensor | None = None) -> Moments:
    """Combine per-image moments into the batch's. `image_weights` is a column that sums to 1, uniform by default."""
    means, variances = image_moments
    weights = 1 / len(means) if image_weights is None else image_weights
    mean = (weights * means).sum(0)
    return mean, (weights * (variances + (means - mean).square())).sum(0)


def debias_moments(moments: Moments, sample_count: int) -> Moments:
    """Apply Bessel's correction for `sample_count` values to the variance."""
    return moments[0], moments[1] * (sample_count / max(sample_count - 1, 1))


def blend_moments(running_moments: Moments, batch_moments: Moments, batch_weight: float) -> Moments:
    """Interpolate from `running_moments` to `batch_moments`. A layer without running moments gets the batch's."""
    (mean, variance), (batch_mean, batch_variance) = running_moments, batch_moments
    if mean is None:
        return batch_moments
    return mean + batch_weight * (batch_mean - mean), variance + batch_weight * (batch_variance - variance)


def update_running_moments(running_moments: Moments, batch_moments: Moments, batch_weight: float) -> Moments:
    """Return the result of `blend_moments`, and copy it into a layer's `running_moments`, if it has any."""
    moments = blend_moments(running_moments, batch_moments, batch_weight)
    if running_moments[0] is not None:
        with torch.no_grad():
            foreach_copy_(running_moments, moments)
    return moments


def compute_masked_logits(model: bench.Model, images: Tensor, mask: Tensor) -> Tensor:
    """Return logits with the batch statistics of only the images that `mask` selects. The other rows are zero."""
    if not images.is_cpu and len(images) > 1:
        return compute_masked_logits_static(model, images, mask)
    logits = model(images[mask])
    return logits.new_zeros(len(images), logits.shape[1]).index_put((mask,), logits)


def compute_masked_logits_static(model: bench.Model, images: Tensor, mask: Tensor) -> Tensor:
    """Run `compute_masked_logits` with static shapes, which a CUDA graph can replay and cuDNN autotunes only once."""
    is_included = (mask | ~mask.any()).to(_promote_to_fp32(images))[:, None]
    image_weights = is_included / is_included.sum()
    with BatchNormOverride(lambda inputs, *_: pool_moments(compute_image_moments(inputs), image_weights)):
        return model(images).where(mask[:, None], 0)
