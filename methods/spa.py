"""SPA: Self-bootstrapping for versatile test-time adaptation (Niu et al. 2025)."""

import math
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.api.learning_rates import DefaultContext, DefaultRule, scale_lr
from bench.api.parameters import Range
from bench.methods.shared.conditional import compute_masked_mean
from bench.methods.shared.losses import kl_divergence
from bench.methods.shared.norms import is_transformer, train_only_norms, use_batch_statistics
from bench.optimizers import add_parameter_group, descend, make_optimizer
from bench.transforms.augment import expand_draws

LOW_FREQUENCY_FRACTION = 0.2  # of the spectrum's height and width
NOISE_LR = 1.0


def _select_default(cnn_default: float, default: float, context: DefaultContext) -> float:
    return default if is_transformer(context.network) else cnn_default


def _make_cnn_rule(cnn_default: float) -> DefaultRule:
    """Return a rule that replaces the declared default, the authors' for ViT-B, unless the network is a transformer."""
    return DefaultRule(partial(_select_default, cnn_default))


@bench.method("spa", needs=["norm", "features"], paper="Niu et al. 2025", batch_size=64)
def spa(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: Annotated[float, Range(0), _make_cnn_rule(2.5e-3), DefaultRule(scale_lr)] = 0.01,
    predictor_lr: Annotated[float, Range(0), _make_cnn_rule(0.025), DefaultRule(scale_lr)] = 0.05,
    mask_ratio: Annotated[float, Range(0, 1), _make_cnn_rule(0.1)] = 0.2,
    noise_ratio: Annotated[float, Range(0, 1), _make_cnn_rule(0.1)] = 0.4,
    grid_size: bench.Count = 14,
) -> bench.Predictions:
    """Train the predictions for two degraded views toward the prediction for the image, where that is more confident.

    Args:
        lr: The learning rate of SGD on the normalization layers' scale and shift.
        predictor_lr: The learning rate of the linear map through which the views' features pass.
        mask_ratio: The probability that a low-frequency Fourier component is removed from the first view.
        noise_ratio: The mean weight of the Gaussian noise in the second view.
        grid_size: The number of patches along each axis. Each patch has its own learned weight of the noise.
    """
    use_batch_statistics(model)
    optimizer = make_optimizer("sgd", train_only_norms(model.network), lr)
    predictor = torch.eye(model.class_weights.shape[1], device=model.mean.device, requires_grad=True)
    noise_scales = model.mean.new_full((1, 1, grid_size, grid_size), math.sqrt(noise_ratio), requires_grad=True)
    add_parameter_group(optimizer, [predictor], predictor_lr)
    add_parameter_group(optimizer, [noise_scales], NOISE_LR, maximize=True)

    def compute_view_loss(view: Tensor, probabilities: Tensor) -> Tensor:
        logits = model.classify_features(F.linear(model.features(view * model.std + model.mean), predictor))
        is_less_confident = logits.softmax(1).amax(1) < probabilities.amax(1)
        return compute_masked_mean(kl_divergence(probabilities, logits), is_less_confident)

    @bench.graphed
    def step(images: Tensor, mask_draws: Tensor, noise_draw: Tensor) -> Tensor:
        with torch.no_grad():
            logits, inputs = model(images), model.normalize(images)
        views = remove_frequencies(inputs, mask_draws < mask_ratio), blend_noise(inputs, noise_scales, noise_draw)
        descend(optimizer, torch.stack([compute_view_loss(view, logits.softmax(1)) for view in views]).sum())
        with torch.no_grad():
            noise_scales.mul_((noise_ratio / noise_scales.square().mean().clamp(min=1e-12)).sqrt()).clamp_(-1, 1)
        return logits

    for images in stream:
        band_shape = (max(int(length * LOW_FREQUENCY_FRACTION), 1) for length in images.shape[2:])
        yield step(images, stream.draws(images.shape[1], *band_shape), stream.draws()[0])


def remove_frequencies(images: Tensor, band_mask: Tensor) -> Tensor:
    """Zero the Fourier components of `images` that `band_mask` selects, and their complex conjugates.

    `band_mask` covers the center of the shifted spectrum. Only its elements above the zero frequency's row, and those
    from the zero frequency to the end of that row, are used, so that each conjugate pair depends on one element.
    """
    (height, width), (band_height, band_width) = images.shape[2:], band_mask.shape[2:]
    rows, columns = (torch.arange(size, device=images.device) - size // 2 for size in (band_height, band_width))
    band_mask = band_mask & ((rows[:, None] < 0) | ((rows[:, None] == 0) & (columns >= 0)))
    mask = F.pad(band_mask, (0, width - band_width, 0, height - band_height))
    mask = mask.roll((-(band_height // 2), -(band_width // 2)), (2, 3))
    mask = mask | mask.flip(2, 3).roll((1, 1), (2, 3))
    return torch.fft.ifft2(torch.fft.fft2(images) * ~mask).real


def blend_noise(images: Tensor, scales: Tensor, draw: Tensor) -> Tensor:
    """Blend one Gaussian noise image into all `images`, with the weight `scales`² per patch, and clip to [-1, 1]."""
    noise = math.sqrt(2) * (2 * expand_draws(draw, images[0].numel()) - 1).erfinv().view(images.shape[1:])
    return images.lerp(noise, F.interpolate(scales.square(), images.shape[2:])).clamp(-1, 1)
