"""Compute the frozen source model's logits and features once for all the cells that read the same images.

Rounding can depend on a batch's composition. The outputs are therefore always computed in file order, whatever the
stream's order, so that a cell has the same rows whether it computes them or finds them in the cache.
"""

import time
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from threading import Lock

import numpy as np
import torch
from torch import Tensor, nn

from bench.data.base import Images
from bench.kernels import BATCH_NORM_TYPES
from bench.models.model import Model
from bench.runtime.cuda_graphs import graphed
from bench.runtime.global_state import GlobalStateGuard
from bench.streams.batch_loader import load_input_batches
from bench.streams.concat_images import get_image_sets
from bench.utils.errors import ContractError
from bench.utils.fast_paths import get_execution_path
from bench.utils.torch_internals import has_hooks

MAX_CACHE_BYTES = 512 << 20
# In eval mode, the layers of these modules are deterministic and treat each image separately.
_KNOWN_MODULES = ("torch.nn.modules.", "bench.models.", "timm.", "torchvision.")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _SetOutputs:
    """The outputs for one image set: each row holds an image's logits and then its features."""

    values: Tensor
    seconds_per_image: float
    used_paths: set[str]


@dataclass
class FrozenOutputCache:
    """The outputs of the latest model. A full cache admits nothing, because a sweep cycles through its image sets."""

    _model: Model | None = None
    _entries: dict[Hashable, _SetOutputs] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def get_entry(self, model: Model, key: Hashable) -> _SetOutputs | None:
        """Return the outputs of `model` under `key`, or None."""
        with self._lock:
            return self._entries.get(key) if model is self._model else None

    def add_entry(self, model: Model, key: Hashable, entry: _SetOutputs) -> None:
        """Store `entry` if it fits, and evict the outputs of any other model."""
        with self._lock:
            if model is not self._model:
                self._model, self._entries = model, {}
            if sum(stored.values.nbytes for stored in (entry, *self._entries.values())) <= MAX_CACHE_BYTES:
                self._entries[key] = entry


def _treats_images_separately(model: Model) -> bool:
    return all(
        type(layer).__module__.startswith(_KNOWN_MODULES)
        and not (layer.training or has_hooks(layer, "forward", "forward_pre") or "forward" in vars(layer))
        and not (isinstance(layer, BATCH_NORM_TYPES) and layer.running_mean is None)
        for layer in model.network.modules()
    )


def can_share_outputs(model: Model, images: Images, class_count: int) -> bool:
    """Return whether the outputs of `model` for `images` depend on nothing else, and fit in the cache."""
    if model.head_name is None or not isinstance(model.head, nn.Linear) or not _treats_images_separately(model):
        return False
    return 4 * len(images) * (class_count + model.head.in_features) <= MAX_CACHE_BYTES


def check_unchanged(model: Model, source_model: Model) -> None:
    """Raise `ContractError` unless `model`, which a method with `frozen=True` has used, equals `source_model`."""
    tensors, source_tensors = model.state_dict(), source_model.state_dict()
    is_equal = tensors.keys() == source_tensors.keys() and all(
        torch.equal(tensor, source_tensors[name]) for name, tensor in tensors.items()
    )
    if not (is_equal and _treats_images_separately(model)):
        raise ContractError("The method declares frozen=True, but it changed its model. Remove the declaration.")


class FrozenOutputs:
    """One cell's access to the source model's outputs.

    Args:
        cache: The cache that the cells of a sweep share.
        source_model: The model, which identifies the entries.
        images: The cell's images.
        batch_size: The number of images per forward pass.
        precision: The cell's precision.

    Attributes:
        saved_seconds: The time that the forward passes of the stream would have taken, minus that spent on them.
    """

    def __init__(
        self, cache: FrozenOutputCache, source_model: Model, images: Images, batch_size: int, precision: str
    ) -> None:
        self._cache, self._source_model, self._image_sets = cache, source_model, get_image_sets(images)
        self._batch_size, self._precision = batch_size, precision
        self._offsets = np.cumsum([0, *map(len, self._image_sets)])
        self._entries: list[_SetOutputs] = []
        self.saved_seconds = 0.0

    def compute_missing(self, copy_model: Callable[[], Model]) -> Iterator[int]:
        """Compute the outputs that are not cached, with a model from `copy_model`, and yield each batch's size."""
        path = get_execution_path()
        settings = self._batch_size, self._precision, path.allows_fast_paths, torch.get_num_threads()
        for images in self._image_sets:
            key = images.fingerprint, settings
            if (entry := self._cache.get_entry(self._source_model, key)) is None:
                entry = yield from self._compute_set(copy_model(), images)
                self._cache.add_entry(self._source_model, key, entry)
            path.used_paths |= entry.used_paths
            self._entries.append(entry)

    def _compute_set(self, model: Model, images: Images) -> Generator[int, None, _SetOutputs]:
        predict, values, seconds = graphed(model.logits_and_features), None, 0.0
        for batch, positions in load_input_batches(images, model.preprocess, _CPU, self._batch_size):
            start_time = time.perf_counter()
            with GlobalStateGuard(0, _CPU).activate(), torch.no_grad():
                rows = torch.cat(predict(batch), 1)
            seconds += time.perf_counter() - start_time
            values = rows.new_empty(len(images), rows.shape[1]) if values is None else values
            values[positions] = rows
            yield len(positions)
        assert values is not None
        self.saved_seconds -= seconds
        return _SetOutputs(values, seconds / len(images), get_execution_path().used_paths.copy())

    def select_rows(self, positions: np.ndarray, class_count: int) -> tuple[Tensor, Tensor]:
        """Return the logits and the features of the images at `positions`, and add their cost to `saved_seconds`."""
        set_indices = np.searchsorted(self._offsets, positions, side="right") - 1
        rows = self._entries[0].values.new_empty(len(positions), self._entries[0].values.shape[1])
        for index in np.unique(set_indices):
            entry, mask = self._entries[index], set_indices == index
            rows[mask] = entry.values[positions[mask] - self._offsets[index]]
            self.saved_seconds += entry.seconds_per_image * int(mask.sum())
        return rows[:, :class_count], rows[:, class_count:]
