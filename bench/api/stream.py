"""The stream that a method reads. It provides images, but no labels, paths or domain names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from bench.runtime.devices import upload_array
from bench.transforms.augment import Augmentation
from bench.utils.errors import BenchError, ContractError


@dataclass(frozen=True)
class Batch:
    """A batch of images with its position in the stream."""

    images: Tensor
    ids: np.ndarray
    epoch: int
    start: int  # the number of earlier images in this epoch
    step: int = 0  # for error messages
    original_readers: Sequence[Callable[[], np.ndarray]] | None = None  # each returns one uncropped image


class Views(Protocol):
    """The part of the harness that implements `Stream.views` and `Stream.view_features`."""

    def cut_views(self, batch: Batch, count: int, augmix: bool) -> Tensor: ...

    def encode_views(self, batch: Batch, count: int, augmix: bool) -> Tensor: ...


@dataclass
class BatchChannel:
    """The single-batch buffer through which the harness feeds a `Stream`. Methods do not use it."""

    pending_batch: Batch | None = None
    is_closed: bool = False
    has_read_ahead: bool = False

    def receive_batch(self) -> Batch:
        """Remove and return the pending batch."""
        if self.is_closed:
            raise StopIteration
        batch, self.pending_batch = self.pending_batch, None
        self.has_read_ahead |= batch is None
        self.raise_on_read_ahead()
        assert batch is not None
        return batch

    def raise_on_read_ahead(self) -> None:
        """Raise `ContractError` if the method has ever requested a batch while none was pending."""
        if self.has_read_ahead:
            raise ContractError(
                "The method read ahead or skipped a batch. Yield for each batch before taking the next."
            )


class Stream:
    """An iterator over batches of float NCHW images in [0, 1]. Yield a prediction for each before taking the next.

    Attributes:
        task: "classification" or "segmentation".
        classes: The number of classes.
        augmentation: The dataset's training augmentation.
        flips: Whether a horizontal flip preserves the label.
        batch_size: The maximum number of images in a batch.
        epochs: The number of unscored passes before the scored one. It is 0 under the one-pass protocol.
        probe: A function that predicts without adapting. A method sets it if `model(images)` is not that function.
    """

    def __init__(
        self,
        *,
        classes: int,
        augmentation: Augmentation,
        size: int | None,
        batch_size: int,
        batches: int | None,
        epochs: int,
        seed: int,
        task: str = "classification",
        source_images: Callable[[int | None], Iterator[Tensor]] | None = None,
        source_statistics: Callable[[], tuple[Tensor, Tensor]] | None = None,
        once: Callable[[int, Callable[[], Any]], Any] = lambda call_index, compute: compute(),
        views: Views | None = None,
    ) -> None:
        self.task = task
        self.classes = classes
        self.augmentation = augmentation
        self.flips = augmentation.flips
        self._size = size
        self.batch_size = batch_size
        self.epochs = epochs
        self.probe: Callable[[Tensor], Tensor] | None = None
        self.transform: Callable[[Tensor], Tensor] | None = None  # set by the harness for a composed method
        self.channel = BatchChannel()
        self._batch_count = batches
        self._seed = seed
        self._iterate_source_images = source_images
        self._get_source_statistics = source_statistics
        self._compute_once, self._once_indices = once, count()
        self._views = views
        self._batch: Batch | None = None
        self._draw_count = 0

    def __len__(self) -> int:
        """Return the number of batches over all passes."""
        return _require_length(self._batch_count)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        self._batch, self._draw_count = self.channel.receive_batch(), 0
        if self.transform:  # views must be cut from its output too
            self._batch = replace(self._batch, images=self.transform(self._batch.images), original_readers=None)
        return self._batch.images

    @property
    def size(self) -> int:
        """The number of images in one pass."""
        return _require_length(self._size)

    @property
    def epoch(self) -> int:
        """The zero-based index of the pass that the current batch belongs to."""
        return self._current_batch.epoch

    @property
    def scored(self) -> bool:
        """Whether the prediction for the current batch is scored."""
        return self.epoch == self.epochs

    @property
    def ids(self) -> Tensor:
        """An integer below `size` for each image of the current batch. An image has the same one in every pass."""
        return upload_array(self._current_batch.ids, self._current_batch.images.device)

    def draws(self, *shape: int) -> Tensor:
        """Draw uniform random numbers in [0, 1) for each image of the current batch.

        An image's numbers depend on the seed and on its position in the stream, but not on the batch size or device.

        Args:
            shape: The shape of the numbers for one image.

        Returns:
            A float32 tensor of shape (images, *shape), on the device of the images.
        """
        batch, count_per_image = self._current_batch, int(prod(shape))
        generator = np.random.PCG64([self._seed, batch.epoch, self._draw_count])
        self._draw_count += 1
        generator.advance(batch.start * count_per_image)
        # 24 bits, so that rounding to float32 cannot give 1.
        values = (generator.random_raw(len(batch.ids) * count_per_image) >> np.uint64(40)).astype(np.float32) / 2**24
        return upload_array(values.reshape(len(batch.ids), *shape), batch.images.device)

    def views(self, count: int = 64, augmix: bool = False) -> Tensor:
        """Return random views of each image of the current batch. The method must declare "text".

        View 0 is the image itself. The others are random resized crops of the uncropped image, half of them flipped if
        `flips`. They depend only on the seed and on the image, so all methods get the same ones.

        Args:
            count: The number of views per image.
            augmix: Whether each crop is also transformed by AugMix at severity 1.

        Returns:
            A tensor of shape (images, count, channels, height, width) in [0, 1].
        """
        return self._get_views(count).cut_views(self._current_batch, count, augmix)

    def view_features(self, count: int = 64, augmix: bool = False) -> Tensor:
        """Return the source model's unit features of `views(count, augmix)`, of shape (images, count, features).

        They are cached on disk for all methods. The cell's time includes that of the encoding in either case.
        """
        return self._get_views(count).encode_views(self._current_batch, count, augmix)

    def _get_views(self, count: int) -> Views:
        if self._views is None:
            raise _make_undeclared_need_error("text")
        if count < 1:
            raise ContractError(f"The count of views must be at least 1, but got {count}.")
        return self._views

    def source_images(self, limit: int | None = None) -> Iterator[Tensor]:
        """Return an iterator over batches of clean training images. The method must declare "source-images".

        Args:
            limit: The maximum number of images, or None for all of them.
        """
        if self._iterate_source_images is None:
            raise _make_undeclared_need_error("source-images")
        return self._iterate_source_images(limit)

    def source_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the covariance of the source model's features on the training images.

        The method must declare "source-statistics".
        """
        if self._get_source_statistics is None:
            raise _make_undeclared_need_error("source-statistics")
        with torch.no_grad():
            return self._get_source_statistics()

    def once[Result](self, compute: Callable[[], Result]) -> Result:
        """Run a setup once for all the cells that differ only in their test images. Call it before the first batch.

        Args:
            compute: The setup. It must return everything that it changes, because a later cell does not run it.

        Returns:
            A copy of the result of `compute()`, from this cell or from an earlier one.
        """
        if self._batch is not None:
            raise ContractError("`stream.once` is shared with other cells. Call it before `for images in stream:`.")
        return self._compute_once(next(self._once_indices), compute)

    @property
    def _current_batch(self) -> Batch:
        if self._batch is None:
            raise ContractError(
                "There is no current batch yet. Use `stream.ids`, `draws`, `epoch` and `scored` only inside "
                "`for images in stream:`."
            )
        return self._batch


def _require_length(length: int | None) -> int:
    if length is None:
        raise BenchError(
            "The method reads the stream's length. Pass the number of images as stream_length to bench.adapt."
        )
    return length


def _make_undeclared_need_error(need: str) -> ContractError:
    return ContractError(f'The method uses {need} without declaring it. Add needs=["{need}"] to @bench.method.')
