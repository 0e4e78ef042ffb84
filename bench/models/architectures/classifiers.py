"""The built-in classifiers. All but MobileNetV2 are an `nn.Sequential`, which can be split before any named layer."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import nn

from bench.models.architectures import blocks
from bench.models.architectures.blocks import GlobalAveragePool, NormFactory, make_conv, make_sequential
from bench.models.catalog import WIDE_RESNET_PATTERN, check_architecture

type BlockFactory = Callable[[int, int, int, NormFactory], nn.Module]
IMAGENET_STAGE_DEPTHS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
LENET_IMAGE_SIZE = 32
PROJECTION_SIZE = 128


def make_network(architecture: str, class_count: int, channels: int, image_size: int) -> nn.Module:
    """Return a randomly initialized classifier that takes normalized images.

    Args:
        architecture: The name of a built-in classification architecture.
        class_count: The number of outputs.
        channels: The number of input channels.
        image_size: The input size in pixels. Only LeNet depends on it.
    """
    check_architecture(architecture)
    name, _, variant = architecture.partition("-")
    if match := WIDE_RESNET_PATTERN.fullmatch(architecture):
        norm: NormFactory = partial(blocks.GroupNorm, 8) if match["group_norm"] else nn.BatchNorm2d
        return _make_wide_resnet(class_count, channels, int(match["depth"]), int(match["width"]), norm)
    if name == "lenet":
        return _make_lenet(class_count, channels, image_size, nn.BatchNorm2d if variant else nn.Identity)
    if name == "resnet26":
        return _make_resnet26(class_count, channels, nn.BatchNorm2d if variant else partial(blocks.GroupNorm, 8))
    if name == "resnext29":
        return _make_resnext29(class_count, channels)
    if name == "mobilenetv2":
        return _make_mobilenet(class_count, channels)
    depth = int(name.removeprefix("resnet"))
    if depth not in IMAGENET_STAGE_DEPTHS:
        return _make_cifar_resnet(class_count, channels, depth)
    norm = partial(blocks.GroupNorm, 32) if variant == "gn" else nn.BatchNorm2d
    return _make_imagenet_resnet(class_count, channels, depth, norm, cifar_stem=variant == "cifar")


def make_projection_head(network: nn.Module) -> nn.Module:
    """Return SimCLR's two-layer projection head for the input of the last linear layer of `network`."""
    width = blocks.find_last_layer(network, nn.Linear)[1].in_features
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, PROJECTION_SIZE))


def _make_stages(
    prefix: str, block: BlockFactory, norm: NormFactory, in_channels: int, widths: Sequence[int], depths: Sequence[int]
) -> dict[str, nn.Sequential]:
    """Return stages named `prefix` plus a number from 1. Each stage after the first halves the resolution."""
    stages = {}
    for number, (width, depth) in enumerate(zip(widths, depths, strict=True), start=1):
        first_block = block(in_channels, width, min(number, 2), norm)
        other_blocks = (block(width, width, 1, norm) for _ in range(depth - 1))
        stages[f"{prefix}{number}"], in_channels = nn.Sequential(first_block, *other_blocks), width
    return stages


def _make_lenet(class_count: int, channels: int, image_size: int, norm: NormFactory) -> nn.Module:
    padding = max(0, LENET_IMAGE_SIZE - image_size + 1) // 2
    feature_map_size = ((image_size + 2 * padding - 4) // 2 - 4) // 2
    return make_sequential(
        conv1=nn.Conv2d(channels, 6, 5, padding=padding), bn1=norm(6), relu1=nn.ReLU(), pool1=nn.MaxPool2d(2),
        conv2=nn.Conv2d(6, 16, 5), bn2=norm(16), relu2=nn.ReLU(), pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(16 * feature_map_size**2, 120), relu3=nn.ReLU(),
        fc2=nn.Linear(120, 84), relu4=nn.ReLU(),
        fc=nn.Linear(84, class_count),
    )  # fmt: skip


def _make_resnet26(class_count: int, channels: int, norm: NormFactory) -> nn.Module:
    return make_sequential(
        stem=make_conv(channels, 16),
        **_make_stages("stage", blocks.PaddedBlock, norm, 16, (16, 32, 64), (4, 4, 4)),
        norm=norm(64),
        relu=nn.ReLU(),
        pool=GlobalAveragePool(),
        fc=nn.Linear(64, class_count),
    )


def _make_cifar_resnet(class_count: int, channels: int, depth: int) -> nn.Module:
    return make_sequential(
        conv1=make_conv(channels, 16),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(inplace=True),
        **_make_stages("layer", blocks.make_basic_block, nn.BatchNorm2d, 16, (16, 32, 64), [(depth - 2) // 6] * 3),
        pool=GlobalAveragePool(),
        fc=nn.Linear(64, class_count),
    )


def _make_wide_resnet(class_count: int, channels: int, depth: int, width: int, norm: NormFactory) -> nn.Module:
    widths = (16 * width, 32 * width, 64 * width)
    stages = _make_stages("block", blocks.WideBlock, norm, 16, widths, [(depth - 4) // 6] * 3)
    head = nn.Linear(widths[-1], class_count)
    nn.init.zeros_(head.bias)
    return make_sequential(
        conv1=make_conv(channels, 16),
        **{name: make_sequential(layer=stage) for name, stage in stages.items()},
        bn1=norm(widths[-1]),
        relu=nn.ReLU(),
        pool=GlobalAveragePool(),
        fc=head,
    )


def _make_resnext29(class_count: int, channels: int) -> nn.Module:
    return make_sequential(
        conv_1_3x3=make_conv(channels, 64),
        bn_1=nn.BatchNorm2d(64),
        relu=nn.ReLU(inplace=True),
        **_make_stages("stage_", blocks.make_grouped_bottleneck, nn.BatchNorm2d, 64, (256, 512, 1024), (3, 3, 3)),
        pool=GlobalAveragePool(),
        classifier=nn.Linear(1024, class_count),
    )


def _make_imagenet_resnet(
    class_count: int, channels: int, depth: int, norm: NormFactory, cifar_stem: bool
) -> nn.Module:
    block, first_width = (blocks.make_basic_block, 64) if depth == 18 else (blocks.make_bottleneck, 256)
    widths = [first_width << stage for stage in range(4)]
    return make_sequential(
        conv1=make_conv(channels, 64) if cifar_stem else make_conv(channels, 64, 7, 2),
        bn1=norm(64),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.Identity() if cifar_stem else nn.MaxPool2d(3, 2, 1),
        **_make_stages("layer", block, norm, 64, widths, IMAGENET_STAGE_DEPTHS[depth]),
        pool=GlobalAveragePool(),
        fc=nn.Linear(widths[-1], class_count),
    )


def _make_mobilenet(class_count: int, channels: int) -> nn.Module:
    from torchvision.models import MobileNetV2

    network = MobileNetV2(class_count)
    network.features[0][0] = make_conv(channels, 32, stride=2)
    return network
