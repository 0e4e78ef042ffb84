"""The built-in architecture names and the forms of a model spec. This module must not import torch."""

import re

from bench.data.base import DatasetMetadata
from bench.utils.errors import BenchError, make_unknown_name_error

DEEPLAB = "deeplabv3-resnet50"
SEGMENTERS = {
    "unet": "segmentation: the U-Net of OptTTA and TeSLA, 64 channels wide, BatchNorm",
    **{f"unet{width}": f"segmentation: the same U-Net, {width} channels wide" for width in (8, 16, 32)},
    DEEPLAB: "segmentation: torchvision's DeepLabv3, BatchNorm",
}
ARCHITECTURES = {
    "lenet": "LeNet-5 with no normalization layers",
    "lenet-bn": "LeNet-5 with BatchNorm after each convolution",
    "resnet26": "the TTT paper's CIFAR ResNet-26, GroupNorm",
    "resnet26-bn": "the TTT paper's CIFAR ResNet-26, BatchNorm",
    **{f"resnet{depth}": f"CIFAR ResNet-{depth}, BatchNorm" for depth in (20, 32, 44, 56, 110)},
    "resnet50-cifar": "the ResNet-50 of TTT++ and TeSLA: 3×3 stem, no max pool, BatchNorm",
    "wrn28-10": "Wide ResNet, BatchNorm; any wrnDEPTH-WIDTH works",
    "wrn40-2": "Wide ResNet, BatchNorm",
    "wrn40-2-gn": "Wide ResNet, GroupNorm; any wrnDEPTH-WIDTH-gn works",
    "resnext29": "AugMix's CIFAR ResNeXt-29, 4 groups of width 32, BatchNorm",
    **{f"resnet{depth}": f"ImageNet ResNet-{depth}, BatchNorm" for depth in (18, 50, 101, 152)},
    **{f"resnet{depth}-gn": f"ImageNet ResNet-{depth}, GroupNorm" for depth in (18, 50)},
    "mobilenetv2": "torchvision's MobileNetV2, BatchNorm",
    **SEGMENTERS,
}
SPEC_FORMS = {
    "FILE": "a checkpoint from `bench train`, or a state dict of one of these architectures",
    "ARCH@FILE": "a state dict; specify its normalization with :mean=R/G/B:std=R/G/B",
    "timm:NAME": "a pretrained timm model with its own preprocessing",
    "torchvision:NAME": "a pretrained torchvision classifier with its own preprocessing",
    "hf:NAME": "a transformers image classifier from Hugging Face or a directory, with its own preprocessing",
    "clip:NAME": "OpenAI's CLIP, such as clip:ViT-B-16, as a zero-shot classifier; :templates= selects the prompts",
    "clip:hf-hub:NAME": "any other open_clip model from Hugging Face, such as SigLIP; or clip:local-dir:PATH",
    "robustbench:NAME": "a model from the RobustBench model zoo",
    "FILE.py:factory": "a function that returns an nn.Module for images in [0, 1]",
}
TIMM_PREFIX, ROBUSTBENCH_PREFIX = "timm:", "robustbench:"
TORCHVISION_PREFIX, TRANSFORMERS_PREFIX, CLIP_PREFIX = "torchvision:", "hf:", "clip:"
WIDE_RESNET_PATTERN = re.compile(r"wrn(?P<depth>[0-9]{1,4})-(?P<width>[0-9]{1,4})(?P<group_norm>-gn)?")
MAX_WIDE_RESNET_DEPTH, MAX_WIDE_RESNET_WIDTH = 202, 20


def is_architecture(spec: str) -> bool:
    """Return whether `spec` names a built-in architecture, as opposed to a model that has weights."""
    return spec in ARCHITECTURES or WIDE_RESNET_PATTERN.fullmatch(spec) is not None


def check_architecture(name: str) -> None:
    """Raise `BenchError` unless `name` is a valid built-in architecture or `timm:NAME`, which its loader checks."""
    if not is_architecture(name) and not name.startswith(TIMM_PREFIX):
        raise make_unknown_name_error("architecture", name, ARCHITECTURES)
    if match := WIDE_RESNET_PATTERN.fullmatch(name):
        depth, width = int(match["depth"]), int(match["width"])
        if depth not in range(10, MAX_WIDE_RESNET_DEPTH + 1, 6) or not 1 <= width <= MAX_WIDE_RESNET_WIDTH:
            raise BenchError(
                f"{name} has {depth=} and {width=}. A Wide ResNet's depth must be 10, 16, 22, ... up to "
                f"{MAX_WIDE_RESNET_DEPTH}, and its width 1 to {MAX_WIDE_RESNET_WIDTH}."
            )


def check_task(architecture: str, metadata: DatasetMetadata) -> None:
    """Raise `BenchError` unless `architecture` supports the dataset's task."""
    if (architecture in SEGMENTERS) != (metadata.task == "segmentation"):
        raise BenchError(
            f"{metadata.name} is a {metadata.task} dataset, and {architecture} does not support that task. "
            f"Use a model such as {metadata.architecture}; see `bench list models`."
        )


def describe() -> list[tuple[str, str]]:
    """Return the (name, description) rows of `bench list models`."""
    return [*ARCHITECTURES.items(), *SPEC_FORMS.items()]
