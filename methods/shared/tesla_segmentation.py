"""TeSLA for segmentation: per-pixel losses, with predictions and targets warped to match their views."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

import bench
from bench.methods.shared import losses
from bench.methods.shared.modes import train_only_encoder
from bench.methods.shared.norms import find_batch_norms
from bench.methods.shared.policy import AugmentationPolicy
from bench.methods.shared.schedules import clamp_warmup
from bench.methods.shared.teacher import update_ema_teacher
from bench.methods.shared.tesla_trainer import TeslaTrainer
from bench.optimizers import make_optimizer
from bench.transforms.augment import draws_to_indices
from bench.transforms.warps import CROP_DRAWS, apply_warps, invert_warps, make_crop_warps
from bench.utils.torch_internals import foreach_div_, foreach_norm

_AFFINE_OPERATIONS = ("shear-x", "shear-y", "translate-x", "translate-y")
_HISTOGRAM_OPERATIONS = ("autocontrast", "equalize", "posterize")
GRAYSCALE_OPERATIONS = (*_AFFINE_OPERATIONS, "contrast", "brightness", "sharpness", "rotate", *_HISTOGRAM_OPERATIONS)
COLOR_OPERATIONS = (*_AFFINE_OPERATIONS, "colour", "contrast", "brightness", "sharpness", *_HISTOGRAM_OPERATIONS)
CROP_SCALE, MAX_CROP_SHIFT = 0.8, 0.5
SLICES_PER_STEP = 8
WEIGHT_DECAY = 5e-4
LOG_EPSILON = 1e-6  # Added inside each logarithm. Most pixels are so confident that it determines their loss.


class TeslaSegmentationTrainer(TeslaTrainer):
    """The variant of `TeslaTrainer` for models that predict a class per pixel."""

    def _validate_hyperparameters(self) -> None:
        max_operations = len(GRAYSCALE_OPERATIONS)
        for name, is_valid, expected in (
            ("queue", self.queue == 0, "0"),
            ("weak", self.weak == "resized-crop", "resized-crop"),
            ("augmentation", self.augmentation == "learned", "learned"),
            ("score", self.score != "pseudo-label", "teacher or teacher-running"),
            ("operations", self.operations <= max_operations, f"at most {max_operations}"),
        ):
            if not is_valid:
                raise bench.BenchError(
                    f"tesla.{name} is {getattr(self, name)}, but it must be {expected} for segmentation. "
                    "Change or remove the setting."
                )

    def _make_student_optimizer(self) -> torch.optim.Optimizer:
        train_only_encoder(self.model)
        for layer in find_batch_norms(self.model):
            layer.requires_grad_(False)
        self.trainable_parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        optimizer = make_optimizer(self.optimizer, self.trainable_parameters, self.lr, WEIGHT_DECAY)
        optimizer.param_groups[0]["decoupled_weight_decay"] = True  # Turns Adam into AdamW.
        return optimizer

    def _make_policy(self) -> AugmentationPolicy:
        names = GRAYSCALE_OPERATIONS if self.model.preprocess.channels == 1 else COLOR_OPERATIONS
        operations, device = [self._operations_by_name[name] for name in names], self.model.mean.device
        return AugmentationPolicy(operations, self.operations, self.policy_lr, device, logit_lr_factor=0.1)

    @torch.no_grad()
    def _warm_up(self, images: Tensor) -> Tensor:
        self.model(images)
        return self.teacher(images)

    def _adapt_batch(self, images: Tensor) -> Tensor:
        stream = self.stream
        is_first_adapting_pass = stream.epochs and stream.epoch == clamp_warmup(stream, self.warmup)
        draw_shapes = (0 if is_first_adapting_pass else self.views, CROP_DRAWS), (2, self.policy.draw_count)
        for _ in range(self.volume_steps or 1):
            batch = (
                images[draws_to_indices(stream.draws(SLICES_PER_STEP)[0], len(images))] if self.volume_steps else images
            )
            self._step(batch, *(stream.draws(len(batch), *shape)[0] for shape in draw_shapes))
        return self._predict_scored(images) if stream.scored else self.predict(images)

    def _predict_scored(self, images: Tensor) -> Tensor:
        return losses.safe_log(self._average_crops(self.predict, images, self.stream.draws(self.views, CROP_DRAWS)))

    @torch.no_grad()
    def _average_crops(self, predict: Callable[[Tensor], Tensor], images: Tensor, draws: Tensor) -> Tensor:
        """Return each pixel's mean probabilities over the original image and the crops that contain the pixel."""
        total, scale = predict(images).softmax(1), images.new_full((), CROP_SCALE)
        for crop_draws in draws.unbind(1):
            warps = make_crop_warps(scale, crop_draws, flips=self.stream.flips, max_shift=MAX_CROP_SHIFT)
            total += apply_warps(predict(apply_warps(images, warps)).softmax(1), invert_warps(warps))
        return total / total.sum(1, keepdim=True)

    def _update_student(self, images: Tensor, view_draws: Tensor, policy_draws: Tensor) -> Tensor:
        target = self._average_crops(self.teacher, images, view_draws)
        self.student_optimizer.zero_grad()
        with _double_statistics_update(self.model):
            loss = self._compute_self_training_loss(target + LOG_EPSILON, images)
        loss.backward()
        if self.kl_weight:
            strong_view = self._update_policy_and_augment(images, policy_draws)
            warped_target = self.policy.warp_targets(target, policy_draws[:, 1])
            log_probabilities = (self.model(strong_view).softmax(1) + LOG_EPSILON).log()
            (self.kl_weight * losses.kl_divergence(warped_target, log_probabilities).mean()).backward()
        # Clip each gradient tensor separately to the norm 1.
        gradients = [parameter.grad for parameter in self.trainable_parameters if parameter.grad is not None]
        foreach_div_(gradients, torch.stack([*foreach_norm(gradients)]).clamp(min=1).unbind())
        self.student_optimizer.step()
        update_ema_teacher(self.teacher, self.model, self.momentum, buffers=True)
        return loss.detach()


@contextmanager
def _double_statistics_update(model: bench.Model) -> Iterator[None]:
    """Make one forward pass update BatchNorm's running statistics as two would.

    The released code runs the original images twice, which affects only these statistics.
    """
    momenta = {layer: layer.momentum for layer in find_batch_norms(model) if layer.momentum is not None}
    for layer, momentum in momenta.items():
        layer.momentum = 1 - (1 - momentum) ** 2
    yield
    for layer, momentum in momenta.items():
        layer.momentum = momentum
