"""The loss function of each training recipe."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.data.base import LARGE_IMAGE_SIZE
from bench.models.model import Model
from bench.streams.batch_loader import match_input_format
from bench.training.recipes import Recipe, TrainingSettings
from bench.training.training_set import TrainingSet
from bench.transforms.augment import draws_to_indices
from bench.transforms.augmix import AUGMIX_DRAWS, apply_augmix
from bench.transforms.pretext import CLASSES_PER_TASK, Pretext
from bench.transforms.strong_views import STRONG_VIEW_DRAWS, make_strong_view, simclr_loss
from bench.transforms.training_augmentations import (
    AUTOAUGMENT_DRAWS,
    PATCH_GAUSSIAN_DRAWS,
    apply_autoaugment,
    apply_cutout,
    apply_patch_gaussian,
)

CONSISTENCY_WEIGHT = 12
CONTRASTIVE_WEIGHT, CONTRASTIVE_TEMPERATURE = 0.1, 0.5


@dataclass
class Objective:
    """Cross-entropy, plus the distance to the teacher's logits if there is a teacher."""

    model: Model
    teacher: Model | None
    recipe: Recipe
    settings: TrainingSettings
    training_set: TrainingSet

    extra_draw_count = 0  # Draws per image, in addition to those of the dataset's augmentation.

    @property
    def draw_count(self) -> int:
        """The number of uniform random draws per image."""
        return self.training_set.augmentation.draw_count + self.extra_draw_count

    def __call__(self, pixels: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
        """Return the loss for a batch of uint8 NHWC `pixels`, their `labels` and `draw_count` `draws` per image."""
        split = self.training_set.augmentation.draw_count
        return self._compute_loss(self.training_set.convert_pixels(pixels), labels, draws[:, :split], draws[:, split:])

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        crops = self.training_set.augment_images(images, crop_draws)
        logits = self.model(self._apply_vq_autoencoder(crops))
        return F.cross_entropy(logits, labels) + self._compute_distillation_loss(crops, logits)

    def _apply_vq_autoencoder(self, images: Tensor) -> Tensor:
        return self.model.reconstruct(images) if self.recipe.autoencoder == "vq" else images

    def _compute_distillation_loss(self, images: Tensor, logits: Tensor) -> Tensor | float:
        if self.teacher is None:
            return 0.0
        with torch.no_grad():
            teacher_logits = self.teacher(match_input_format(images, self.teacher.preprocess))
        return self.settings.kd_weight * ((teacher_logits - logits).square().sum(1) + 1e-8).sqrt().mean()


class JointObjective(Objective):
    """The base objective plus the loss of the pretext task (Sun et al. 2020)."""

    @property
    def draw_count(self) -> int:
        return 2 * self.training_set.augmentation.draw_count + 1

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        model, pretext, mode = self.model, Pretext(self.recipe.pretext), self.settings.rotations
        crops = self.training_set.augment_images(images, crop_draws)
        upright = pretext_inputs = self._apply_vq_autoencoder(crops)
        poses = draws_to_indices(extra_draws[:, 0], pretext.label_count)
        if mode == "all":
            # Enumerate all four labels of the first task. A second task keeps its random label.
            poses = (
                poses - poses % CLASSES_PER_TASK + torch.arange(CLASSES_PER_TASK, device=poses.device)[:, None]
            ).flatten()
            pretext_inputs = upright.repeat(CLASSES_PER_TASK, 1, 1, 1)
        elif mode == "one":
            pretext_inputs = self._apply_vq_autoencoder(self.training_set.augment_images(images, extra_draws[:, 1:]))
        encoded = model.encode(pretext.transform_images(pretext_inputs, poses))
        # The rotated batch starts with the upright images. A separate forward pass would differ only under BatchNorm.
        can_reuse_trunk = (
            mode == "all" and pretext.tasks == ("rotation",) and "batchnorm" not in model.get_capabilities()
        )
        logits = model.classify(encoded[: len(upright)]) if can_reuse_trunk else model(upright)
        if self.recipe.rotated_classes:
            class_loss = F.cross_entropy(model.classify(encoded), labels.repeat(len(pretext_inputs) // len(upright)))
        else:
            class_loss = F.cross_entropy(logits, labels)
        pretext_loss = pretext.compute_loss(model.predict_rotation(encoded), poses)
        return class_loss + pretext_loss + self._compute_distillation_loss(crops, logits)


class AutoAugmentObjective(Objective):
    """Cross-entropy after AutoAugment: the ImageNet policy on large images, else the CIFAR-10 policy and Cutout."""

    extra_draw_count = AUTOAUGMENT_DRAWS + 2

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        is_large, crops = (
            self.training_set.image_size > LARGE_IMAGE_SIZE,
            self.training_set.augment_images(images, crop_draws),
        )
        images = apply_autoaugment(crops, extra_draws[:, 2:], "imagenet" if is_large else "cifar10")
        return F.cross_entropy(self.model(images if is_large else apply_cutout(images, extra_draws[:, :2])), labels)


class PatchGaussianObjective(Objective):
    """The base objective after Patch Gaussian."""

    extra_draw_count = PATCH_GAUSSIAN_DRAWS

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        images = apply_patch_gaussian(images, extra_draws, random_size=self.training_set.image_size > LARGE_IMAGE_SIZE)
        return super()._compute_loss(images, labels, crop_draws, extra_draws)


class AugMixObjective(Objective):
    """Cross-entropy plus the Jensen-Shannon divergence between each image and two AugMix views of it."""

    extra_draw_count = 2 * AUGMIX_DRAWS

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        crops = self.training_set.augment_images(images, crop_draws)
        strength = 1 if self.training_set.image_size > LARGE_IMAGE_SIZE else 3
        views = apply_augmix(crops.repeat(2, 1, 1, 1), torch.cat(extra_draws.chunk(2, 1)), strength=strength)
        log_probs = self.model(torch.cat([crops, views])).log_softmax(1).unflatten(0, (3, -1))
        log_mixture = log_probs.exp().mean(0).clamp(1e-7, 1).log()
        class_loss = F.nll_loss(log_probs[0], labels)
        return class_loss + CONSISTENCY_WEIGHT * (log_probs.exp() * (log_probs - log_mixture)).sum(2).mean()


class ContrastiveObjective(Objective):
    """A weighted sum of cross-entropy and SimCLR's loss, on two strongly augmented views of each image."""

    extra_draw_count = 2 * STRONG_VIEW_DRAWS

    def _compute_loss(self, images: Tensor, labels: Tensor, crop_draws: Tensor, extra_draws: Tensor) -> Tensor:
        assert self.model.projection is not None
        images, flips = (
            match_input_format(images, self.model.preprocess).repeat(2, 1, 1, 1),
            self.training_set.augmentation.flips,
        )
        views = make_strong_view(images, torch.cat(extra_draws.chunk(2, 1)), flips=flips, blur=False)
        logits, features = self.model.logits_and_features(views)
        first_embeddings, second_embeddings = self.model.projection(features).chunk(2)
        class_loss = (1 - CONTRASTIVE_WEIGHT) * (2 * F.cross_entropy(logits, labels.repeat(2)))
        return class_loss + CONTRASTIVE_WEIGHT * simclr_loss(
            first_embeddings, second_embeddings, CONTRASTIVE_TEMPERATURE
        )


def get_objective_class(recipe: Recipe) -> type[Objective]:
    """Return the objective of a classification recipe."""
    classes = {"autoaugment": AutoAugmentObjective, "patch-gaussian": PatchGaussianObjective, "augmix": AugMixObjective}
    if recipe.augmentation:
        return classes[recipe.augmentation]
    return JointObjective if recipe.pretext else ContrastiveObjective if recipe.contrastive else Objective
