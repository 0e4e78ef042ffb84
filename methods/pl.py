"""Pseudo-labeling (Lee 2013)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer, compute_masked_mean
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.methods.shared.schedules import is_adapting
from bench.optimizers import OptimizerName


@bench.method(
    "pl",
    tasks=["classification", "segmentation"],
    needs=["norm"],
    paper="Lee 2013",
    batch_size=200,
    defaults={"large": {"optimizer": "sgd", "lr": 1e-2, "batch_size": 64}, "mnist-demo": {"batch_size": 50}},
)
def pl(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    threshold: bench.Fraction = 0.9,
) -> bench.Predictions:
    """Train the normalization layers on the model's confident predictions as labels.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        threshold: The confidence that a prediction must exceed to become a label.
    """
    use_batch_statistics(model)
    norm_optimizer = ConditionalOptimizer(optimizer, train_only_norms(model.network), lr)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        logits = model(images)
        confidence, labels = logits.detach().softmax(1).max(1)
        is_confident = (confidence > threshold).flatten()
        losses = F.cross_entropy(logits, labels, reduction="none").flatten()
        norm_optimizer.step(compute_masked_mean(losses, is_confident), condition=is_confident.any())
        return logits

    for images in stream:
        yield step(images) if is_adapting(stream) else torch.no_grad()(model.forward)(images)
