"""CoTTA: Continual Test-Time Domain Adaptation (Wang et al. 2022)."""

from typing import Literal

import torch
from torch import Tensor

import bench
from bench.methods.shared.losses import soft_cross_entropy, symmetric_cross_entropy
from bench.methods.shared.norms import use_batch_statistics
from bench.methods.shared.schedules import is_adapting
from bench.methods.shared.teacher import make_frozen_copy, restore_random_weights, update_ema_teacher
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view, predict_multiscale
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method(
    "cotta",
    tasks=["classification", "segmentation"],
    paper="Wang et al. 2022",
    batch_size=200,
    defaults={
        "mnist-demo": {"batch_size": 50},
        "segmentation": {"lr": 6e-5, "threshold": 0.69, "views": 14},
        "cifar100": {"threshold": 0.72},
        "large": {
            "optimizer": "nesterov",
            "lr": 1e-2,
            "threshold": 0.1,
            "restore": 0.001,
            "loss": "symmetric",
            "batch_size": 64,
        },
    },
)
def cotta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    momentum: bench.Fraction = 0.999,
    threshold: bench.Fraction = 0.92,
    views: bench.Count = 32,
    restore: bench.Fraction = 0.01,
    loss: Literal["cross-entropy", "symmetric"] = "cross-entropy",
) -> bench.Predictions:
    """Train a student on its EMA teacher's predictions, and restore random weights to their source values.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of all the student's weights.
        momentum: The teacher's EMA momentum.
        threshold: The source model's confidence below which the teacher's logits are averaged over augmented views.
            It applies to the batch's mean in classification, and to each pixel in segmentation.
        views: The number of augmented views. In segmentation they are scales and flips, which can be inverted.
        restore: The probability that a weight is reset to its source value after a step.
        loss: The cross-entropy between teacher and student, in one direction or symmetric.
    """
    use_batch_statistics(model)
    teacher, source_model = make_frozen_copy(model), make_frozen_copy(model)
    student_optimizer = make_optimizer(optimizer, model.network.parameters(), lr)

    @bench.graphed
    def compute_confidence(images: Tensor) -> Tensor:
        return source_model(images).softmax(1).amax(1)

    @bench.graphed
    def predict_view(images: Tensor, draws: Tensor) -> Tensor:
        return teacher(make_cotta_view(images, draws, flips=stream.flips))

    @bench.graphed
    def predict_pixels(images: Tensor) -> Tensor:
        is_uncertain = compute_confidence(images)[:, None] < threshold
        averaged_logits = predict_multiscale(teacher, images, views, flips=stream.flips)
        return torch.where(is_uncertain, averaged_logits, teacher(images))

    @bench.graphed
    def update_student(images: Tensor, teacher_logits: Tensor, draw: Tensor) -> None:
        logits = model(images)
        if loss == "symmetric":
            descend(student_optimizer, symmetric_cross_entropy(teacher_logits, logits).mean())
        else:
            descend(student_optimizer, soft_cross_entropy(teacher_logits.softmax(1), logits).mean())
        update_ema_teacher(teacher, model, momentum)
        restore_random_weights(model, source_model, restore, draw)

    stream.probe = teacher
    for images in stream:
        if stream.task == "segmentation":
            teacher_logits = predict_pixels(images)
        elif compute_confidence(images).mean() < threshold:
            view_draws = stream.draws(views, COTTA_DRAWS).unbind(1)
            teacher_logits = torch.stack([predict_view(images, draws) for draws in view_draws]).mean(0)
        else:
            teacher_logits = teacher(images)
        if is_adapting(stream):
            update_student(images, teacher_logits, stream.draws()[0])
        yield teacher_logits
