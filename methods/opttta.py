"""OptTTA: Learnable Test-Time Augmentation for medical image segmentation (Tomar et al. 2022)."""

from itertools import combinations
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.methods.shared.losses import TINY, entropy, safe_log
from bench.methods.shared.norms import find_batch_norms
from bench.methods.shared.schedules import is_adapting
from bench.models.model import record_layer_inputs
from bench.optimizers import make_optimizer
from bench.transforms.augment import draws_to_indices
from bench.transforms.color_ops import apply_gaussian_blur
from bench.transforms.warps import apply_warps, invert_warps, make_crop_warps

OPERATIONS = ("gamma", "blur", "contrast", "brightness", "identity", "crop", "flips")
# The bias and range of gamma, contrast and brightness; the blur's σ; the fractions of width and height cropped off.
INITIAL_PARAMETERS = (0.0, 1e-3, 0.0, 1e-3, 0.0, 1e-3, 1.0, 0.1, 0.1)
VIEW_DRAWS = 8
BLUR_RADIUS = 3
LOSS_MOMENTUM = 0.98  # Of the moving average by which sub-policies are ranked.
MIN_VIEWS_PER_CHUNK = 16


@bench.method(
    "opttta",
    tasks=["segmentation"],
    needs=["batchnorm"],
    paper="Tomar et al. 2022",
    batch_size=16,
    defaults={"mnist-demo": {"steps": 2, "later_steps": 1, "slices": 4, "views": 2}},
)
def opttta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.NonNegative = 1e-2,
    steps: bench.Count = 1000,
    later_steps: bench.Whole = 100,
    slices: bench.Count = 12,
    operations: Annotated[int, Range(1, 7)] = 5,
    kept: bench.Count = 3,
    views: bench.Count = 128,
    statistics_weight: bench.NonNegative = 0.1,
    marginal_weight: bench.NonNegative = 0.1,
) -> bench.Predictions:
    """Keep the network fixed, and learn augmentations that make each volume resemble the training data.

    The first batch trains every sub-policy and selects the best. Each later batch fine-tunes the selected ones.

    Args:
        lr: The learning rate of AdamW on a sub-policy's parameters.
        steps: The number of steps per sub-policy on the first batch.
        later_steps: The number of steps per selected sub-policy on each later batch.
        slices: The number of slices sampled per step.
        operations: The number of operations in a sub-policy, out of 7.
        kept: The number of sub-policies selected.
        views: The number of views per selected sub-policy that a prediction averages.
        statistics_weight: The weight of the distance from BatchNorm's source statistics in the loss.
        marginal_weight: The weight of the negative entropy of each image's mean prediction in the loss.
    """
    layers = [layer for layer in find_batch_norms(model.requires_grad_(False)) if layer.running_mean is not None]
    policy = SubPolicy(model.mean.device, lr, stream.flips)
    best_states: list[list[Tensor]] = []

    @bench.graphed
    def step(images: Tensor, draws: Tensor) -> None:
        with record_layer_inputs(layers) as inputs:
            logits = model(policy.augment(images, draws)[0])
        marginals = logits.softmax(1).mean((2, 3))
        loss = entropy(logits).mean() + marginal_weight * (marginals * safe_log(marginals)).sum(1).mean()
        for layer, activations in inputs:
            variance, mean = _compute_variance_and_mean(activations)
            mean_loss = F.mse_loss(mean, layer.get_buffer("running_mean"))
            loss = loss + statistics_weight * (mean_loss + F.mse_loss(variance, layer.get_buffer("running_var")))
        policy.step(loss)

    def train_policy(images: Tensor, step_count: int) -> list[Tensor]:
        for draws in stream.draws(step_count, slices, 1 + VIEW_DRAWS)[0]:
            step(images[draws_to_indices(draws[:, 0], len(images))], draws[:, 1:])
        return policy.copy_state()

    @torch.no_grad()
    def predict(images: Tensor, draws: Tensor) -> Tensor:
        total = images.new_zeros(len(images), stream.classes, *images.shape[2:])
        chunk_size = max(len(images), MIN_VIEWS_PER_CHUNK)
        index_chunks = torch.arange(len(images), device=images.device).repeat(views).split(chunk_size)
        for state, policy_draws in zip(best_states, draws.permute(1, 2, 0, 3), strict=False):
            policy.load_state(state)
            for indices, view_draws in zip(index_chunks, policy_draws.flatten(0, 1).split(chunk_size), strict=True):
                augmented, warps = policy.augment(images[indices], view_draws)
                logits = apply_warps(model(augmented), invert_warps(warps), align_corners=True)
                total.index_add_(0, indices, logits.softmax(1))
        return safe_log(total / total.sum(1, keepdim=True)) if best_states else model(images)

    stream.probe = lambda images: predict(images, torch.rand(len(images), kept, views, VIEW_DRAWS).to(images.device))
    for images in stream:
        if is_adapting(stream):
            foreground, states = _select_foreground_slices(images), []
            for state in best_states:
                policy.load_state(state)
                states.append(train_policy(foreground, later_steps))
            for operation_names in () if best_states else combinations(OPERATIONS, operations):
                policy.reset(operation_names)
                states.append(train_policy(foreground, steps))
            best_states = sorted(states, key=lambda state: float(state[0]))[:kept]
        yield predict(images, stream.draws(kept, views, VIEW_DRAWS)) if stream.scored else model(images)


