"""Select and order samples by label."""

import numpy as np


def select_long_tail(labels: np.ndarray, ratio: float) -> np.ndarray:
    """Select the first samples of each class, with counts that decrease geometrically by class index.

    Args:
        labels: The class of each sample.
        ratio: The sample count of the first class divided by that of the last.

    Returns:
        Sorted indices into `labels`.
    """
    classes, counts = np.unique(labels, return_counts=True)
    quotas = np.maximum(1, np.round(counts[0] * np.geomspace(1, 1 / ratio, len(classes)))).astype(int)
    class_indices = [np.flatnonzero(labels == label)[:quota] for label, quota in zip(classes, quotas, strict=True)]
    return np.sort(np.concatenate(class_indices))


def sample_dirichlet_order(labels: np.ndarray, concentration: float, rng: np.random.Generator) -> np.ndarray:
    """Sample a temporally correlated order, as in NOTE (Gong et al. 2022).

    There are as many time slots as classes. Each class is split among the slots that are not yet full, in proportions
    drawn from a Dirichlet distribution. Within a slot, the classes are contiguous and in random order.

    Args:
        labels: The class of each sample.
        concentration: The Dirichlet parameter. A lower value gives longer runs of one class.
        rng: The source of all random draws.

    Returns:
        A permutation of the indices into `labels`.
    """
    classes = np.unique(labels)
    slot_sizes, arrival_times = np.zeros(len(classes), int), np.empty(len(labels))
    for label in classes:
        indices = np.flatnonzero(labels == label)
        slots = np.flatnonzero(slot_sizes < len(labels) / len(classes))
        ends = (rng.dirichlet(np.full(len(slots), concentration)).cumsum()[:-1] * len(indices)).round().astype(int)
        counts = np.diff(ends, prepend=0, append=len(indices))
        slot_sizes[slots] += counts
        arrival_times[indices] = np.repeat(slots + rng.random(len(slots)), counts)
    return np.argsort(arrival_times, kind="stable")
