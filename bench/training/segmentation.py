"""The default settings and the objective for training a segmentation network."""

from dataclasses import replace

import torch
from torch import Tensor

from bench.data.base import IGNORE_INDEX, DatasetMetadata
from bench.models.catalog import DEEPLAB
from bench.training.objectives import Objective
from bench.training.recipes import TrainingSettings
from bench.transforms.warps import CROP_DRAWS, apply_warps, make_crop_warps

MIN_CROP_SCALE = 0.7  # A fraction of the image's height and width.


def get_segmentation_settings(architecture: str, metadata: DatasetMetadata, is_pretrained: bool) -> TrainingSettings:
    """Return the default settings for training `architecture` on the segmentation dataset of `metadata`."""
    batch_size, lr = 8 if architecture == DEEPLAB else 16, 2e-4 if is_pretrained else 1e-3
    settings = TrainingSettings(
        epochs=100, batch_size=batch_size, optimizer="adam", lr=lr, weight_decay=0.0, schedule="cosine"
    )
    if metadata.family == "visda-s":
        return replace(settings, epochs=5)
    return replace(settings, epochs=4, batch_size=32, lr=1e-2) if metadata.family == "mnist-demo" else settings


class SegmentationObjective(Objective):
    """The mask loss on a random crop and flip of each image and its mask, which is the last channel of `pixels`."""

    @property
    def draw_count(self) -> int:
        return 1 + CROP_DRAWS

    def __call__(self, pixels: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        scales = MIN_CROP_SCALE + (1 - MIN_CROP_SCALE) * draws[:, :1]
        transforms = make_crop_warps(scales, draws[:, 1:], flips=self.training_set.augmentation.flips)
        images = apply_warps(self.training_set.convert_pixels(pixels[..., :-1]), transforms)
        return compute_mask_loss(
            self.model(images), apply_warps(pixels[:, None, ..., -1].float(), transforms, mode="nearest")
        )


def compute_mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return cross-entropy plus one minus the soft Dice score, computed over the batch and averaged over classes.

    Args:
        logits: The predictions, of shape (N, classes, H, W).
        masks: The class indices, of shape (N, 1, H, W). Pixels with the ignore label do not contribute.
    """
    is_labeled = masks != IGNORE_INDEX
    targets = masks == torch.arange(logits.shape[1], device=logits.device).view(-1, 1, 1)
    log_probabilities = logits.log_softmax(1)
    probabilities, pixel_dims = log_probabilities.exp() * is_labeled, (0, 2, 3)
    dice = (2 * (probabilities * targets).sum(pixel_dims) + 1) / ((probabilities + targets).sum(pixel_dims) + 1)
    return 1 - dice.mean() - (log_probabilities * targets).sum() / is_labeled.sum().clamp(min=1)
