"""ViDA: homeostatic Visual Domain Adapter for continual test-time adaptation (Liu et al. 2024)."""

from typing import Annotated, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import bench
from bench.api.parameters import Range
from bench.methods.shared.losses import soft_cross_entropy, symmetric_cross_entropy
from bench.methods.shared.norms import use_batch_statistics
from bench.methods.shared.teacher import make_frozen_copy, restore_random_weights
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view
from bench.models.vision_transformer import find_attention_weights
from bench.optimizers import OptimizerName, add_parameter_group, descend, make_optimizer
from bench.utils.torch_internals import foreach_lerp_

UNCERTAINTY_PER_VARIANCE = 0.1
_CIFAR_DEFAULTS = {
    "optimizer": "adam",
    "adapter_momentum": 0.999,
    "threshold": 0.05,
    "restore": 0.1,
    "loss": "cross-entropy",
}


@bench.method(
    "vida",
    needs=["attention"],
    paper="Liu et al. 2024",
    batch_size=50,
    defaults={
        "cifar10": _CIFAR_DEFAULTS | {"lr": 1e-4, "adapter_lr": 1e-5, "batch_size": 40},
        "cifar100": _CIFAR_DEFAULTS | {"lr": 3e-4, "adapter_lr": 1e-6},
    },
)
def vida(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 5e-7,
    adapter_lr: bench.LearningRate = 2e-7,
    optimizer: OptimizerName = "nesterov",
    momentum: bench.Fraction = 0.999,
    adapter_momentum: bench.Fraction = 0.8,
    low_rank: bench.Count = 1,
    high_rank: bench.Count = 128,
    views: Annotated[int, Range(2)] = 10,
    threshold: bench.NonNegative = 0.2,
    scale_high_rank: bool = False,
    restore: bench.Fraction = 0.0,
    loss: Literal["cross-entropy", "symmetric"] = "symmetric",
) -> bench.Predictions:
    """Add two adapters to each attention projection, weight them by uncertainty, and train with an EMA teacher.

    Args:
        lr: The learning rate of the network's own weights.
        adapter_lr: The learning rate of the adapters.
        optimizer: The optimizer of both.
        momentum: The teacher's EMA momentum for the network's own weights.
        adapter_momentum: The teacher's EMA momentum for the adapters.
        low_rank: The rank of the first adapter.
        high_rank: The rank of the second adapter.
        views: The number of augmented views. The uncertainty u is 0.1 × the variance of the teacher's logits on them.
        threshold: The uncertainty from which the low-rank adapter has the scale 1 - u. Below it, the scale is 1 + u.
        scale_high_rank: Whether the high-rank adapter has the opposite scale, as in the paper. Otherwise it has 1.
        restore: The probability that a weight is reset to its initial value after a step.
        loss: The cross-entropy between teacher and student, in one direction or symmetric.
    """
    use_batch_statistics(model)
    for layer, name in find_attention_weights(model.network):
        register_parametrization(layer, name, DomainAdapters(getattr(layer, name), [low_rank, high_rank]))
    teacher, source_model = make_frozen_copy(model), make_frozen_copy(model) if restore else None
    scales = model.mean.new_ones(2)
    for adapters in (*_find_adapters(model), *_find_adapters(teacher)):
        adapters.scales = scales
    network_weights, adapter_weights = _split_weights(model)
    teacher_network_weights, teacher_adapter_weights = _split_weights(teacher)
    student_optimizer = make_optimizer(optimizer, network_weights, lr)
    add_parameter_group(student_optimizer, adapter_weights, adapter_lr)

    @bench.graphed
    def predict_view(images: Tensor, draws: Tensor) -> Tensor:
        return teacher(make_cotta_view(images, draws, flips=stream.flips))

    @bench.graphed
    def step(images: Tensor, view_logits: Tensor, draw: Tensor) -> Tensor:
        uncertainty = UNCERTAINTY_PER_VARIANCE * view_logits.var(0).mean()
        offset = torch.where(uncertainty < threshold, uncertainty, -uncertainty)
        scales.copy_(torch.stack([1 + offset, 1 - offset * scale_high_rank]))
        teacher_logits, logits = teacher(images), model(images)
        if loss == "symmetric":
            descend(student_optimizer, symmetric_cross_entropy(teacher_logits, logits).mean())
        else:
            descend(student_optimizer, soft_cross_entropy(teacher_logits.softmax(1), logits).mean())
        with torch.no_grad():
            foreach_lerp_(teacher_network_weights, network_weights, 1 - momentum)
            foreach_lerp_(teacher_adapter_weights, adapter_weights, 1 - adapter_momentum)
        if source_model is not None:
            restore_random_weights(model, source_model, restore, draw)
        return teacher_logits

    stream.probe = teacher
    for images in stream:
        view_logits = [predict_view(images, draws) for draws in stream.draws(views, COTTA_DRAWS).unbind(1)]
        yield step(images, torch.stack(view_logits), stream.draws()[0])


class DomainAdapters(nn.Module):
    """A parametrization that adds one scaled product `up @ down` per rank in `ranks` to the matrix `weight`.

    A change of the matrix also applies to the layers that read it without calling a linear layer's `forward`.
    """

    def __init__(self, weight: Tensor, ranks: list[int]) -> None:
        super().__init__()
        output_count, input_count = weight.shape
        self.downs = nn.ParameterList(torch.randn(rank, input_count).to(weight) / rank**2 for rank in ranks)
        self.ups = nn.ParameterList(weight.new_zeros(output_count, rank) for rank in ranks)
        self.scales = weight.new_ones(len(ranks))

    def forward(self, weight: Tensor) -> Tensor:
        """Return `weight` with the adapters added."""
        scaled_ups = [scale * up for scale, up in zip(self.scales, self.ups, strict=True)]
        return weight + torch.cat(scaled_ups, 1) @ torch.cat([*self.downs])


def _find_adapters(model: bench.Model) -> list[DomainAdapters]:
    return [layer for layer in model.network.modules() if isinstance(layer, DomainAdapters)]


def _split_weights(model: bench.Model) -> tuple[list[Tensor], list[Tensor]]:
    """Return the network's own parameters, and those of its adapters."""
    adapter_weights = dict.fromkeys(weight for adapters in _find_adapters(model) for weight in adapters.parameters())
    return [weight for weight in model.network.parameters() if weight not in adapter_weights], [*adapter_weights]
