"""Run one cell. Apart from the cell's inputs, everything that can change its rows is reachable from this module."""

from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch

from bench.api.stream import Batch
from bench.engine.driver_factory import DriverFactory, MethodSetup
from bench.engine.flop_count import measure_relative_cost
from bench.engine.frozen_outputs import FrozenOutputCache, FrozenOutputs, can_share_outputs, check_unchanged
from bench.engine.row_writer import Columns, RowWriter
from bench.engine.setup_cache import SetupCache
from bench.engine.update_policies import EpisodicPolicy, TimedPolicy, UpdatePolicy, WindowPolicy
from bench.models.model import Model, provide_outputs
from bench.schema.stream_spec import parse_stream
from bench.streams.batch_loader import load_input_batches, load_pixel_batches, to_input
from bench.streams.concat_images import ConcatImages
from bench.streams.sampler import StreamSampler
from bench.transforms.augment import Augmentation

if TYPE_CHECKING:
    from bench.api.method import Method
    from bench.data.base import Images
    from bench.store.cell import Cell

FLOP_COUNT_SOURCE_IMAGES = 256  # the cost of a step does not depend on the number of images that the setup read
_SETUP_FIELDS = ("parameters", "classes", "task", "precision", "epochs", "seed")


@dataclass(frozen=True)
class Job:
    """A cell with the objects that compute it."""

    cell: Cell
    method: Method
    model: Model  # methods receive only copies
    images: Images
    augmentation: Augmentation
    source_images: Images | None = None
    clean_images: Images | None = None  # for measuring forgetting
    setup_cache: SetupCache = field(default_factory=SetupCache)
    saves_weights: bool = False
    output_cache: FrozenOutputCache = field(default_factory=FrozenOutputCache)


