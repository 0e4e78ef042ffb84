"""Infer the architecture and the input normalization of a network from its state dict."""

import re

import torch

from bench.models.catalog import DEEPLAB, is_architecture
from bench.models.weights import StateDict

CIFAR_CLASS_COUNTS = (10, 100)
# CIFAR's channel means are 0.44 to 0.51, and about an eighth lower with zero-padded crops.
MIN_CIFAR_MEAN, MAX_CIFAR_MEAN = 0.35, 0.55


def detect_architecture(state_dict: StateDict) -> str | None:
    """Return the most likely built-in architecture, or None. The caller confirms it by loading strictly."""
    has_batch_norm = any(key.endswith("running_mean") for key in state_dict)
    norm_suffix = "" if has_batch_norm else "-gn"
    name = ""
    if "stem.weight" in state_dict and "stage3.0.norm1.weight" in state_dict:
        name = "resnet26-bn" if has_batch_norm else "resnet26"
    elif "down.4.0.weight" in state_dict:
        name = f"unet{len(state_dict['down.4.0.weight']) // 8}".removesuffix("64")
    elif "backbone.layer4.0.conv1.weight" in state_dict and "classifier.4.weight" in state_dict:
        name = DEEPLAB
    elif "conv_1_3x3.weight" in state_dict:
        name = "resnext29"
    elif "features.18.0.weight" in state_dict:
        name = "mobilenetv2"
    elif "block1.layer.0.conv1.weight" in state_dict:
        depth = 4 + _count_keys(r"block\d\.layer\.\d+\.conv\d\.weight", state_dict)
        name = f"wrn{depth}-{len(state_dict['block1.layer.0.conv1.weight']) // 16}{norm_suffix}"
    elif "layer1.0.conv1.weight" in state_dict and "conv1.weight" in state_dict:
        depth = 2 + _count_keys(r"layer\d\.\d+\.conv\d\.weight", state_dict)
        has_cifar_stem = "layer4.0.conv1.weight" in state_dict and state_dict["conv1.weight"].shape[2:] == (3, 3)
        name = f"resnet{depth}{'-cifar' if has_cifar_stem else norm_suffix}"
    elif "fc2.weight" in state_dict and "conv2.weight" in state_dict:
        name = "lenet-bn" if has_batch_norm else "lenet"
    return name if is_architecture(name) else None


def _count_keys(pattern: str, state_dict: StateDict) -> int:
    return sum(re.fullmatch(pattern, key) is not None for key in state_dict)


def was_trained_on_raw_cifar(state_dict: StateDict) -> bool:
    """Return whether `state_dict` is a Wide ResNet that was trained on unnormalized CIFAR images in [0, 1].

    The running mean of the first BatchNorm is the mean output of the first convolution, which is linear in the
    channel means of the input. Any normalization would have moved those means close to 0.
    """
    running_mean = state_dict.get("block1.layer.0.bn1.running_mean")
    if running_mean is None or len(state_dict["fc.weight"]) not in CIFAR_CLASS_COUNTS:
        return False
    tap_coverage = torch.tensor([31 / 32, 1, 31 / 32])  # The fraction of positions where a kernel tap is not padding.
    channel_response = state_dict["conv1.weight"].float() @ tap_coverage @ tap_coverage
    channel_means = channel_response.pinverse() @ running_mean.float()
    return all(MIN_CIFAR_MEAN < mean < MAX_CIFAR_MEAN for mean in channel_means.tolist())
