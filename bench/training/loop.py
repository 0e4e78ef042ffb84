"""The resumable training loop. It keeps uint8 images on the device and replays each step as one CUDA graph."""

import io
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.optimizers import descend, make_optimizer, set_lr
from bench.runtime.cuda_graphs import graphed
from bench.runtime.devices import synchronize, upload_array
from bench.streams.batch_loader import load_pixel_batches
from bench.training.recipes import STEP_SCHEDULES, TrainingSettings
from bench.training.training_set import TrainingSet
from bench.utils.console import print_status, track_progress
from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory, hash_json, write_atomically

MAX_RESIDENT_BYTES = 2 << 30  # A training set up to this size stays in device memory.
SAVE_INTERVAL_SECONDS = 5
MIN_TIMING_SECONDS = 0.3


def get_resume_path(description: dict[str, Any]) -> Path:
    """Return the file in which the job with this `description` saves its progress."""
    return get_cache_directory() / "training" / f"{hash_json(description)}.pt"


@dataclass
class TrainingLoop:
    """Minimize a loss over a training set.

    Attributes:
        title: The label of the progress bar and of messages.
        module: The module to train, on its device. Only parameters that require gradients are updated.
        compute_loss: Maps a batch of uint8 pixels, labels and uniform random draws to a scalar loss.
        draw_count: The number of uniform random draws per image.
        training_set: The training images.
        settings: The optimizer, schedule, batch size and epoch count.
        seed: The seed of the sample order and the draws.
        before_step: Called before each step, with the epoch and the step index within that epoch.
    """

    title: str
    module: nn.Module
    compute_loss: Callable[[Tensor, Tensor, Tensor], Tensor]
    draw_count: int
    training_set: TrainingSet
    settings: TrainingSettings
    seed: int
    before_step: Callable[[int, int], None] = lambda epoch, step: None

    def __post_init__(self) -> None:
        settings = self.settings
        parameters = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        self._device = parameters[0].device
        self._optimizer = make_optimizer(settings.optimizer, parameters, settings.lr, settings.weight_decay)
        # Drop a final batch of one image, on which BatchNorm fails. Shuffling drops a different image in each epoch.
        self._steps_per_epoch = max(1, math.ceil((self.training_set.image_count - 1) / settings.batch_size))
        self._total_steps = settings.epochs * self._steps_per_epoch
        self._run_step = graphed(self._run_eager_step)
        self._resident_pixels: Tensor | None = None

    def run(self, resume_path: Path) -> None:
        """Train to the last step. Progress is saved to `resume_path`, and resumed from it if it exists."""
        step = self._load_state(resume_path)
        images, image_count = self.training_set.images, self.training_set.image_count
        height, width = images.sizes()[0].tolist()
        if step < self._total_steps and image_count * height * width * 3 <= MAX_RESIDENT_BYTES:
            self._resident_pixels = torch.from_numpy(images.read(np.arange(image_count))).to(self._device)
        last_save_time = time.monotonic()
        with track_progress(self.title, self._total_steps, step) as advance:
            for batch in self._iterate_batches(step):
                self.before_step(*divmod(step, self._steps_per_epoch))
                set_lr(self._optimizer, self._compute_lr(step / self._total_steps))
                loss = self._run_step(*batch)
                step += 1
                advance(1)
                if step == self._total_steps or time.monotonic() - last_save_time > SAVE_INTERVAL_SECONDS:
                    self._save_state(resume_path, step, loss)
                    last_save_time = time.monotonic()

    def estimate_seconds(self) -> float:
        """Extrapolate the total training time from the fastest of a few steps. These steps modify `module`."""
        if not self._total_steps:
            return 0.0
        batch = next(self._iterate_batches(0))
        durations: list[float] = []
        # On a GPU, the first step warms up and the second captures the graph.
        while len(durations) < (2 if self._device.type == "cpu" else 3) or sum(durations[1:]) < MIN_TIMING_SECONDS:
            start_time = time.perf_counter()
            self._run_step(*batch)
            synchronize(self._device)
            durations.append(time.perf_counter() - start_time)
        return min(durations) * self._total_steps

    def _run_eager_step(self, pixels: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        loss = self.compute_loss(pixels, labels, draws)
        descend(self._optimizer, loss)
        return loss.detach()

    def _iterate_batches(self, first_step: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        images, image_count, size = self.training_set.images, self.training_set.image_count, self.settings.batch_size
        for epoch in range(first_step // self._steps_per_epoch, self.settings.epochs):
            rng = np.random.default_rng([self.seed, epoch])
            order = rng.permutation(image_count)
            draws = upload_array(rng.random((image_count, self.draw_count), np.float32), self._device)
            labels = upload_array(images.labels[order], self._device)
            steps = range(max(0, first_step - epoch * self._steps_per_epoch), self._steps_per_epoch)
            batch_slices = [slice(step * size, (step + 1) * size) for step in steps]
            if self._resident_pixels is None:
                batches = load_pixel_batches(images, [order[batch_slice] for batch_slice in batch_slices], self._device)
            else:
                shuffled_pixels = self._resident_pixels[upload_array(order, self._device)]
                batches = iter([shuffled_pixels[batch_slice] for batch_slice in batch_slices])
            for batch_slice, pixels in zip(batch_slices, batches, strict=True):
                yield pixels, labels[batch_slice], draws[batch_slice]

    def _compute_lr(self, completed_fraction: float) -> float:
        if self.settings.schedule == "cosine":
            return self.settings.lr * (1 + math.cos(math.pi * completed_fraction)) / 2
        milestones, decay = STEP_SCHEDULES.get(self.settings.schedule, ((), 1.0))
        return self.settings.lr * decay ** sum(completed_fraction >= milestone for milestone in milestones)

    def _save_state(self, path: Path, step: int, loss: Tensor) -> None:
        if not loss.isfinite():
            raise BenchError(f"{self.title} diverged: the loss is {loss.item()} at step {step}. Use a lower --lr.")
        state = {"done": step, "module": self.module.state_dict(), "random": torch.get_rng_state()}
        buffer = io.BytesIO()
        torch.save(state | {"optimizer": self._optimizer.state_dict()["state"]}, buffer)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(buffer.getbuffer())

    def _load_state(self, path: Path) -> int:
        """Restore the saved state, if there is one, and return the number of completed steps."""
        if not path.exists():
            return 0
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except RuntimeError, EOFError, OSError, UnpicklingError:
            print_status(f"{self.title}: the saved state {path} is damaged, so training restarts from step 0.")
            return 0
        self.module.load_state_dict(state["module"])
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state["optimizer"]})
        torch.set_rng_state(state["random"])
        print_status(f"{self.title}: resuming at step {state['done']:,} of {self._total_steps:,}.")
        return state["done"]