class CellRunner:
    """Feed a cell's stream to its method, and collect the rows.

    Args:
        job: The cell and its inputs.
        device: The device to compute on.
        shard_count: The number of instances of the method that share each batch.
    """

    def __init__(self, job: Job, device: torch.device, shard_count: int = 1) -> None:
        self.job, self._device, self._shard_count = job, device, shard_count
        self._spec = parse_stream(job.cell.stream)
        self._batch_size = self._spec.window_size or job.cell.batch_size
        self._sampler = StreamSampler(self._spec, job.cell.domain_sequence, job.images)
        self._setup = MethodSetup(
            method=job.method,
            model=job.model,
            source_images=job.source_images,
            augmentation=job.augmentation,
            cache=job.setup_cache,
            batch_size=self._batch_size,
            **{name: getattr(job.cell, name) for name in _SETUP_FIELDS},
        )
        self._create_driver = DriverFactory(self._setup, device, shard_count)
        self._policy = self._create_policy()
        self.driver = self._policy.driver
        self.rows: Columns = {}
        self._frozen_outputs = self._create_frozen_outputs()

    def iterate_steps(self) -> Generator[int]:
        """Run the cell, and yield its progress in images after each batch. Set `rows` at the end."""
        cell, frozen_outputs, precomputed_count = self.job.cell, self._frozen_outputs, 0
        with closing(self.driver), closing(RowWriter(self.job.images)) as writer:
            if frozen_outputs:
                for image_count in frozen_outputs.compute_missing(DriverFactory(self._setup, self._device).copy_model):
                    precomputed_count += image_count
                    yield image_count
            clean_columns = self._measure_clean_accuracy("clean_before")
            for epoch in range(cell.epochs + 1):
                for step, (indices, batch) in enumerate(self._iterate_batches(epoch)):
                    step_columns = self._build_step_columns(step, indices, batch)
                    outputs = frozen_outputs and frozen_outputs.select_rows(indices, cell.classes)
                    with provide_outputs(batch.images, *outputs) if outputs else nullcontext():
                        prediction, columns = self._policy.predict_batch(replace(batch, step=step_columns["step"][-1]))
                    if epoch == cell.epochs:
                        writer.add_batch(indices, prediction, step_columns | columns)
                    yield max(len(indices) - precomputed_count, 0)
                    precomputed_count = max(precomputed_count - len(indices), 0)
            clean_columns |= self._measure_clean_accuracy("clean_after")
            self.driver.finish()
            if frozen_outputs:
                check_unchanged(self.driver.model, self.job.model)
            self.rows = _expand_shift_column(writer.collect_columns(), cell) | clean_columns

    @property
    def saved_seconds(self) -> float:
        """The time that the features and outputs which the cell read from a cache took to compute."""
        output_seconds = max(self._frozen_outputs.saved_seconds, 0.0) if self._frozen_outputs else 0.0
        return self._create_driver.view_source.saved_seconds + output_seconds

    def copy_adapted_weights(self) -> dict[str, torch.Tensor]:
        """Return the state dict of the adapted network on the CPU, without tied tensors, which safetensors rejects."""
        entries = self.driver.model.network.state_dict().items()
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in entries if torch.is_tensor(tensor)}

    def _iterate_batches(self, epoch: int) -> Iterator[tuple[np.ndarray, Batch]]:
        job, cell, start = self.job, self.job.cell, 0
        ids = self._sampler.compute_sample_ids(cell.seed, cell.order)
        order_index = (epoch + 1) % (cell.epochs + 1)  # the scored epoch has the order of a one-pass stream
        for batches in self._sampler.iterate_batches(order_index, cell.seed, cell.order, self._batch_size):
            for pixels, indices in zip(load_pixel_batches(job.images, batches, self._device), batches, strict=True):
                images = to_input(pixels, job.model.preprocess)
                readers = [partial(job.images.read_original, index) for index in indices.tolist()]
                yield indices, Batch(images, ids[indices], epoch, start, original_readers=readers)
                start += len(indices)

    def _build_step_columns(self, step: int, indices: np.ndarray, batch: Batch) -> Columns:
        row_count, images = len(indices), self.job.images
        steps = batch.start + np.arange(row_count) if self._spec.window_size else np.full(row_count, step)
        shifts = {"shift": images.get_set_indices(indices).astype(np.int32)} if isinstance(images, ConcatImages) else {}
        return {"step": steps.astype(np.int32)} | shifts

    def _create_frozen_outputs(self) -> FrozenOutputs | None:
        """Decide from the cell alone, so that its rows do not depend on the other cells of the sweep."""
        job, cell = self.job, self.job.cell
        # A CUDA graph would replay the outputs of one batch. A window is predicted image by image.
        predicts_source_images = job.method.frozen and job.method.input_transform is None
        is_eligible = predicts_source_images and self._device.type == "cpu" and not self._spec.window_size
        reads_all_images = cell.task == "classification" and cell.n >= len(job.images)
        if not (is_eligible and reads_all_images and can_share_outputs(job.model, job.images, cell.classes)):
            return None
        return FrozenOutputs(job.output_cache, job.model, job.images, self._batch_size, cell.precision)

    def _create_policy(self) -> UpdatePolicy:
        cell, spec = self.job.cell, self._spec
        create_driver = self._create_driver
        pass_count = spec.visit_count * (cell.epochs + 1)
        arguments = create_driver, cell.n, self._sampler.compute_batch_sizes(self._batch_size), pass_count
        if "timed" in spec:
            return TimedPolicy(
                *arguments, period=max(1, round(self._measure_relative_cost() / spec.components["timed"]))
            )
        # Neither a reset nor a window can affect a method that treats each image independently.
        if self.job.method.state == "online" and "episodic" in spec:
            return EpisodicPolicy(create_driver)
        if self.job.method.state == "online" and spec.window_size:
            return WindowPolicy(*arguments, window_size=spec.window_size)
        return UpdatePolicy(*arguments)

    def _measure_relative_cost(self) -> float:
        """Count on the CPU, where no graph replay hides operations, so that every device misses the same batches."""
        job, cpu = self.job, torch.device("cpu")
        factory = DriverFactory(self._setup, cpu, max_source_images=FLOP_COUNT_SOURCE_IMAGES, caches_views=False)
        (images, _), *_ = load_input_batches(job.images, job.model.preprocess, cpu, self._batch_size, self._batch_size)
        return measure_relative_cost(factory, factory.copy_model(), Batch(images, np.arange(len(images)), 0, 0))

    def _measure_clean_accuracy(self, column_name: str) -> Columns:
        """Return a constant column with the current clean accuracy, if the stream measures forgetting."""
        clean_images, correct_count = self.job.clean_images, 0
        if clean_images is None:
            return {}
        for images, indices in load_input_batches(
            clean_images, self.job.model.preprocess, self._device, self._batch_size
        ):
            correct_count += np.sum(self.driver.probe(images).argmax(1).cpu().numpy() == clean_images.labels[indices])
        return {column_name: np.broadcast_to(100 * correct_count / len(clean_images), self.job.cell.n)}


def _expand_shift_column(rows: Columns, cell: Cell) -> Columns:
    """Replace the column of indices into `cell.route` by the corruption and the severity."""
    if (shift_indices := rows.pop("shift", None)) is None:
        return rows
    names, severities = zip(*cell.domain_sequence, strict=True)
    return rows | {
        "corruption": np.array(names, object)[shift_indices],
        "severity": np.array(severities)[shift_indices],
    }
