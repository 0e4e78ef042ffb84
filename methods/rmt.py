"""RMT: Robust Mean Teacher (Döbler et al. 2023)."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.losses import symmetric_cross_entropy
from bench.methods.shared.norms import use_batch_statistics
from bench.methods.shared.prototypes import PrototypeContrastiveLoss, Temperature, predict_source_labels
from bench.methods.shared.teacher import make_frozen_copy, update_ema_teacher
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view
from bench.optimizers import OptimizerName, descend, make_optimizer, set_lr


@bench.method(
    "rmt",
    needs=["features", "source-images"],
    paper="Döbler et al. 2023",
    batch_size=200,
    defaults=make_sgd_defaults("nesterov", 0.01, source_images=200, warmup=100),
)
def rmt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    momentum: bench.Fraction = 0.999,
    contrast_weight: bench.NonNegative = 1.0,
    replay_weight: bench.NonNegative = 1.0,
    temperature: Temperature = 0.1,
    source_images: bench.Count = 100_000,
    warmup: bench.Whole = 50_000,
) -> bench.Predictions:
    """Train a mean teacher with a symmetric cross-entropy, a contrastive loss and replay of source images.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of all the student's weights.
        momentum: The teacher's EMA momentum.
        contrast_weight: The weight of the contrastive loss with the source prototypes.
        replay_weight: The weight of the cross-entropy on source images. 0 disables replay.
        temperature: The temperature of the contrastive loss.
        source_images: The maximum number of source images for the prototypes, the warm-up and replay.
        warmup: The number of source images over which the learning rate ramps up before the test stream, at most one
            pass over them.
    """
    source_labels = predict_source_labels(model, stream, source_images)
    use_batch_statistics(model)
    contrastive_loss = PrototypeContrastiveLoss(model, stream, source_labels, temperature)
    teacher = make_frozen_copy(model)
    student_optimizer = make_optimizer(optimizer, [*model.network.parameters(), *contrastive_loss.parameters()], lr)
    warmup_steps = min(warmup // stream.batch_size, len(source_labels))
    stateful_objects: list[Any] = [model, teacher, student_optimizer]

    def cycle_source_batches() -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            yield from zip(stream.source_images(source_images), source_labels, strict=True)

    @bench.graphed
    def run_warmup_step(images: Tensor) -> None:
        descend(student_optimizer, symmetric_cross_entropy(teacher(images), model(images)).mean())
        update_ema_teacher(teacher, model, momentum)

    def run_warmup() -> list[dict[str, Any]]:
        for step_count, (images, _) in enumerate(islice(cycle_source_batches(), warmup_steps), start=1):
            set_lr(student_optimizer, lr * step_count / warmup_steps)
            run_warmup_step(images)
        return [stateful.state_dict() for stateful in stateful_objects]

    @bench.graphed
    def step(images: Tensor, draws: Tensor, *source_batch: Tensor) -> Tensor:
        teacher_logits = teacher(images)
        logits, features = model.logits_and_features(images)
        view_logits, view_features = model.logits_and_features(make_cotta_view(images, draws, flips=stream.flips))
        losses = symmetric_cross_entropy(teacher_logits, logits) + symmetric_cross_entropy(teacher_logits, view_logits)
        loss = losses.mean() / 2 + contrast_weight * contrastive_loss(features, view_features)
        if source_batch:
            loss = loss + replay_weight * F.cross_entropy(model(source_batch[0]), source_batch[1])
        descend(student_optimizer, loss)
        update_ema_teacher(teacher, model, momentum)
        return (logits + teacher_logits) / 2

    stream.probe = lambda images: (model(images) + teacher(images)) / 2
    for stateful, state in zip(stateful_objects, stream.once(run_warmup), strict=True):
        stateful.load_state_dict(state)
    # Replay continues where the warm-up ended.
    replay_batches = islice(cycle_source_batches(), warmup_steps % len(source_labels), None)
    for images in stream:
        yield step(images, stream.draws(COTTA_DRAWS), *(next(replay_batches) if replay_weight else ()))
