"""Update policies, which decide the batches that a method adapts on and how the other images are predicted."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from bench.api.prediction import Prediction
from bench.api.stream import Batch
from bench.engine.driver import Driver
from bench.engine.sharded_driver import ShardedDriver

type CreateDriver = Callable[[int, int], Driver | ShardedDriver]
"""Start the method on a new copy of the model, given the numbers of images and of batches that it will receive."""


class UpdatePolicy:
    """Send every batch to the method.

    Args:
        create_driver: Starts the method.
        image_count: The number of images in one epoch.
        batch_sizes: The sizes of the batches of one pass over the domain sequence.
        pass_count: The number of such passes, over all visits and epochs.
    """

    def __init__(self, create_driver: CreateDriver, image_count: int, batch_sizes: list[int], pass_count: int) -> None:
        self._create_driver = create_driver
        self.driver = create_driver(image_count, self._count_updates(batch_sizes, pass_count))

    def _count_updates(self, batch_sizes: list[int], pass_count: int) -> int:
        return len(batch_sizes) * pass_count

    def predict_batch(self, batch: Batch) -> tuple[Prediction, dict[str, np.ndarray]]:
        """Return the prediction for `batch`, and any further columns for its rows."""
        return self.driver.step(batch), {}


class EpisodicPolicy(UpdatePolicy):
    """Send each batch to a new instance of the method, as its whole stream."""

    def __init__(self, create_driver: CreateDriver) -> None:
        super().__init__(create_driver, 0, [], 0)  # `driver` receives no batch, so its probe is the source model

    def predict_batch(self, batch: Batch) -> tuple[Prediction, dict[str, np.ndarray]]:
        with closing(self._create_driver(len(batch.ids), 1)) as driver:
            prediction = driver.step(replace(batch, ids=np.arange(len(batch.ids))))
            driver.finish()
        return prediction, {}


class WindowPolicy(UpdatePolicy):
    """Predict each image on arrival, in a window of the latest images. Adapt whenever the whole window is new."""

    def __init__(
        self, create_driver: CreateDriver, image_count: int, batch_sizes: list[int], pass_count: int, window_size: int
    ) -> None:
        self._window_size = window_size
        self._recent_images: dict[torch.Size, Tensor] = {}  # one entry, which a change of image shape discards
        super().__init__(create_driver, image_count, batch_sizes, pass_count)

    def _count_updates(self, batch_sizes: list[int], pass_count: int) -> int:
        return batch_sizes.count(self._window_size) * pass_count

    def predict_batch(self, batch: Batch) -> tuple[Prediction, dict[str, np.ndarray]]:
        image_count, image_shape = len(batch.ids), batch.images.shape[1:]
        images = torch.cat([self._recent_images.get(image_shape, batch.images[:0]), batch.images])
        self._recent_images = {image_shape: images[-self._window_size :]}
        is_full = image_count == self._window_size
        window_ends = range(len(images) - image_count + 1, len(images) + 1 - is_full)
        logits = [self.driver.probe(images[:end][-self._window_size :].clone())[-1:].float() for end in window_ends]
        labels = [image_logits.argmax(1) for image_logits in logits]
        if is_full:
            prediction = self.driver.step(batch)
            logits.append(prediction.logits[-1:])
            labels.append(prediction.chosen[-1:])
        return Prediction(torch.cat(logits), torch.cat(labels)), {}


class TimedPolicy(UpdatePolicy):
    """Send one batch in every `period` to the method. Predict the others with the model as adapted so far."""

    def __init__(
        self, create_driver: CreateDriver, image_count: int, batch_sizes: list[int], pass_count: int, period: int
    ) -> None:
        self._period, self._batch_index = period, 0
        super().__init__(create_driver, image_count, batch_sizes, pass_count)

    def _count_updates(self, batch_sizes: list[int], pass_count: int) -> int:
        return len(range(0, len(batch_sizes) * pass_count, self._period))

    def predict_batch(self, batch: Batch) -> tuple[Prediction, dict[str, np.ndarray]]:
        is_missed = self._batch_index % self._period > 0
        self._batch_index += 1
        if is_missed:
            prediction = Prediction(self.driver.probe(batch.images).float())
        else:
            prediction = replace(self.driver.step(batch), notes={})  # because the missed batches have no notes
        return prediction, {"missed": np.full(len(batch.ids), is_missed)}
