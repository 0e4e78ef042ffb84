"""The training loop of TeSLA and TeSLA-s for classification."""

import math
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

import torch
from torch import Tensor

import bench
from bench.methods.shared import losses
from bench.methods.shared.feature_moments import FeatureMoments, GaussianAlignment
from bench.methods.shared.modes import Statistics, start_training, train_only_encoder
from bench.methods.shared.operations import OPERATIONS
from bench.methods.shared.policy import AugmentationPolicy
from bench.methods.shared.queue import FeatureBank
from bench.methods.shared.schedules import Schedule, clamp_warmup, compute_lr_factor, is_adapting
from bench.methods.shared.teacher import make_frozen_copy, update_ema_teacher
from bench.methods.shared.views import WEAK_VIEW_DRAWS, WeakView, apply_torchvision_policy, make_weak_view
from bench.optimizers import OptimizerName, make_optimizer, set_lr
from bench.transforms.augment import draws_to_indices

Score = Literal["teacher", "teacher-running", "pseudo-label"]
Objective = Literal["flipped+marginal", "flipped", "cross-entropy"]
StrongAugmentation = Literal["learned", "randaugment", "autoaugment"]
PREVIEW_SUB_POLICY_COUNT = 6


@dataclass(eq=False)
class TeslaTrainer:
    """TeSLA's state and updates. `model` is the student, and the `tesla` method describes the hyperparameters."""

    model: bench.Model
    stream: bench.Stream
    score: Score
    lr: float
    optimizer: OptimizerName
    schedule: Schedule
    momentum: float
    views: int
    weak: WeakView
    queue: int
    neighbours: int
    objective: Objective
    kl_weight: float
    augmentation: StrongAugmentation
    operations: int
    policy_lr: float
    severity_weight: float
    unbiased_policy: bool
    learn_rotation: bool
    warmup: int
    volume_steps: int = 0
    alignment_weight: float = 0.0

    def __post_init__(self) -> None:
        self._validate_hyperparameters()
        statistics: Statistics = "running" if self.score == "teacher-running" else "batch"
        self.teacher = make_frozen_copy(self.model)
        self.predict = start_training(self.teacher, statistics)
        start_training(self.model, statistics)
        self.student_optimizer = self._make_student_optimizer()
        overrides = {"rotate": replace(OPERATIONS["rotate"], high=math.pi / 6)} if self.learn_rotation else {}
        self._operations_by_name = OPERATIONS | overrides
        self.policy = self._make_policy()
        self.bank = FeatureBank(self.queue, self.model.mean.device, self.stream.classes)
        self._graphed_augment = bench.graphed(self._update_policy_and_augment)
        if self.alignment_weight:
            source = FeatureMoments(*(moment[None] for moment in self.stream.once(self.stream.source_statistics)))
            self.alignment = GaussianAlignment(source, source.ridge)
        # The alignment factorizes a matrix, which some CUDA solvers cannot do inside a graph.
        self._step = self._update_student if self.alignment_weight else bench.graphed(self._update_student)

    def _validate_hyperparameters(self) -> None:
        if self.volume_steps:
            raise bench.BenchError(
                f"tesla.volume_steps is {self.volume_steps}, but it must be 0 for classification. "
                "Remove the setting, or use a segmentation dataset."
            )

    def _make_student_optimizer(self) -> torch.optim.Optimizer:
        return make_optimizer(self.optimizer, train_only_encoder(self.model), self.lr)

    def _make_policy(self) -> AugmentationPolicy:
        operations = list(self._operations_by_name.values())
        return AugmentationPolicy(operations, self.operations, self.policy_lr, self.model.mean.device)

    def run(self) -> bench.Predictions:
        """Adapt on the stream, and yield a prediction per batch."""
        stream = self.stream
        stream.probe = self
        epoch, warmup_passes = 0, clamp_warmup(stream, self.warmup)
        for step, images in enumerate(stream, 1):
            if stream.epoch < warmup_passes:
                yield self._warm_up(images)
            elif is_adapting(stream):
                if stream.epoch != epoch:
                    epoch = stream.epoch
                    self.bank.clear()
                    self.policy.reset()
                set_lr(self.student_optimizer, self.lr * compute_lr_factor(self.schedule, stream, step, warmup_passes))
                yield self._adapt_batch(images)
            else:
                yield self._predict_scored(images)

    def __call__(self, images: Tensor) -> Tensor:
        """Return the teacher's logits, as `stream.probe` requires."""
        return self.predict(images)

    def augmentations(self, images: Tensor) -> dict[str, Tensor]:
        """Return `images` under each of the most probable sub-policies, keyed by a caption, for `bench inspect`."""
        if self.augmentation != "learned" or not self.kl_weight:
            return {}
        policy = self.policy
        probabilities, indices = policy.logits.softmax(0).topk(min(PREVIEW_SUB_POLICY_COUNT, len(policy.logits)))
        draws, previews = images.new_ones(len(images), policy.draw_count), {}
        for probability, index in zip(probabilities, indices, strict=True):
            names = " + ".join(compress(OPERATIONS, policy.operation_masks[index].tolist()))
            previews[f"{names} ({probability:.1%})"] = policy.apply(images, index.expand(len(images)), draws)
        return previews

    def _warm_up(self, images: Tensor) -> Tensor:
        return self.teacher(images)

    def _adapt_batch(self, images: Tensor) -> Tensor:
        views = self._make_weak_views(images)
        student_view = views.index_select(0, draws_to_indices(self.stream.draws()[:1], len(views)))[0]
        return self._step(views, student_view, self._make_strong_view(student_view))

    def _predict_scored(self, images: Tensor) -> Tensor:
        if self.score == "pseudo-label":
            return losses.safe_log(self._compute_pseudo_labels(self._make_weak_views(images)))
        return self.predict(images)

    def _make_weak_views(self, images: Tensor) -> Tensor:
        """Stack `images` and their weak views in the shape (1 + views, images, ...)."""
        view_draws = self.stream.draws(self.views, WEAK_VIEW_DRAWS).unbind(1)
        views = [make_weak_view(images, draws, self.weak, self.stream.flips) for draws in view_draws]
        return torch.stack([images, *views])

    def _make_strong_view(self, images: Tensor) -> Tensor:
        if not self.kl_weight:
            return images
        if self.augmentation == "learned":
            return self._graphed_augment(images, self.stream.draws(2, self.policy.draw_count))
        return apply_torchvision_policy(images, self.augmentation)

    def _update_policy_and_augment(self, images: Tensor, draws: Tensor) -> Tensor:
        update_draws, augment_draws = draws.unbind(1)
        self.policy.update(
            self.teacher, images, update_draws, severity_weight=self.severity_weight, unbiased=self.unbiased_policy
        )
        return self.policy.augment(images, augment_draws)

    @torch.no_grad()
    def _compute_pseudo_labels(self, views: Tensor) -> Tensor:
        # One forward pass per view, with the original images last: the running statistics depend on that order.
        logits, features = map(torch.stack, zip(*map(self.teacher.logits_and_features, views.flip(0)), strict=True))
        probabilities = logits.softmax(2).mean(0)
        if not self.queue:
            return probabilities
        self.bank.add_features(features.mean(0), probabilities)
        return self.bank.average_neighbors(features.mean(0), self.neighbours)

    def _update_student(self, views: Tensor, student_view: Tensor, strong_view: Tensor) -> Tensor:
        target = self._compute_pseudo_labels(views)
        self.student_optimizer.zero_grad()
        self._compute_self_training_loss(target, student_view).backward()
        if self.kl_weight:
            (self.kl_weight * losses.kl_divergence(target, self.model(strong_view)).mean()).backward()
        self.student_optimizer.step()
        update_ema_teacher(self.teacher, self.model, self.momentum)
        return losses.safe_log(target) if self.score == "pseudo-label" else self.predict(views[0])

    def _compute_self_training_loss(self, target: Tensor, images: Tensor) -> Tensor:
        logits, features = self.model.logits_and_features(images)
        is_flipped = self.objective != "cross-entropy"
        loss = (losses.flipped_cross_entropy if is_flipped else losses.soft_cross_entropy)(target, logits).mean()
        if self.objective == "flipped+marginal":
            loss = loss - losses.marginal_entropy(logits)
        if self.alignment_weight:
            alignment_loss = self.alignment.compute_surrogate_loss(self.alignment.update(features))[0]
            loss = loss + self.alignment_weight * alignment_loss
        return loss
