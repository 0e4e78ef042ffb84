"""A cache with a fixed number of entries per class, which TDA, BoostAdapter and DMN fill with test features.

These methods insert one image and then predict it. What they insert never depends on an earlier prediction, so the
contents that each image of a batch would see can be computed for the whole batch at once.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheHistory:
    """The contents of a cache at each of several times.

    Attributes:
        entries: The stored and the offered entries, of shape (entries, width).
        labels: The class of each entry.
        entropies: The entropy of each entry.
        ranks: The number of entries of the same class that would be evicted later, of shape (times, entries).
        is_present: Whether the entry is in the cache, of shape (times, entries).
    """

    entries: Tensor
    labels: Tensor
    entropies: Tensor
    ranks: Tensor
    is_present: Tensor


class ClassCache:
    """The `capacity` entries of each class that have the lowest entropy. Of two equal ones, the earlier is kept.

    Args:
        capacity: The maximum number of entries per class.
        width: The length of an entry.
        device: The device of the entries.
        evict_oldest: Whether to keep the latest entries instead, whatever their entropy.

    Attributes:
        contents: The current contents, as a history with one time.
    """

    def __init__(self, capacity: int, width: int, device: torch.device, *, evict_oldest: bool = False) -> None:
        self.capacity, self._evict_oldest = capacity, evict_oldest
        entries, labels = torch.empty(0, width, device=device), torch.empty(0, dtype=torch.long, device=device)
        self.contents = CacheHistory(entries, labels, entries[:, 0], labels[None], labels[None].bool())

    def insert(
        self, entries: Tensor, labels: Tensor, entropies: Tensor, is_admitted: Tensor | None = None
    ) -> CacheHistory:
        """Insert the rows of `entries` in order, and return the contents after each row.

        Args:
            entries: The new entries, of shape (images, width).
            labels: The class of each.
            entropies: The entropy of each.
            is_admitted: A mask of the rows to insert. None inserts all of them.
        """
        stored, stored_count = self.contents, len(self.contents.labels)
        if is_admitted is None:
            is_admitted = torch.ones_like(labels, dtype=torch.bool)
        all_labels, all_entropies = torch.cat([stored.labels, labels]), torch.cat([stored.entropies, entropies])
        indices = torch.arange(len(all_labels), device=labels.device)
        new_indices = indices[stored_count:, None]

        # The masks below have one row per new entry, and one column per stored or new entry.
        is_same_class = (labels[:, None] == all_labels) & is_admitted[:, None]
        if self._evict_oldest:
            has_priority = new_indices > indices
        else:
            is_tied = entropies[:, None] == all_entropies
            has_priority = torch.where(is_tied, new_indices < indices, entropies[:, None] < all_entropies)
        initial_ranks = (is_same_class & ~has_priority)[:, :stored_count].sum(1).where(is_admitted, self.capacity)
        ranks = torch.cat([stored.ranks[0], initial_ranks]) + (is_same_class & has_priority).cumsum(0)
        is_present = (ranks < self.capacity) & (indices <= new_indices)

        history = CacheHistory(torch.cat([stored.entries, entries]), all_labels, all_entropies, ranks, is_present)
        kept = is_present[-1].nonzero()[:, 0]
        self.contents = CacheHistory(
            history.entries[kept], all_labels[kept], all_entropies[kept], ranks[-1:, kept], is_present[-1:, kept]
        )
        return history


def compute_affinities(similarities: Tensor, beta: float) -> Tensor:
    """Return the weight exp(-`beta` (1 - similarity)) of a cached feature, for each of the cosine `similarities`."""
    return (beta * (similarities - 1)).exp()
