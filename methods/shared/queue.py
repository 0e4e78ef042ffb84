"""Queues of recent features, stored in fixed-size tensors that a CUDA graph can update."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Queue:
    """A ring buffer of the latest `length` rows for each of `class_count` classes."""

    def __init__(self, length: int, device: torch.device, class_count: int = 1) -> None:
        self.length, self._class_count = length, class_count
        self._added_counts = torch.zeros(class_count, dtype=torch.long, device=device)
        self._buffer: Tensor | None = None

    @property
    def rows(self) -> Tensor:
        """The contents of all slots, including those that are not filled."""
        assert self._buffer is not None, "Queue.rows requires an earlier call to Queue.add."
        return self._buffer[:-1]

    @property
    def is_filled(self) -> Tensor:
        """A mask of the filled slots."""
        return (torch.arange(self.length, device=self._added_counts.device) < self._added_counts[:, None]).flatten()

    def clear(self) -> None:
        """Mark every slot as empty."""
        self._added_counts.zero_()

    def add(self, rows: Tensor, labels: Tensor | None = None) -> None:
        """Append `rows` to the buffers of their `labels`, overwriting the oldest. The default label is 0."""
        discard_slot = self._class_count * self.length
        if self._buffer is None:
            self._buffer = rows.new_zeros(discard_slot + 1, rows.shape[1])
        labels = self._added_counts.new_zeros(len(rows)) if labels is None else labels
        one_hot = labels[:, None] == torch.arange(self._class_count, device=labels.device)
        batch_counts, ranks = one_hot.sum(0), one_hot.cumsum(0).gather(1, labels[:, None])[:, 0] - 1
        slots = labels * self.length + (self._added_counts[labels] + ranks) % self.length
        # A row that the same batch would overwrite goes to the discard slot, so that no two writes race.
        self._buffer[torch.where(ranks >= batch_counts[labels] - self.length, slots, discard_slot)] = rows.detach()
        self._added_counts += batch_counts


class FeatureBank(Queue):
    """Features with their class probabilities, for refining pseudo-labels by nearest neighbors."""

    def add_features(self, features: Tensor, probabilities: Tensor) -> None:
        """Store the normalized `features` with their `probabilities`, by predicted class if there are several."""
        labels = probabilities.argmax(1) if self._class_count > 1 else None
        self.add(torch.cat([F.normalize(features, dim=1), probabilities], 1), labels)

    def average_neighbors(self, features: Tensor, neighbor_count: int) -> Tensor:
        """Return, for each row of `features`, the mean probabilities of its nearest entries by cosine similarity."""
        feature_dim, is_filled = features.shape[1], self.is_filled
        similarity = torch.where(is_filled, F.normalize(features, dim=1) @ self.rows[:, :feature_dim].T, -torch.inf)
        nearest = similarity.topk(min(neighbor_count, len(is_filled))).indices
        weights = is_filled[nearest][..., None]
        return (self.rows[:, feature_dim:][nearest] * weights).sum(1) / weights.sum(1)
