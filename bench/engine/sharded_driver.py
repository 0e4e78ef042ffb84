"""Split each batch among several instances of a method that treats each image independently."""

from dataclasses import replace
from functools import partial
from math import ceil

import torch

from bench.api.prediction import Prediction
from bench.api.stream import Batch
from bench.engine.driver import Driver
from bench.models.model import Model
from bench.runtime.thread_pool import run_in_threads


class ShardedDriver:
    """Provide the interface of one `Driver`, and run each of `drivers` on a thread of its own."""

    def __init__(self, drivers: list[Driver]) -> None:
        self._drivers, self.probe = drivers, drivers[0].probe

    @property
    def model(self) -> Model:
        """The model of the first instance."""
        return self._drivers[0].model

    def step(self, batch: Batch) -> Prediction:
        """Send one shard of `batch` to each instance, and return their concatenated predictions."""
        shard_size = ceil(len(batch.ids) / len(self._drivers))
        shards = [_slice_batch(batch, start, start + shard_size) for start in range(0, len(batch.ids), shard_size)]
        tasks = [partial(driver.step, shard) for driver, shard in zip(self._drivers, shards, strict=False)]
        outputs = run_in_threads(tasks)
        return Prediction(
            torch.cat([output.logits for output in outputs]),
            torch.cat([output.chosen for output in outputs]),
            {name: torch.cat([output.notes[name] for output in outputs]) for name in outputs[0].notes},
        )

    def finish(self) -> None:
        """End the stream of every instance."""
        for driver in self._drivers:
            driver.finish()

    def close(self) -> None:
        """Close every instance."""
        for driver in self._drivers:
            driver.close()


def _slice_batch(batch: Batch, start: int, stop: int) -> Batch:
    images, readers = batch.images[start:stop], batch.original_readers and batch.original_readers[start:stop]
    return replace(batch, images=images, ids=batch.ids[start:stop], start=batch.start + start, original_readers=readers)
