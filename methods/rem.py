"""REM: Ranked Entropy Minimization for continual test-time adaptation (Han et al. 2025)."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.methods.shared.losses import entropy, soft_cross_entropy
from bench.methods.shared.norms import train_lower_norms
from bench.methods.shared.tokens import get_vit_layers, record_outputs, replace_tokens
from bench.models.vision_transformer import ViTLayers
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method(
    "rem",
    needs=["norm", "class-token"],
    paper="Han et al. 2025",
    batch_size=50,
    defaults={"cifar10": {"batch_size": 20}, "cifar100": {"batch_size": 20}},
)
def rem(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    passes: Annotated[int, Range(2)] = 3,
    mask_step: bench.Fraction = 0.1,
    ranking_weight: bench.NonNegative = 1.0,
    margin: bench.Fraction = 0.0,
) -> bench.Predictions:
    """Remove more and more of the most attended patches, and keep the predictions consistent and ranked by entropy.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the lower normalization layers' scale and shift.
        passes: The number of forward passes per batch. The first one has all patches, and is scored.
        mask_step: The fraction of all patches that each further pass removes.
        ranking_weight: The weight of the loss that penalizes a lower entropy with fewer patches.
        margin: The least increase in entropy that this loss accepts, as a fraction of log(classes).
    """
    vit = get_vit_layers(model)
    norm_optimizer = make_optimizer(optimizer, train_lower_norms(model.network), lr)
    min_increase = margin * math.log(stream.classes)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        with record_outputs([vit.norms[-2]]) as attention_inputs:
            outputs = [model(images)]
        scores = compute_class_attention(vit.last_attention, attention_inputs[0])[:, vit.prefix_count :]
        ranked_patches = scores.argsort(dim=1, stable=True)
        for index in range(1, passes):
            kept_count = max(int(scores.shape[1] * (1 - index * mask_step)), 0)
            outputs.append(_predict_from_patches(model, vit, images, ranked_patches[:, :kept_count]))
        losses = [
            soft_cross_entropy(logits.detach().softmax(1), masked_logits)
            + ranking_weight * F.relu(entropy(logits) - entropy(masked_logits.detach()) + min_increase)
            for logits, masked_logits in combinations(outputs, 2)
        ]
        descend(norm_optimizer, torch.stack(losses).sum(0).mean())
        return outputs[0]

    yield from map(step, stream)


@torch.no_grad()
def compute_class_attention(attention: Any, tokens: Tensor) -> Tensor:
    """Return the weight that the class token gives each of `tokens` in the layer `attention`, averaged over heads.

    The layer's fused kernel does not return these weights, so they are computed from its parameters.
    """
    tokens = tokens.float()
    projections: Sequence[Tensor]
    if hasattr(attention, "q_proj"):  # transformers
        projections = attention.q_proj(tokens), attention.k_proj(tokens)
    elif hasattr(attention, "qkv"):  # timm
        projections = attention.qkv(tokens).chunk(3, 2)[:2]
    else:  # torchvision and open_clip
        projections = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias).chunk(3, 2)[:2]
    queries, keys = (projection.unflatten(2, (-1, attention.head_dim)) for projection in projections)
    if hasattr(attention, "q_norm"):
        queries, keys = attention.q_norm(queries), attention.k_norm(keys)
    return ((queries[:, :1] * keys).sum(3) / math.sqrt(attention.head_dim)).softmax(1).mean(2)


def _predict_from_patches(model: bench.Model, vit: ViTLayers, images: Tensor, patch_indices: Tensor) -> Tensor:
    """Return the logits of `images` without the patches that are not in `patch_indices`, of shape (images, count)."""

    def select_tokens(tokens: Tensor) -> Tensor:
        patches = tokens[:, vit.prefix_count :].take_along_dim(patch_indices[:, :, None], 1)
        return torch.cat([tokens[:, : vit.prefix_count], patches], 1)

    with replace_tokens(vit, select_tokens):
        return model(images)