class SubPolicy:
    """The active sub-policy. Each one is loaded into the same tensors, so that one CUDA graph serves them all."""

    def __init__(self, device: torch.device, lr: float, flips: bool) -> None:
        self._flips = flips
        self._average_loss = torch.zeros((), device=device)
        self._operation_mask = torch.zeros(len(OPERATIONS), dtype=torch.bool, device=device)
        self._values = torch.tensor(INITIAL_PARAMETERS, device=device, requires_grad=True)
        self._optimizer = make_optimizer("adam", [self._values], lr, weight_decay=1e-4)
        self._optimizer.param_groups[0]["decoupled_weight_decay"] = True

    @torch.no_grad()
    def reset(self, operation_names: tuple[str, ...]) -> None:
        """Start an untrained sub-policy with these operations."""
        for tensor in self._state:
            tensor.zero_()
        self._operation_mask.copy_(torch.tensor([name in operation_names for name in OPERATIONS]))
        self._values.copy_(torch.tensor(INITIAL_PARAMETERS))

    def copy_state(self) -> list[Tensor]:
        """Return a copy of the state, whose first element is the average loss."""
        return [tensor.detach().clone() for tensor in self._state]

    @torch.no_grad()
    def load_state(self, state: list[Tensor]) -> None:
        """Restore a result of `copy_state`."""
        for tensor, saved_tensor in zip(self._state, state, strict=True):
            tensor.copy_(saved_tensor)

    @property
    def _state(self) -> list[Tensor]:
        optimizer_state = self._optimizer.state[self._values].values()
        return [self._average_loss, self._operation_mask, self._values, *optimizer_state]

    def step(self, loss: Tensor) -> None:
        """Minimize `loss` with a clipped gradient, and update the average loss."""
        self._values.grad = torch.autograd.grad(loss, self._values)[0].clamp(-1, 1)
        self._optimizer.step()
        self._average_loss.lerp_(loss.detach(), 1 - LOSS_MOMENTUM)

    def augment(self, images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        """Return the augmented images, whose values may lie outside [0, 1], and their warps."""
        enabled, parameters = dict(zip(OPERATIONS, self._operation_mask, strict=True)), self._values
        biases, ranges, sigma, crop = parameters[0:6:2], parameters[1:6:2].abs(), parameters[6], parameters[7:]
        gamma, contrast, brightness = (ranges * (2 * draws[:, :3] - 1)).T[..., None, None, None]
        images = images.pow(torch.where(enabled["gamma"], 1 + biases[0] + 0.01 * gamma, 1).clamp(min=TINY))
        padded = F.pad(images, (BLUR_RADIUS,) * 4, mode="reflect")
        blurred = apply_gaussian_blur(padded, sigma.expand(len(images), 1, 1, 1), BLUR_RADIUS)
        images = torch.where(enabled["blur"], blurred, images) * (1 + enabled["contrast"] * (biases[1] + contrast))
        images = images + enabled["brightness"] * (biases[2] + brightness)
        warps = make_crop_warps(1 - enabled["crop"] * crop.abs(), draws[:, 3:5], flips=False, max_shift=0.5)
        if self._flips:
            is_applied = enabled["flips"] & (draws[:, 5:] < 0.5)  # Horizontal flip, vertical flip, quarter turn.
            x, y = (warps[..., :2] * (1 - 2 * is_applied[:, None, :2].float())).split(1, 2)
            matrices = torch.where(is_applied[:, 2, None, None], torch.cat([y, -x], 2), torch.cat([x, y], 2))
            warps = torch.cat([matrices, warps[..., 2:]], 2)
        return apply_warps(images, warps, align_corners=True), warps


def _compute_variance_and_mean(activations: Tensor) -> tuple[Tensor, Tensor]:
    """Return each channel's variance and mean. A single value, as after pooling one slice, has the variance 0."""
    correction = int(activations.numel() > activations.shape[1])
    return torch.var_mean(activations.float(), (0, *range(2, activations.dim())), correction=correction)


def _select_foreground_slices(images: Tensor) -> Tensor:
    """Return the slices whose mean exceeds 0.2 of their 10th to 90th percentile range, or all if none does."""
    pixels = images.flatten(1)
    low, high = (pixels.quantile(quantile, 1, keepdim=True) for quantile in (0.1, 0.9))
    is_foreground = ((pixels.clamp(low, high) - low) / (high - low + TINY)).mean(1) > 0.2
    return images[is_foreground] if is_foreground.any() else images
