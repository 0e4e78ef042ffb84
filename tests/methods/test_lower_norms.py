"""SAR and DeYO train the same layers of a network, whichever library implements it."""

import pytest
import timm
import torch
import torchvision

from bench.methods.shared.norms import is_transformer, train_lower_norms
from bench.models.model import NORM_TYPES


def build_network(name):
    """Build a network without allocating its weights."""
    library, _, architecture = name.partition(":")
    if library == "hf":
        model_class = getattr(pytest.importorskip("transformers"), f"{architecture}ForImageClassification")
    with torch.device("meta"):
        if library == "hf":
            return model_class(model_class.config_class())
        return (timm.create_model if library == "timm" else torchvision.models.get_model)(architecture)


@pytest.mark.parametrize(
    ("name", "trainable_count", "frozen_count", "expects_transformer"),
    [
        ("timm:vit_base_patch16_224", 18, 7, True),
        ("torchvision:vit_b_16", 18, 7, True),
        ("hf:ViT", 18, 7, True),
        ("timm:resnet50", 43, 10, False),
        ("torchvision:resnet50", 43, 10, False),
        ("hf:ResNet", 43, 10, False),
        ("timm:convnext_tiny", 23, 0, False),
        ("torchvision:convnext_tiny", 23, 0, False),
    ],
)
def test_only_the_upper_norms_are_frozen(name, trainable_count, frozen_count, expects_transformer):
    network = build_network(name)
    parameters = train_lower_norms(network)
    flags = [layer.weight.requires_grad for layer in network.modules() if isinstance(layer, NORM_TYPES)]
    assert flags == [True] * trainable_count + [False] * frozen_count
    assert len(parameters) == 2 * trainable_count
    assert is_transformer(network) == expects_transformer
