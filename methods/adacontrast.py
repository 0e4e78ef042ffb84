"""AdaContrast: Contrastive Test-Time Adaptation (Chen et al. 2022)."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.feature_moments import predict_with_features
from bench.methods.shared.losses import marginal_entropy
from bench.methods.shared.modes import Statistics, start_training, train_only_encoder
from bench.methods.shared.queue import FeatureBank, Queue
from bench.methods.shared.schedules import Schedule, clamp_warmup, compute_lr_factor, is_adapting
from bench.methods.shared.teacher import make_frozen_copy, update_ema_teacher
from bench.methods.shared.views import WEAK_VIEW_DRAWS, make_weak_view
from bench.optimizers import make_optimizer, set_lr
from bench.transforms.strong_views import STRONG_VIEW_DRAWS, make_strong_view

WEIGHT_DECAY = 1e-4
MIN_BANK_SIZE = 1024  # The number of images in the bank before it refines pseudo-labels.


@bench.method(
    "adacontrast",
    needs=["features"],
    paper="Chen et al. 2022",
    batch_size=200,
    defaults={
        "mnist-demo": {"batch_size": 50},
        "large": {"batch_size": 64},
        "visda": {"crop": True, "batch_size": 128},
        "multi-pass": {"schedule": "cosine", "head_factor": 10.0, "batch_size": 128},
    },
)
def adacontrast(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 2e-4,
    head_factor: bench.NonNegative = 1.0,
    schedule: Schedule = "constant",
    momentum: bench.Fraction = 0.999,
    neighbours: bench.Count = 10,
    queue: bench.Count = 16_384,
    temperature: bench.Fraction = 0.07,
    crop: bool = False,
    statistics: Statistics = "running",
) -> bench.Predictions:
    """Self-train on nearest-neighbor pseudo-labels, with a contrastive loss against other classes.

    Args:
        lr: The encoder's learning rate, for Nesterov SGD.
        head_factor: The factor on `lr` for the classifier head.
        schedule: The decay of the learning rate.
        momentum: The EMA momentum of the teacher, which encodes the contrastive keys and the feature bank.
        neighbours: The number of bank entries whose mean probabilities give a pseudo-label.
        queue: The number of stored keys. Under the one-pass protocol it is also the size of the feature bank.
        temperature: The temperature of the contrastive loss.
        crop: Whether the views include a random crop.
        statistics: The BatchNorm statistics used for predictions.
    """
    teacher = make_frozen_copy(model)
    start_training(teacher, "batch")
    stream.probe = predict = start_training(model, statistics)
    groups = (train_only_encoder(model), 1.0), ([*model.head.requires_grad_().parameters()], head_factor)
    # A zero-shot classifier has no parameters.
    lr_factors = {make_optimizer("nesterov", group, lr, WEIGHT_DECAY): factor for group, factor in groups if group}
    bank = FeatureBank(stream.size if stream.epochs else queue, model.mean.device)
    key_queue = _KeyQueue(queue, model, stream.classes, temperature)

    def add_to_bank(logits: Tensor, features: Tensor) -> Tensor:
        bank.add_features(features, logits.softmax(1))
        return logits

    @torch.no_grad()
    def compute_pseudo_labels(images: Tensor, use_bank: bool) -> Tensor:
        logits, features = model.logits_and_features(images)
        return (bank.average_neighbors(features, neighbours) if use_bank else logits).argmax(1)

    def update_model(images: Tensor, weak_draws: Tensor, strong_draws: Tensor, *, use_bank: bool) -> Tensor:
        weak_view = make_weak_view(images, weak_draws, "crop" if crop else "flip", stream.flips)
        make_view = partial(make_strong_view, images, flips=stream.flips, blur=True, crop=crop)
        query_view, key_view = map(make_view, strong_draws.unbind(1))
        labels = compute_pseudo_labels(weak_view, use_bank)
        logits, queries = model.logits_and_features(query_view)
        update_ema_teacher(teacher, model, momentum)
        contrastive_loss = key_queue.compute_loss(queries, teacher.features(key_view), labels)
        model.zero_grad()
        (F.cross_entropy(logits, labels) + contrastive_loss - marginal_entropy(logits)).backward()
        for optimizer in lr_factors:
            optimizer.step()
        add_to_bank(*teacher.logits_and_features(weak_view))
        return logits if stream.epochs else predict(images)

    updates = {use_bank: bench.graphed(partial(update_model, use_bank=use_bank)) for use_bank in (False, True)}
    warmup_passes, seen_count = clamp_warmup(stream, 1), 0
    for step, images in enumerate(stream):
        if stream.epoch < warmup_passes:
            yield add_to_bank(*predict_with_features(model, predict, images))
        elif is_adapting(stream):
            current_lr = lr * compute_lr_factor(schedule, stream, step, warmup_passes)
            for optimizer, factor in lr_factors.items():
                set_lr(optimizer, current_lr * factor)
            update = updates[seen_count >= min(MIN_BANK_SIZE, bank.length)]
            yield update(images, stream.draws(WEAK_VIEW_DRAWS), stream.draws(2, STRONG_VIEW_DRAWS))
        else:
            yield predict(images)
        seen_count += len(images)


class _KeyQueue:
    """The teacher's latest normalized features, each with its pseudo-label as the last column. Initially random."""

    def __init__(self, length: int, model: bench.Model, class_count: int, temperature: float) -> None:
        self._queue, self._temperature = Queue(length, model.mean.device), temperature
        keys = F.normalize(torch.randn(length, model.class_weights.shape[1]), dim=1)
        self._queue.add(torch.cat([keys, torch.randint(class_count, (length, 1))], 1).to(model.mean.device))

    def compute_loss(self, queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
        """Return the InfoNCE loss with the stored keys of other classes as negatives, then enqueue `keys`."""
        queries, keys = F.normalize(queries, dim=1) / self._temperature, F.normalize(keys, dim=1)
        positives = (queries * keys).sum(1, keepdim=True)
        stored_rows = self._queue.rows.clone()  # The backward pass needs their values from before the `add`.
        negatives = (queries @ stored_rows[:, :-1].T).masked_fill(labels[:, None] == stored_rows[:, -1], -torch.inf)
        self._queue.add(torch.cat([keys, labels[:, None]], 1))
        return -torch.cat([positives, negatives], 1).log_softmax(1)[:, 0].mean()
