"""Metrics that are computed from a cell's rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from bench.store.pixel_counts import Rows as Rows
from bench.store.pixel_counts import compute_mean_iou, compute_pixel_accuracy, compute_volume_dice, is_segmentation

CALIBRATION_BIN_COUNT = 15
COLLAPSE_FRACTION = 0.9  # of the predictions, from some step to the stream's end, are one class
MIN_COLLAPSE_LENGTH = 50  # a shorter sequence of one class may be chance
NO_COLLAPSE = -1


@dataclass(frozen=True)
class Metric:
    """A function of a cell's rows, with its display settings."""

    title: str
    compute: Callable[[Rows], float]
    higher_is_better: bool = False
    decimals: int = 1
    per_image: Callable[[Rows], np.ndarray] | None = None  # set if the metric is a mean over images

    @classmethod
    def from_per_image(cls, title: str, per_image: Callable[[Rows], np.ndarray], **settings: Any) -> Self:
        """Define a metric as the mean of per-image values."""
        return cls(title, lambda rows: float(per_image(rows).mean(dtype=float)), per_image=per_image, **settings)


def compute_correctness(rows: Rows) -> np.ndarray:
    """Return whether each prediction is correct, or in segmentation each image's fraction of correct pixels."""
    return compute_pixel_accuracy(rows) if is_segmentation(rows) else rows["prediction"] == rows["label"]


def compute_calibration_bins(rows: Rows) -> np.ndarray:
    """Return the image count, correct count and summed confidence of each equal-width confidence bin."""
    confidence = rows["confidence"].astype(np.float64)
    bins = np.clip(np.ceil(confidence * CALIBRATION_BIN_COUNT).astype(int) - 1, 0, CALIBRATION_BIN_COUNT - 1)
    all_weights = None, compute_correctness(rows), confidence
    return np.stack([np.bincount(bins, weights, CALIBRATION_BIN_COUNT) for weights in all_weights])


def _compute_calibration_error(rows: Rows) -> float:
    image_counts, correct_counts, confidence_sums = compute_calibration_bins(rows)
    return 100 * float(np.abs(correct_counts - confidence_sums).sum() / image_counts.sum())


def _compute_class_error(rows: Rows) -> float:
    _, class_indices, class_sizes = np.unique(rows["label"], return_inverse=True, return_counts=True)
    return 100 * float(np.mean(np.bincount(class_indices, weights=~compute_correctness(rows)) / class_sizes))


def _is_grouped_by_class(labels: np.ndarray) -> bool:
    """Return whether equal labels are consecutive, so that a long sequence of one prediction may be correct."""
    repeat_probability = np.sum((np.bincount(labels) / len(labels)) ** 2)
    return bool(np.all(labels[1:] >= labels[:-1]) or np.mean(labels[1:] == labels[:-1]) > (1 + repeat_probability) / 2)


def _find_collapse_step(rows: Rows) -> float:
    """Return the step from which nearly every prediction is one class though most labels are not, or `NO_COLLAPSE`."""
    if is_segmentation(rows) or len(rows["label"]) < MIN_COLLAPSE_LENGTH:
        return NO_COLLAPSE
    labels, predictions = rows["label"], rows["prediction"]
    dominant_class = np.bincount(predictions[-MIN_COLLAPSE_LENGTH:]).argmax()
    # Summed from the end, this rises while the class exceeds COLLAPSE_FRACTION, and peaks where that began.
    surplus = np.cumsum((predictions[::-1] == dominant_class) - COLLAPSE_FRACTION)
    length = int(surplus.argmax()) + 1
    if length < MIN_COLLAPSE_LENGTH or np.mean(labels[-length:] == dominant_class) > 0.5:
        return NO_COLLAPSE
    # With grouped labels, confusing one or two classes looks the same, so the prediction must span three.
    if _is_grouped_by_class(labels) and np.bincount(labels[-length:]).max() > length / 3:
        return NO_COLLAPSE
    return int(rows["step"][-length])


_COMMON_METRICS = {
    "accuracy": Metric.from_per_image(
        "Accuracy (%)", lambda rows: 100.0 * compute_correctness(rows), higher_is_better=True
    ),
    "error": Metric.from_per_image("Error (%)", lambda rows: 100 - 100.0 * compute_correctness(rows)),
    "collapse": Metric("Step of collapse", _find_collapse_step, decimals=0),
}
_CLASSIFICATION_METRICS = {
    "class-error": Metric("Class-averaged error (%)", _compute_class_error),
    "top5": Metric.from_per_image(
        "Top-5 accuracy (%)", lambda rows: 100.0 * (rows["label_rank"] < 5), higher_is_better=True
    ),
    "ece": Metric("Expected calibration error (%)", _compute_calibration_error),
    "nll": Metric.from_per_image("Negative log-likelihood", lambda rows: rows["nll"], decimals=3),
    "brier": Metric.from_per_image("Brier score", lambda rows: rows["brier"], decimals=3),
}
_SEGMENTATION_METRICS = {
    "dice": Metric("Dice (%)", lambda rows: float(compute_volume_dice(rows).mean()), higher_is_better=True),
    "dice-std": Metric("SD of Dice over volumes", lambda rows: float(compute_volume_dice(rows).std())),
    "miou": Metric("mIoU (%)", compute_mean_iou, higher_is_better=True),
}
TASK_METRICS = {
    "classification": _COMMON_METRICS | _CLASSIFICATION_METRICS,
    "segmentation": _SEGMENTATION_METRICS | _COMMON_METRICS,
}
