"""EATA: Efficient Anti-forgetting Test-time Adaptation (Niu et al. 2022)."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.conditional import flatten_tensors
from bench.methods.shared.defaults import TentLearningRate
from bench.methods.shared.selective_entropy import ETA_DEFAULTS, SelectiveEntropy
from bench.optimizers import OptimizerName

EATA_DEFAULTS = ETA_DEFAULTS | {
    "imagenet": ETA_DEFAULTS["imagenet"] | {"fisher_weight": 2000.0},
    "mnist-demo": ETA_DEFAULTS["mnist-demo"] | {"source_images": 200},
}


@bench.method("eata", needs=["norm", "source-images"], paper="Niu et al. 2022", batch_size=200, defaults=EATA_DEFAULTS)
def eata(
    model: bench.Model,
    stream: bench.Stream,
    *,
    fisher_weight: bench.NonNegative = 1.0,
    source_images: bench.Count = 2000,
    lr: TentLearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    margin: bench.Fraction = 0.4,
    similarity: bench.Fraction | None = None,
) -> bench.Predictions:
    """Run ETA with a Fisher penalty that keeps the weights that matter on clean images near their source values.

    Args:
        fisher_weight: The weight of the penalty.
        source_images: The number of source images from which the Fisher information is estimated.
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        margin: The entropy below which an image is selected, as a fraction of log(classes).
        similarity: The cosine similarity to the moving average of selected predictions below which an image is
            selected. None means 0.4 × sqrt(10 / classes).
    """
    eta = SelectiveEntropy(model, stream.classes, optimizer, lr, margin, similarity)
    yield from map(add_fisher_penalty(eta, model, stream, fisher_weight, source_images), stream)


def add_fisher_penalty(
    eta: SelectiveEntropy, model: bench.Model, stream: bench.Stream, fisher_weight: float, source_images: int
) -> Callable[[Tensor], Tensor]:
    """Return the step of `eta` with the penalty added to its loss. `eata` describes the hyperparameters."""
    parameters, source_vector = eta.optimizer.parameters, eta.optimizer.source_vector

    def estimate_fisher(images: Tensor) -> Tensor:
        logits = model(images)
        loss = F.cross_entropy(logits, logits.argmax(1))
        return flatten_tensors(torch.autograd.grad(loss, parameters, materialize_grads=True)).square()

    fisher = stream.once(lambda: torch.stack([*map(estimate_fisher, stream.source_images(source_images))]).mean(0))

    def compute_penalty() -> Tensor:
        return fisher_weight * (fisher * (flatten_tensors(parameters) - source_vector).square()).sum()

    return bench.graphed(lambda images: eta.step(images, compute_penalty))
