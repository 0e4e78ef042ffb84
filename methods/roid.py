"""ROID: weight ensembling, diversity weighting and prior correction (Marsden et al. 2024)."""

import bench
from bench.methods.shared.conditional import ConditionalOptimizer
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.norms import train_only_norms
from bench.methods.shared.weighted_self_training import PriorCorrection, run_self_training
from bench.optimizers import OptimizerName
from bench.utils.torch_internals import foreach_lerp_


@bench.method(
    "roid", needs=["norm"], paper="Marsden et al. 2024", batch_size=200, defaults=make_sgd_defaults("nesterov")
)
def roid(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    momentum: bench.Fraction = 0.99,
    sharpness: bench.NonNegative = 3.0,
    consistency: bool = True,
    prior: PriorCorrection = "logits",
) -> bench.Predictions:
    """Self-train on certain and diverse predictions, and average the weights with the source's after each step.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        momentum: After each step, the weights move toward the source weights by 1 - momentum.
        sharpness: The inverse temperature of the per-image loss weights.
        consistency: Whether to add a consistency loss on an augmented view.
        prior: What the batch's class distribution multiplies. "logits" changes only the predicted label,
            "probabilities" also changes the confidence, and "off" disables the correction.
    """
    norm_optimizer = ConditionalOptimizer(optimizer, train_only_norms(model.network), lr)

    def regularize_weights() -> None:
        foreach_lerp_(norm_optimizer.parameters, norm_optimizer.source_parameters, 1 - momentum)

    return run_self_training(model, stream, norm_optimizer, regularize_weights, sharpness, consistency, prior)
