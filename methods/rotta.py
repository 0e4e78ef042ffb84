"""RoTTA: Robust Test-Time Adaptation in dynamic scenarios (Yuan et al. 2023)."""

import math

import numpy as np
from torch import Tensor

import bench
from bench.methods.shared.defaults import BATCH_SIZE_DEFAULTS
from bench.methods.shared.losses import entropy, soft_cross_entropy
from bench.methods.shared.memory import ImageMemory
from bench.methods.shared.moments import BatchNormOverride, Moments, compute_batch_moments, update_running_moments
from bench.methods.shared.norms import train_only_norms
from bench.methods.shared.teacher import make_frozen_copy, update_ema_teacher
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view
from bench.optimizers import OptimizerName, descend, make_optimizer
from bench.runtime.devices import upload_array


@bench.method("rotta", needs=["norm"], paper="Yuan et al. 2023", batch_size=200, defaults=BATCH_SIZE_DEFAULTS)
def rotta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.NonNegative = 1e-3,
    optimizer: OptimizerName = "adam",
    memory: bench.Count = 64,
    update_every: bench.Count = 64,
    momentum: bench.Fraction = 0.999,
    test_share: bench.Fraction = 0.05,
) -> bench.Predictions:
    """Train a mean teacher on a class-balanced memory, with moving-average BatchNorm statistics.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the student's normalization layers' scale and shift.
        memory: The capacity of the memory, in images.
        update_every: The number of test images between updates.
        momentum: The teacher's EMA momentum.
        test_share: The weight of the memory's statistics in each update of the running statistics.
    """
    student_optimizer = make_optimizer(optimizer, train_only_norms(model.network), lr)
    teacher, bank = make_frozen_copy(model), BalancedMemory(memory, stream.classes)

    def update_moments(inputs: Tensor, running_moments: Moments, eps: float) -> Moments:
        return update_running_moments(running_moments, compute_batch_moments(inputs), test_share)

    @bench.graphed
    def update_student(images: Tensor, ages: Tensor, draws: Tensor) -> None:
        views = make_cotta_view(images, draws, flips=stream.flips)
        with BatchNormOverride(update_moments):
            losses = soft_cross_entropy(teacher(images).softmax(1), model(views))
        descend(student_optimizer, ((-ages).sigmoid() * losses).mean())
        update_ema_teacher(teacher, model, momentum)

    stream.probe, predict = teacher, bench.graphed(teacher.forward)
    for images in stream:
        logits, draws = predict(images), stream.draws(1, COTTA_DRAWS)
        for index, candidate in enumerate(zip(logits.argmax(1).tolist(), entropy(logits).tolist(), strict=True)):
            bank.add_candidate(images[index], *candidate)
            if bank.seen_count % update_every == 0:
                update_student(bank.stack_images(), upload_array(bank.compute_ages(), images.device), draws[index])
        yield logits


class BalancedMemory(ImageMemory):
    """A memory with an equal quota per class, which evicts old and uncertain images first."""

    def __init__(self, capacity: int, class_count: int) -> None:
        super().__init__(capacity)
        self._class_count = class_count

    def add_candidate(self, image: Tensor, label: int, entropy: float) -> None:
        """Store `image` if there is room, or if an evictable entry has a higher eviction score."""
        class_entries = self.get_class_entries(label)
        is_under_quota = len(class_entries) < self.capacity / self._class_count
        if is_under_quota and not self.is_full:
            self.insert(image, label, entropy)
        else:
            evictable = self.get_majority_entries() if is_under_quota else class_entries
            worst = max(evictable, key=lambda entry: self._compute_score(entry.stream_index, entry.entropy))
            if self._compute_score(worst.stream_index, worst.entropy) > self._compute_score(self.seen_count, entropy):
                self.insert(image, label, entropy, evict=worst)
        self.seen_count += 1

    def compute_ages(self) -> np.ndarray:
        """Return the number of images seen since each entry's insertion, divided by the capacity."""
        return np.array([(self.seen_count - entry.stream_index) / self.capacity for entry in self.entries], np.float32)

    def _compute_score(self, stream_index: int, entropy: float) -> float:
        """Return the eviction score, which grows with age and entropy."""
        age_term = 1 / (1 + math.exp((stream_index - self.seen_count) / self.capacity))
        return age_term + entropy / math.log(max(self._class_count, 2))
