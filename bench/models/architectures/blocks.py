"""Layers and residual blocks. Attribute names equal the state-dict keys of the published checkpoints."""

from collections import OrderedDict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.kernels import apply_norm_relu

type NormFactory = Callable[[int], nn.Module]


def make_sequential(**layers: nn.Module) -> nn.Sequential:
    """Return an `nn.Sequential` whose layers are named after the keyword arguments."""
    return nn.Sequential(OrderedDict(layers))


def make_conv(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    """Return a padded convolution with Kaiming initialization and no bias."""
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)
    nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return conv


def find_last_layer[Layer: nn.Module](network: nn.Module, layer_type: type[Layer]) -> tuple[str, Layer]:
    """Return the name and the module of the last registered layer of type `layer_type`."""
    return [(name, layer) for name, layer in network.named_modules() if isinstance(layer, layer_type)][-1]


class GroupNorm(nn.GroupNorm):
    """GroupNorm that avoids bf16 on a CPU, where PyTorch's channels-last kernel is seven times slower than in fp32."""

    def forward(self, x: Tensor) -> Tensor:
        is_cpu_bf16 = x.is_cpu and x.dtype == torch.bfloat16
        return super().forward(x.to(self.weight.dtype)).to(x.dtype) if is_cpu_bf16 else super().forward(x)


class GlobalAveragePool(nn.Module):
    """Average over height and width."""

    def forward(self, x: Tensor) -> Tensor:
        # The gradient inherits the memory format of the mean's input, and layers are slow on mixed memory formats.
        return x.movedim(1, -1).mean((1, 2)) if x.stride(1) == 1 else x.mean((2, 3))


class PaddedBlock(nn.Module):
    """A pre-activation block whose shortcut has no parameters: it pools and appends zero channels."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> None:
        super().__init__()
        self.norm1, self.conv1 = norm(in_channels), make_conv(in_channels, out_channels, stride=stride)
        self.norm2, self.conv2 = norm(out_channels), make_conv(out_channels, out_channels)
        self.added_channels = out_channels - in_channels

    def forward(self, x: Tensor) -> Tensor:
        residual = self.conv2(apply_norm_relu(self.norm2, self.conv1(apply_norm_relu(self.norm1, x))))
        if self.added_channels:
            # ceil_mode matches the output size of the strided convolution on odd input sizes.
            x = F.pad(F.avg_pool2d(x, 2, ceil_mode=True), (0, 0, 0, 0, 0, self.added_channels))
        return residual + x


class WideBlock(nn.Module):
    """A pre-activation block whose shortcut projects the activated input if the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> None:
        super().__init__()
        self.bn1, self.conv1 = norm(in_channels), make_conv(in_channels, out_channels, stride=stride)
        self.bn2, self.conv2 = norm(out_channels), make_conv(out_channels, out_channels)
        self.convShortcut = make_conv(in_channels, out_channels, 1, stride) if in_channels != out_channels else None

    def forward(self, x: Tensor) -> Tensor:
        activations = apply_norm_relu(self.bn1, x)
        residual = self.conv2(apply_norm_relu(self.bn2, self.conv1(activations)))
        return residual + (x if self.convShortcut is None else self.convShortcut(activations))


class ResidualBlock(nn.Module):
    """A post-activation block: ReLU(layers(x) + x), where x is projected if the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, norm: NormFactory, **layers: nn.Module):
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.layer_names = tuple(layers)
        self.downsample: nn.Module | None = None
        if stride != 1 or in_channels != out_channels:
            self.downsample = nn.Sequential(make_conv(in_channels, out_channels, 1, stride), norm(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        residual = x
        for name in self.layer_names:
            residual = getattr(self, name)(residual)
        return F.relu(residual + (x if self.downsample is None else self.downsample(x)), inplace=True)


def make_basic_block(in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> nn.Module:
    """Return ResNet's block of two 3×3 convolutions."""
    return ResidualBlock(
        in_channels, out_channels, stride, norm,
        conv1=make_conv(in_channels, out_channels, stride=stride), bn1=norm(out_channels), relu=nn.ReLU(inplace=True),
        conv2=make_conv(out_channels, out_channels), bn2=norm(out_channels),
    )  # fmt: skip


def make_bottleneck(in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> nn.Module:
    """Return ResNet's bottleneck block, with the stride on its 3×3 convolution."""
    width = out_channels // 4
    return ResidualBlock(
        in_channels, out_channels, stride, norm,
        conv1=make_conv(in_channels, width, 1), bn1=norm(width), relu1=nn.ReLU(inplace=True),
        conv2=make_conv(width, width, stride=stride), bn2=norm(width), relu2=nn.ReLU(inplace=True),
        conv3=make_conv(width, out_channels, 1), bn3=norm(out_channels),
    )  # fmt: skip


def make_grouped_bottleneck(in_channels: int, out_channels: int, stride: int, norm: NormFactory) -> nn.Module:
    """Return ResNeXt's bottleneck block, with 4 groups."""
    width = out_channels // 2
    return ResidualBlock(
        in_channels, out_channels, stride, norm,
        conv_reduce=make_conv(in_channels, width, 1), bn_reduce=norm(width), relu1=nn.ReLU(inplace=True),
        conv_conv=make_conv(width, width, stride=stride, groups=4), bn=norm(width), relu2=nn.ReLU(inplace=True),
        conv_expand=make_conv(width, out_channels, 1), bn_expand=norm(out_channels),
    )  # fmt: skip
