"""COME: test-time adaptation by Conservatively Minimizing Entropy (Zhang et al. 2025), in TENT, EATA and SAR."""

import math

import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.eata import EATA_DEFAULTS, add_fisher_penalty
from bench.methods.sar import SAR_DEFAULTS, make_sar_step
from bench.methods.shared.defaults import TentLearningRate, make_sgd_defaults
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.methods.shared.selective_entropy import SelectiveEntropy
from bench.optimizers import OptimizerName, descend, make_optimizer

MASS_OFFSET = 1e-7


def compute_opinion_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of K + 1 masses, which are proportional to exp(logits) and to K, the class count.

    The last mass is the uncertainty. No gradient flows through the norm of `logits`.
    """
    logits = F.normalize(logits) * logits.detach().norm(dim=1, keepdim=True)
    masses = F.pad(logits, (0, 1), value=math.log(logits.shape[1])).softmax(1) + MASS_OFFSET
    return -(masses * masses.log()).sum(1)


@bench.method("come", needs=["norm"], paper="Zhang et al. 2025", batch_size=64, defaults=make_sgd_defaults("sgd"))
def come(
    model: bench.Model, stream: bench.Stream, *, lr: TentLearningRate = 1e-3, optimizer: OptimizerName = "adam"
) -> bench.Predictions:
    """Run TENT on the entropy of an opinion, which has a mass for uncertainty besides those of the classes.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
    """
    use_batch_statistics(model)
    norm_optimizer = make_optimizer(optimizer, train_only_norms(model.network), lr)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        logits = model(images)
        descend(norm_optimizer, compute_opinion_entropy(logits).mean())
        return logits

    yield from map(step, stream)


@bench.method(
    "eata-come", needs=["norm", "source-images"], paper="Zhang et al. 2025", batch_size=64, defaults=EATA_DEFAULTS
)
def eata_come(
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
    """Run EATA on COME's entropy. The `eata` method describes the hyperparameters."""
    eta = SelectiveEntropy(model, stream.classes, optimizer, lr, margin, similarity, compute_opinion_entropy)
    yield from map(add_fisher_penalty(eta, model, stream, fisher_weight, source_images), stream)


@bench.method("sar-come", needs=["norm"], paper="Zhang et al. 2025", batch_size=64, defaults=SAR_DEFAULTS)
def sar_come(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: TentLearningRate = 1e-3,
    margin: bench.Fraction = 0.4,
    radius: bench.NonNegative = 0.05,
    reset_below: bench.NonNegative = 0.2,
) -> bench.Predictions:
    """Run SAR on COME's entropy. The `sar` method describes the hyperparameters."""
    step = make_sar_step(model, stream.classes, lr, margin, radius, reset_below, compute_opinion_entropy)
    yield from map(step, stream)
