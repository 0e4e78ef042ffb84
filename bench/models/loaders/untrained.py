"""Build a randomly initialized network, and its default preprocessing, from an architecture name."""

from dataclasses import replace

from torch import nn

from bench.data.base import Preprocess
from bench.models.architectures.classifiers import IMAGENET_STAGE_DEPTHS, make_network
from bench.models.architectures.segmenters import DeepLab, UNet
from bench.models.catalog import DEEPLAB, SEGMENTERS, TIMM_PREFIX
from bench.models.components import (
    CENTERED_NORMALIZATION,
    IDENTITY_NORMALIZATION,
    IMAGENET_NORMALIZATION,
    ModelComponents,
    Normalization,
    with_input_size,
)
from bench.models.loaders.timm_models import load_timm_model

IMAGENET_PREPROCESS = Preprocess(224, crop=0.875)


def get_default_preprocessing(architecture: str) -> tuple[Preprocess, Normalization]:
    """Return the preprocessing and normalization that are conventional for a built-in architecture."""
    if architecture in SEGMENTERS:
        return Preprocess(), IMAGENET_NORMALIZATION if architecture == DEEPLAB else CENTERED_NORMALIZATION
    if architecture.removesuffix("-gn") in ("mobilenetv2", *(f"resnet{depth}" for depth in IMAGENET_STAGE_DEPTHS)):
        return IMAGENET_PREPROCESS, IMAGENET_NORMALIZATION
    return Preprocess(32), IDENTITY_NORMALIZATION if architecture.startswith("lenet") else CENTERED_NORMALIZATION


def build_untrained(architecture: str, class_count: int, channels: int, image_size: int | None) -> ModelComponents:
    """Build the components of a model, with weights drawn from torch's global RNG.

    Args:
        architecture: A built-in architecture name, or `timm:NAME`.
        class_count: The number of outputs.
        channels: The number of input channels. timm's models and DeepLab keep their own.
        image_size: The input size in pixels, or None for the architecture's default.
    """
    if architecture.startswith(TIMM_PREFIX):
        return load_timm_model(architecture, pretrained=False, class_count=class_count, image_size=image_size)
    preprocess, normalization = get_default_preprocessing(architecture)
    channels = 3 if architecture == DEEPLAB else channels
    preprocess = replace(with_input_size(preprocess, image_size), channels=channels)
    if architecture == DEEPLAB:
        network: nn.Module = DeepLab(class_count)
    elif architecture in SEGMENTERS:
        network = UNet(class_count, channels, int(architecture.removeprefix("unet") or 64))
    else:
        assert preprocess.size is not None
        network = make_network(architecture, class_count, channels, preprocess.size)
    return ModelComponents(
        name=architecture,
        architecture=architecture,
        network=network,
        preprocess=preprocess,
        normalization=normalization if len(normalization.mean) in (1, channels) else CENTERED_NORMALIZATION,
    )
