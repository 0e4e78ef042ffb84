"""Compare two sets of cells image by image."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from bench.store.metrics import TASK_METRICS, Rows, compute_correctness
from bench.store.pixel_counts import compute_volume_dice, is_segmentation, stack_pixel_counts

CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 2000
MAX_DISTINCT_VALUES = 1000  # with more distinct differences, the normal approximation replaces the bootstrap
_PER_IMAGE = {name: metric.per_image for name, metric in TASK_METRICS["classification"].items() if metric.per_image}


@dataclass(frozen=True)
class PairedEffect:
    """The metric of the second cell of each pair minus that of the first, with its confidence interval."""

    change: float
    low: float
    high: float
    fixed_count: int  # wrong in the first cell and correct in the second; in segmentation, improved images or volumes
    broken_count: int
    changed_count: int  # predictions that differ
    prediction_count: int
    image_count: int
    baseline: float  # the metric of the first cells on the common images
    is_complete: bool  # whether all images are common to both cells of each pair

    def format_change(self, decimals: int) -> str:
        """Format the change and its interval with `decimals` digits, such as "+6.0 (+4.6, +7.5)"."""
        return f"{self.change:+z.{decimals}f} ({self.low:+z.{decimals}f}, {self.high:+z.{decimals}f})"


def get_paired_metric(metric: str) -> str:
    """Return `metric` if it is a mean over images or volumes, and otherwise "accuracy"."""
    return metric if metric in (*_PER_IMAGE, "dice") else "accuracy"


def get_resampling_unit(metric: str) -> str:
    """Return the noun for what the bootstrap resamples for `metric`."""
    return "volume" if metric == "dice" else "base image"


def compute_paired_effect(pairs: Iterable[tuple[Rows, Rows]], metric: str) -> PairedEffect | None:
    """Compare the rows of each pair on their common images, over all visits to those images.

    Args:
        pairs: The rows of the first and the second cell of each pair.
        metric: A result of `get_paired_metric`.

    Returns:
        The mean over pairs, or None if a pair has no common image or has different labels for one.
    """
    samples, baselines, changes = [], [], []
    fixed_count = broken_count = changed_count = 0
    is_complete = True
    for pair in pairs:
        first_indices, second_indices = _align_visits(pair[0]["sample"], pair[1]["sample"])
        first, second = _take_rows(pair[0], first_indices), _take_rows(pair[1], second_indices)
        if len(first_indices) == 0 or not np.array_equal(_get_labels(first), _get_labels(second)):
            return None
        common_indices = np.unique(first_indices), np.unique(second_indices)
        is_complete &= [len(indices) for indices in common_indices] == [len(rows["sample"]) for rows in pair]
        if metric == "dice":
            samples.append(np.unique(first["volume"]))
            before, after = map(compute_volume_dice, map(_take_rows, pair, common_indices))
            gain = after - before
        else:
            samples.append(first["sample"])
            before = _PER_IMAGE[metric](first) * _weight_visits(first["sample"], first_indices)
            after = _PER_IMAGE[metric](second) * _weight_visits(second["sample"], second_indices)
            gain = compute_correctness(second).astype(np.float64) - compute_correctness(first)
        baselines.append(before.mean())
        changes.append(after - before)
        fixed_count, broken_count = fixed_count + int(np.sum(gain > 0)), broken_count + int(np.sum(gain < 0))
        is_changed = gain if is_segmentation(first) else first["prediction"] != second["prediction"]
        changed_count += int(np.count_nonzero(is_changed))
    # As in a table's mean, every pair has the same weight, however often the stream visits its shift.
    lengths = np.array([len(pair_changes) for pair_changes in changes])
    weights = np.repeat(lengths.max() / lengths, lengths)
    # One base image recurs under every corruption, severity and seed, so it is resampled as a whole.
    image_indices = np.unique(np.concatenate(samples), return_inverse=True)[1]
    visits, totals = np.bincount(image_indices, weights), np.bincount(image_indices, weights * np.concatenate(changes))
    change = float(totals.sum() / visits.sum())
    low, high = _compute_interval((totals - change * visits) / visits.mean())
    counts = fixed_count, broken_count, changed_count, len(image_indices), len(visits)
    return PairedEffect(change, change + low, change + high, *counts, float(np.mean(baselines)), is_complete)


def _get_labels(rows: Rows) -> np.ndarray:
    return stack_pixel_counts(rows)[0] if is_segmentation(rows) else rows["label"]


def _take_rows(rows: Rows, indices: np.ndarray) -> Rows:
    return {name: column[indices] for name, column in rows.items()}


def _align_visits(first_samples: np.ndarray, second_samples: np.ndarray) -> list[np.ndarray]:
    """Return row indices that pair the visits to each common image in order, repeating the fewer visits."""
    if np.array_equal(first_samples, second_samples):
        return [np.arange(len(first_samples))] * 2
    common_samples = np.intersect1d(first_samples, second_samples)
    visit_tables = []
    for samples in first_samples, second_samples:
        order = np.argsort(samples, kind="stable")
        starts = np.searchsorted(samples[order], common_samples, "left")
        visit_tables.append((order, starts, np.searchsorted(samples[order], common_samples, "right") - starts))
    pair_counts = np.maximum(*(visit_counts for _, _, visit_counts in visit_tables))
    images = np.repeat(np.arange(len(common_samples)), pair_counts)
    visits = np.arange(len(images)) - (pair_counts.cumsum() - pair_counts)[images]
    return [order[starts[images] + visits % visit_counts[images]] for order, starts, visit_counts in visit_tables]


def _weight_visits(samples: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
    """Return weights by which all visits to an image count equally, though `_align_visits` repeated some."""
    inverse_repeats = 1 / np.bincount(row_indices)[row_indices]
    return inverse_repeats * np.bincount(samples)[samples] / np.bincount(samples, inverse_repeats)[samples]


def _compute_interval(deviations: np.ndarray) -> tuple[float, float]:
    """Return the percentile bootstrap interval of the mean. It samples counts of distinct values, for speed."""
    size, tail = len(deviations), (1 - CONFIDENCE_LEVEL) / 2
    values, counts = np.unique(deviations, return_counts=True)
    if len(values) > MAX_DISTINCT_VALUES:
        margin = NormalDist().inv_cdf(1 - tail) * float(deviations.std()) / size**0.5
        return -margin, margin
    means = np.random.default_rng(0).multinomial(size, counts / size, RESAMPLE_COUNT) @ values / size
    low, high = np.quantile(means, [tail, 1 - tail])
    return float(low), float(high)
