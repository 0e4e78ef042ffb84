"""Select the statistics that BatchNorm uses, and the normalization parameters that are trained."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.methods.shared.moments import Moments, blend_moments, compute_batch_moments
from bench.models.model import BATCH_NORM_TYPES, NORM_TYPES
from bench.models.vision_transformer import find_transformer_blocks


def find_batch_norms(model: nn.Module) -> list[Any]:
    """Return the BatchNorm layers of `model`."""
    return [layer for layer in model.modules() if isinstance(layer, BATCH_NORM_TYPES)]


def use_batch_statistics(model: nn.Module, *, track: bool = False) -> None:
    """Make the BatchNorm layers of `model` use each batch's statistics. `track` also updates the running ones."""
    # Set flags and hooks instead of replacing the layers: timm's BatchNorm subclasses also contain the activation.
    for layer in find_batch_norms(model):
        layer.track_running_stats = track
        layer.register_forward_pre_hook(_select_statistics)


def _select_statistics(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    # A single value per channel has no variance, as in a last batch of one image after pooling.
    layer.training = inputs[0].numel() > inputs[0].shape[1] and not getattr(layer, "uses_running_statistics", False)


@contextmanager
def use_eval_mode(model: nn.Module, *, running_statistics: bool) -> Iterator[None]:
    """Switch a `model` that `use_batch_statistics` has set up from train mode to eval mode, temporarily.

    BatchNorm uses its running statistics if `running_statistics`, and the batch's otherwise.
    """
    layers = find_batch_norms(model.eval())
    for layer in layers:
        layer.uses_running_statistics = running_statistics
    try:
        yield
    finally:
        model.train()
        for layer in layers:
            layer.uses_running_statistics = False


def blend_statistics(model: nn.Module, prior: float) -> None:
    """Make BatchNorm blend the batch's statistics with the source's, which count as `prior` images.

    No gradient flows through the statistics.
    """
    for layer in find_batch_norms(model):
        if layer.running_mean is not None:
            source_moments = layer.running_mean.clone(), layer.running_var.clone()
            layer.register_forward_pre_hook(partial(_set_blended_statistics, source_moments, prior))


@torch.no_grad()
def _set_blended_statistics(source_moments: Moments, prior: float, layer: Any, inputs: tuple[Tensor, ...]) -> None:
    batch_moments, batch_weight = compute_batch_moments(inputs[0]), len(inputs[0]) / (prior + len(inputs[0]))
    layer.running_mean, layer.running_var = blend_moments(source_moments, batch_moments, batch_weight)


def train_only_norms(model: nn.Module) -> list[Tensor]:
    """Freeze `model` except the scale and shift of its BatchNorm, GroupNorm and LayerNorm layers, and return those."""
    model.requires_grad_(False)
    layers = [layer for layer in model.modules() if isinstance(layer, NORM_TYPES)]
    return [parameter.requires_grad_() for layer in layers for parameter in layer.parameters(recurse=False)]


def train_lower_norms(model: nn.Module) -> list[Tensor]:
    """Run `train_only_norms`, but also freeze a ResNet's fourth stage, or a transformer's last quarter and final norm.

    Returns:
        The trainable parameters. If that would be none, every normalization layer stays trainable.
    """
    parameters, modules = train_only_norms(model), list(model.modules())
    upper_layers = [getattr(module, "layer4", None) for module in modules]
    for module in modules:
        if "ResNet" in type(module).__name__:  # Hugging Face's ResNet and timm's ResNetV2 have a list of stages.
            upper_layers += getattr(module, "stages", [])[3:]
    if blocks := find_transformer_blocks(model):
        last_lower_block = blocks[len(blocks) - len(blocks) // 4 - 1]
        upper_layers += modules[modules.index(last_lower_block) + len(list(last_lower_block.modules())) :]
    for layer in upper_layers:
        if isinstance(layer, nn.Module):
            layer.requires_grad_(False)
    return [parameter for parameter in parameters if parameter.requires_grad] or train_only_norms(model)


def is_transformer(model: nn.Module) -> bool:
    """Return whether `model` has transformer blocks and normalizes only with LayerNorm. ConvNeXt has no such blocks."""
    norms = [layer for layer in model.modules() if isinstance(layer, NORM_TYPES)]
    return all(isinstance(norm, nn.LayerNorm) for norm in norms) and bool(find_transformer_blocks(model))
