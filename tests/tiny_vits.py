"""Tiny ViTs with seeded weights. `DIGIT_VIT_SPEC` is a value of --models for the demo's digits."""

import math

import torch
from timm.models import VisionTransformer

DIGIT_VIT_SPEC = f"{__file__}:build_digit_vit"
# With these hyperparameters, each method that needs a ViT takes few passes and changes its logits within a few steps.
FAST_VIT_SETTINGS = {
    "foa": {"population": 6, "source_images": 8},
    "rem": {"lr": 0.02},
    "vida": {"views": 2, "lr": 0.01, "momentum": 0.5},
}


@torch.no_grad()
def randomize_weights(network):
    """Draw weights that do not depend on a library's initialization, and that give confident, varied predictions."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(network.named_parameters()):
        values = 2 * torch.rand(weight.shape, generator=generator) - 1
        if weight.ndim == 1:
            weight.copy_(0.1 * values + name.endswith("weight"))
        else:
            weight.copy_(values * math.sqrt(3 / weight[0].numel()) * (4 if name.startswith("head") else 1))
    return network.eval()


def build_digit_vit():
    return randomize_weights(VisionTransformer(28, 7, 1, 10, embed_dim=8, depth=2, num_heads=2))


def build_reference_vit():
    """Build a network with ViT-B's depth and class count, on which the authors' code depends, for 80-pixel images."""
    return randomize_weights(VisionTransformer(80, 16, embed_dim=32, depth=12, num_heads=2, mlp_ratio=1))


def load_reference_images():
    """Return 36 tiles of a photograph in a seeded order, in [0, 1]."""
    from skimage.data import astronaut

    photograph = torch.from_numpy(astronaut()).permute(2, 0, 1) / 255
    tiles = photograph.unfold(1, 80, 80).unfold(2, 80, 80).flatten(1, 2).transpose(0, 1)
    return tiles[torch.arange(36) * 11 % 36]
