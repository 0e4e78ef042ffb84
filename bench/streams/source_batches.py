"""Batch the source images that the user passes to `bench.adapt`."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from itertools import tee
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from bench.data.base import select_indices
from bench.utils.errors import BenchError


class SourceBatches:
    """Source images that every pass yields in the same order, because a method may pair the batches of two passes.

    Args:
        source_data: A tensor of images, a dataset, a data loader, or another iterable of batches. A sample or a batch
            may be a tuple that starts with the images.
        convert: Converts a batch to the method's input.
    """

    def __init__(self, source_data: Any, convert: Callable[[Any], Tensor]) -> None:
        self._convert, self._batches = convert, _make_repeatable(source_data)

    def __call__(self, batch_size: int, limit: int | None) -> Iterator[Tensor]:
        """Yield at most `limit` images (None: all) in batches of `batch_size`."""
        pending, image_count = [], 0
        for batch in self._batches():
            images = batch[0] if isinstance(batch, tuple | list) else batch
            images = self._convert(images)[: None if limit is None else limit - image_count]
            pending.append(images)
            image_count += len(images)
            if sum(map(len, pending)) >= batch_size:
                batches = list(torch.cat(pending).split(batch_size))
                pending = [batches.pop()] if len(batches[-1]) < batch_size else []
                yield from batches
            if image_count == limit:
                break
        if not image_count and limit != 0:
            raise BenchError("source_data is empty. Pass at least one image.")
        if sum(map(len, pending)):
            yield torch.cat(pending)


def _make_repeatable(source_data: Any) -> Callable[[], Iterable[Any]]:
    """Return a function that starts a new pass over the batches of `source_data`."""
    if isinstance(source_data, Tensor):
        return lambda: source_data.split(64)
    # A loader with a generator of its own draws nothing from the method's.
    if isinstance(source_data, IterableDataset):
        source_data = DataLoader(source_data, 64, generator=torch.Generator())
    elif isinstance(source_data, Dataset):
        # A prefix must be representative, and the images of an ImageFolder are grouped by class.
        indices = select_indices(len(source_data), None, "source_data", shuffle=True).tolist()  # type: ignore[arg-type]
        return lambda: DataLoader(source_data, 64, sampler=indices, generator=torch.Generator())
    elif (
        isinstance(source_data, DataLoader)
        and not isinstance(source_data.dataset, IterableDataset)
        and source_data.batch_sampler
    ):
        options = {
            name: getattr(source_data, name) for name in ("dataset", "collate_fn", "num_workers", "worker_init_fn")
        }
        index_batches = list(source_data.batch_sampler)
        return lambda: DataLoader(batch_sampler=index_batches, generator=torch.Generator(), **options)
    if isinstance(source_data, str) or not isinstance(source_data, Iterable):
        raise BenchError(
            f"source_data must be a tensor, a Dataset or an iterable of batches, not a {type(source_data).__name__}."
        )
    (batches,) = tee(source_data, 1)  # keeps the batches that any pass has read
    return lambda: copy(batches)
