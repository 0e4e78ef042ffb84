"""A bounded memory of test images with their predicted classes, on which RoTTA and NOTE train."""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.transforms.augment import resize_images


@dataclass(eq=False)
class MemoryEntry:
    """A stored image, its predicted label and entropy, and the number of images that preceded it in the stream."""

    image: Tensor
    label: int
    stream_index: int
    entropy: float = 0.0


class ImageMemory:
    """Up to `capacity` entries, oldest first. Subclasses decide what to insert and evict, and update `seen_count`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: list[MemoryEntry] = []
        self.seen_count = 0

    @property
    def is_full(self) -> bool:
        """Whether an insertion requires an eviction."""
        return len(self.entries) >= self.capacity

    def get_class_entries(self, label: int) -> list[MemoryEntry]:
        """Return the entries of the class `label`."""
        return [entry for entry in self.entries if entry.label == label]

    def get_majority_entries(self) -> list[MemoryEntry]:
        """Return the entries of the classes that have the most entries, grouped by class."""
        entries_by_label = defaultdict(list)
        for entry in self.entries:
            entries_by_label[entry.label].append(entry)
        max_count = max(map(len, entries_by_label.values()))
        return [entry for entries in entries_by_label.values() if len(entries) == max_count for entry in entries]

    def insert(self, image: Tensor, label: int, entropy: float = 0.0, *, evict: MemoryEntry | None = None) -> None:
        """Append an entry, after removing the entry `evict`, if any."""
        if evict is not None:
            self.entries.remove(evict)
        # Clone, because a view would keep the storage of its whole batch alive.
        self.entries.append(MemoryEntry(image.clone(), label, self.seen_count, entropy))

    def stack_images(self) -> Tensor:
        """Return the stored images as a batch, resized to the size of the newest."""
        size = self.entries[-1].image.shape[1:]
        return torch.cat([resize_images(entry.image[None], size) for entry in self.entries])
