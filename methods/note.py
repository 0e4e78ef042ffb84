"""NOTE: NOn-i.i.d. TEst-time adaptation (Gong et al. 2022)."""

import math
from collections import Counter
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

import bench
from bench.methods.shared import moments
from bench.methods.shared.defaults import BATCH_SIZE_DEFAULTS
from bench.methods.shared.losses import entropy
from bench.methods.shared.memory import ImageMemory
from bench.methods.shared.moments import BatchNormOverride, Moments
from bench.methods.shared.norms import train_only_norms
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method("note", needs=["batchnorm"], paper="Gong et al. 2022", batch_size=200, defaults=BATCH_SIZE_DEFAULTS)
def note(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.NonNegative = 1e-4,
    optimizer: OptimizerName = "adam",
    memory: bench.Count = 64,
    test_share: bench.Fraction = 0.01,
    tolerance: bench.NonNegative | None = 4.0,
) -> bench.Predictions:
    """Use instance-aware BatchNorm, and adapt its statistics and weights on a class-balanced reservoir of images.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        memory: The capacity of the reservoir, and the number of images between updates.
        test_share: The weight of the reservoir's statistics in each update of the running statistics.
        tolerance: How many standard errors the normalizing statistics may differ from an image's statistics.
            None disables the instance-aware correction.
    """
    norm_optimizer, reservoir = make_optimizer(optimizer, train_only_norms(model.network), lr), Reservoir(memory)

    @torch.no_grad()
    def predict(images: Tensor) -> Tensor:
        with nullcontext() if tolerance is None else BatchNormOverride(partial(_compute_moments, tolerance, None)):
            return model(images)

    @bench.graphed
    def update_model(images: Tensor) -> None:
        with BatchNormOverride(partial(_compute_moments, tolerance, test_share)):
            logits = model(images)
        descend(norm_optimizer, entropy(logits).mean())

    stream.probe = predict
    for images in stream:
        # Split the batch at each update, so that an image's prediction does not depend on the batch boundaries.
        boundaries = list(range(memory - reservoir.seen_count % memory, len(images), memory))
        outputs = []
        for chunk, draws in zip(images.tensor_split(boundaries), stream.draws(2).tensor_split(boundaries), strict=True):
            outputs.append(predict(chunk))
            for candidate in zip(chunk, outputs[-1].argmax(1).tolist(), draws.tolist(), strict=True):
                reservoir.add_candidate(*candidate)
            if reservoir.seen_count % memory == 0:
                update_model(reservoir.stack_images())
        yield torch.cat(outputs)


def _compute_moments(
    tolerance: float | None, test_share: float | None, inputs: Tensor, running_moments: Moments, eps: float
) -> Moments:
    """Return the reference moments, clamped to within `tolerance` standard errors of each image's moments.

    Without `test_share` the reference is `running_moments`. With it, the reference is the batch's moments, which also
    update `running_moments`.
    """
    image_moments, pixel_count = moments.compute_image_moments(inputs), inputs[0, 0].numel()
    mean, variance = running_moments
    if test_share is not None or mean is None:
        mean, variance = moments.debias_moments(moments.pool_moments(image_moments), len(inputs) * pixel_count)
        moments.update_running_moments(running_moments, (mean, variance), test_share or 0)
    if tolerance is None or pixel_count == 1:
        return mean, variance
    image_mean, image_variance = moments.debias_moments(image_moments, pixel_count)
    mean_margin = tolerance * ((variance + eps) / pixel_count).sqrt()
    variance_margin = tolerance * (variance + eps) * math.sqrt(2 / (pixel_count - 1))
    return (
        mean.clamp(image_mean - mean_margin, image_mean + mean_margin),
        variance.clamp(image_variance - variance_margin, image_variance + variance_margin),
    )


class Reservoir(ImageMemory):
    """Prediction-balanced reservoir sampling: minority classes evict majority classes, which are uniform samples."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity)
        self._label_counts: Counter[int] = Counter()

    def add_candidate(self, image: Tensor, label: int, draws: list[float]) -> None:
        """Store or reject `image`. The two uniform `draws` decide its acceptance and the entry to evict."""
        self._label_counts[label] += 1
        if not self.is_full:
            self.insert(image, label)
        else:
            majority_entries = self.get_majority_entries()
            class_entries = [entry for entry in majority_entries if entry.label == label]
            if not class_entries or draws[0] * self._label_counts[label] < len(class_entries):
                evictable = class_entries or majority_entries
                self.insert(image, label, evict=evictable[int(draws[1] * len(evictable))])
        self.seen_count += 1
