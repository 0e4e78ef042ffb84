"""TeSLA's adversarial augmentation policy, which is trained to maximize the entropy of the teacher's predictions."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import combinations

import torch
from torch import Tensor, nn

import bench
from bench.methods.shared.losses import TINY, entropy
from bench.methods.shared.operations import Operation
from bench.models.model import NORM_TYPES
from bench.optimizers import descend, make_optimizer
from bench.transforms.augment import draws_to_indices
from bench.transforms.pixel_ops import apply_masked

Step = tuple[Operation, Tensor, Tensor]  # An operation, a mask of the images that get it, and their parameters.


class AugmentationPolicy:
    """A learned distribution over sub-policies, each a set of operations with learned magnitudes.

    Args:
        operations: The available operations, in the order in which they are applied.
        size: The number of operations in a sub-policy.
        lr: Adam's learning rate for the magnitudes.
        device: The device of the images.
        logit_lr_factor: The factor on `lr` for the sub-policies' logits.
    """

    def __init__(
        self, operations: Sequence[Operation], size: int, lr: float, device: torch.device, logit_lr_factor: float = 1.0
    ) -> None:
        self.operations, indices = operations, range(len(operations))
        self.draw_count = 1 + len(operations)  # Per image: its sub-policy, then the sign of each operation.
        masks = [[index in subset for index in indices] for subset in combinations(indices, size)]
        self.operation_masks = torch.tensor(masks).to(device)
        self.logits = torch.zeros(len(masks), device=device, requires_grad=True)
        self.magnitudes = torch.zeros(self.operation_masks.shape, device=device, requires_grad=True)
        self._optimizer = make_optimizer("adam", [self.magnitudes], lr)
        self._optimizer.add_param_group({"params": [self.logits], "lr": logit_lr_factor * lr})

    @torch.no_grad()
    def reset(self) -> None:
        """Restore the uniform distribution and the initial magnitudes."""
        self.logits.zero_()
        self.magnitudes.zero_()

    @torch.no_grad()
    def augment(self, images: Tensor, draws: Tensor) -> Tensor:
        """Apply a sampled sub-policy to each image. `draws` holds `draw_count` numbers per image."""
        return self.apply(images, self._sample_indices(draws), draws)

    def update(
        self, teacher: bench.Model, images: Tensor, draws: Tensor, *, severity_weight: float, unbiased: bool
    ) -> None:
        """Take one step toward augmentations that raise the teacher's entropy but preserve its activations.

        As in the released code, sub-policies are sampled uniformly, and `severity_weight` affects only their logits.
        `unbiased` samples them from the policy, and applies the weight to the magnitudes' loss too.
        """
        indices = self._sample_indices(draws) if unbiased else draws_to_indices(draws[:, 0], len(self.logits))
        with torch.no_grad():
            _, original_means = _record_activation_means(teacher, images)
        steps = self._build_steps(indices, draws)
        logits, means = _record_activation_means(teacher, _apply_steps(images.clamp(0, 1), steps))
        is_dense = logits.dim() > 2
        distances = [(mean - original).square().mean(1) for mean, original in zip(means, original_means, strict=True)]
        severity = torch.stack(distances).mean(0)
        entropies = _compute_unwarped_entropy(logits, steps) if is_dense else entropy(logits)
        cost = severity_weight * severity - entropies
        log_probability = (self.logits.softmax(0).index_select(0, indices) + TINY).log()
        magnitude_loss = cost if unbiased or is_dense else severity - entropies
        descend(self._optimizer, (magnitude_loss + cost.detach() * log_probability).mean())

    def apply(self, images: Tensor, indices: Tensor, draws: Tensor) -> Tensor:
        """Apply to each image the sub-policy at its entry of `indices`, with one batched call per operation."""
        return _apply_steps(images.clamp(0, 1), self._build_steps(indices, draws))

    @torch.no_grad()
    def warp_targets(self, probabilities: Tensor, draws: Tensor) -> Tensor:
        """Apply to per-pixel `probabilities` the geometric operations that `augment` applies for the same `draws`."""
        steps = self._build_steps(self._sample_indices(draws), draws)
        return _apply_steps(probabilities, [step for step in steps if step[0].is_geometric])

    def _build_steps(self, indices: Tensor, draws: Tensor) -> list[Step]:
        masks, magnitudes = self.operation_masks[indices], self.magnitudes.index_select(0, indices).sigmoid()
        steps = []
        for index, operation in enumerate(self.operations):
            value = operation.low + magnitudes[:, index] * (operation.high - operation.low)
            if operation.is_geometric:
                value = torch.where(draws[:, 1 + index] < 0.5, -value, value)
            steps.append((operation, masks[:, index], value.view(-1, 1, 1, 1)))
        return steps

    def _sample_indices(self, draws: Tensor) -> Tensor:
        cumulative_probabilities = self.logits.detach().softmax(0).cumsum(0)[:-1]
        return (draws[:, :1] >= cumulative_probabilities).sum(1)


def _apply_steps(images: Tensor, steps: list[Step]) -> Tensor:
    for operation, mask, values in steps:
        images = apply_masked(mask, operation.apply_and_clamp, images, values)
    return images


def _compute_unwarped_entropy(logits: Tensor, steps: list[Step]) -> Tensor:
    """Return each image's mean pixel entropy after inverting the geometric `steps`."""
    inverses = [
        (operation, mask, -values.detach()) for operation, mask, values in steps[::-1] if operation.is_geometric
    ]
    probabilities = _apply_steps(logits.softmax(1), inverses)
    return -(probabilities * (probabilities + TINY).log()).sum(1).mean((1, 2))


def _record_activation_means(model: bench.Model, images: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the logits, and the spatial mean of each normalization layer's input, as (images, channels)."""
    means = []

    def record_mean(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        activations = inputs[0]
        # LayerNorm has the channels last, except for timm's LayerNorm2d.
        if isinstance(layer, nn.LayerNorm) and "2d" not in type(layer).__name__:
            activations = activations.movedim(-1, 1)
        if len(activations) == len(images):  # Skip layers whose batch dimension holds windows or attention heads.
            spatial_dims = tuple(range(2, activations.dim()))
            means.append(activations.mean(spatial_dims).float() if spatial_dims else activations.float())

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, NORM_TYPES):
                hooks.enter_context(layer.register_forward_pre_hook(record_mean))
        return model(images), means
