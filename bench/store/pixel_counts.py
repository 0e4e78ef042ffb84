"""Segmentation metrics from the counts of labeled, predicted and correct pixels per image and class."""

from collections.abc import Mapping

import numpy as np

type Rows = Mapping[str, np.ndarray]
COUNT_COLUMN_PREFIXES = ("labelled", "predicted", "correct")  # prefixes of the per-class columns, such as correct_0
PICTURE_COLUMNS = ("picture", "picture_mask", "picture_prediction")  # columns of PNG files, set on a few rows only


def is_segmentation(rows: Rows) -> bool:
    """Return whether `rows` hold pixel counts instead of one prediction per image."""
    return "volume" in rows


def stack_pixel_counts(rows: Rows) -> np.ndarray:
    """Return the labeled, predicted and correct counts, with the shape (3, images, classes)."""
    classes = range(sum(name.startswith("correct_") for name in rows))
    counts = [[rows[f"{kind}_{label}"] for label in classes] for kind in COUNT_COLUMN_PREFIXES]
    return np.array(counts, np.int64).swapaxes(1, 2)


def compute_pixel_accuracy(rows: Rows) -> np.ndarray:
    """Return the correct fraction of each image's labeled pixels, which is 1 for an image with none."""
    labeled, _, correct = stack_pixel_counts(rows).sum(2)
    return 1 - (labeled - correct) / labeled.clip(1)


def compute_volume_dice(rows: Rows) -> np.ndarray:
    """Return each volume's mean Dice score over every class but the first, in percent, by ascending volume index.

    A class that is neither labeled nor predicted is excluded. A volume that has only such classes scores 100.
    """
    volumes, volume_indices = np.unique(rows["volume"], return_inverse=True)
    labeled, predicted, correct = stack_pixel_counts(rows)[..., 1:]
    sizes, overlaps = np.zeros((2, len(volumes), labeled.shape[1]))
    np.add.at(sizes, volume_indices, labeled + predicted)
    np.add.at(overlaps, volume_indices, 2 * correct)
    class_counts = np.count_nonzero(sizes, axis=1)
    return 100 * np.where(class_counts, (overlaps / sizes.clip(1)).sum(1) / class_counts.clip(1), 1)


def compute_mean_iou(rows: Rows) -> float:
    """Return the mean IoU in percent, from the counts of all images, over the labeled or predicted classes."""
    labeled, predicted, correct = stack_pixel_counts(rows).sum(1)
    union = labeled + predicted - correct
    return 100 * float((correct / union.clip(1)).sum() / max(np.count_nonzero(union), 1))
