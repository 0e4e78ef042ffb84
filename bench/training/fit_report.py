"""Measure how well a trained model fits its training images."""

import numpy as np
import torch
import torch.nn.functional as F

from bench.data.base import IGNORE_INDEX
from bench.models.model import Model
from bench.training.training_set import ImagesWithMasks, TrainingSet
from bench.utils.console import format_count

MAX_IMAGES = 500


@torch.no_grad()
def describe_fit(model: Model, training_set: TrainingSet, batch_size: int) -> str:
    """Return a phrase with the cross-entropy and accuracy of an eval-mode `model` on unaugmented training images.

    In segmentation, both are means over the labeled pixels.
    """
    images, device, size = training_set.images, model.mean.device, training_set.image_size
    indices = np.linspace(0, training_set.image_count - 1, min(training_set.image_count, MAX_IMAGES)).astype(int)
    has_masks, loss_sum, correct_count, label_count = isinstance(images, ImagesWithMasks), 0.0, 0, 0
    for batch_indices in np.split(indices, range(batch_size, len(indices), batch_size)):
        pixels = torch.from_numpy(images.read(batch_indices)).to(device)
        if has_masks:
            inputs, labels = training_set.convert_pixels(pixels[..., :-1]), pixels[..., -1].long()
            labels = labels.masked_fill(labels == IGNORE_INDEX, -1)
        else:
            inputs, labels = training_set.convert_pixels(pixels), torch.from_numpy(images.labels[batch_indices])
            labels = labels.to(device, torch.long)
            if size:  # Training images are decoded with a margin for the random crop.
                margin = (inputs.shape[-1] - size) // 2
                inputs = inputs[..., margin : margin + size, margin : margin + size]
        logits = model(inputs if model.autoencoder is None else model.reconstruct(inputs))
        loss_sum += F.cross_entropy(logits, labels, ignore_index=-1, reduction="sum").item()
        correct_count += int((logits.argmax(1) == labels).sum())
        label_count += int((labels >= 0).sum())
    loss, accuracy = loss_sum / max(label_count, 1), 100 * correct_count / max(label_count, 1)
    metric_name = "pixel accuracy" if has_masks else "accuracy"
    return f"loss {loss:.3f} and {metric_name} {accuracy:.1f}% on {format_count(len(indices), 'training image')}"
