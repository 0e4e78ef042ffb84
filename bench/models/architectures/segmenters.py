"""Segmentation networks. Test-time methods treat the submodule named `classifier` as the head."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class UNet(nn.Module):
    """A U-Net with four downsampling levels and bilinear upsampling, for images of any size.

    Args:
        class_count: The number of logits per pixel.
        channels: The number of input channels.
        width: The number of channels in the first level. OptTTA and TeSLA use 64.
    """

    def __init__(self, class_count: int, channels: int, width: int) -> None:
        super().__init__()
        widths = [width, 2 * width, 4 * width, 8 * width, 8 * width]
        self.down = nn.ModuleList(_make_level(outer, inner, inner) for outer, inner in pairwise([channels, *widths]))
        self.up = nn.ModuleList(_make_level(2 * skip, skip, max(skip // 2, width)) for skip in widths[-2::-1])
        self.classifier = nn.Conv2d(width, class_count, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for level in self.down:
            x = level(F.max_pool2d(x, 2, ceil_mode=True) if skips else x)
            skips.append(x)
        for level, skip in zip(self.up, skips[-2::-1], strict=True):
            x = level(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear", align_corners=True)], 1))
        return self.classifier(x)


def _make_level(in_channels: int, hidden_channels: int, out_channels: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, hidden_channels, 3, padding=1), nn.BatchNorm2d(hidden_channels), nn.ReLU(inplace=True),
        nn.Conv2d(hidden_channels, out_channels, 3, padding=1), nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True),
    )  # fmt: skip


class DeepLab(nn.Module):
    """torchvision's DeepLabv3 on a ResNet-50, with the same state-dict keys and no auxiliary head."""

    def __init__(self, class_count: int) -> None:
        from torchvision.models.segmentation import deeplabv3_resnet50

        super().__init__()
        network = deeplabv3_resnet50(weights_backbone=None, num_classes=class_count)
        self.backbone, self.classifier = network.backbone, network.classifier

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.classifier(self.backbone(x)["out"]), x.shape[2:], mode="bilinear")
