"""CMF: Continual Momentum Filtering (Lee and Chang 2024)."""

import torch

import bench
from bench.methods.shared.conditional import ConditionalOptimizer
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.norms import train_only_norms
from bench.methods.shared.weighted_self_training import PriorCorrection, run_self_training
from bench.optimizers import OptimizerName
from bench.utils.torch_internals import foreach_add_, foreach_lerp_, foreach_mul, foreach_sub

VIT_BASE_NORM_PARAMETER_COUNT = 38_400


@bench.method("cmf", needs=["norm"], paper="Lee and Chang 2024", batch_size=200, defaults=make_sgd_defaults("nesterov"))
def cmf(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    momentum: bench.Fraction = 0.99,
    persistence: bench.Fraction = 0.99,
    noise: bench.Fraction = 0.005,
    sharpness: bench.NonNegative = 3.0,
    consistency: bool = True,
    prior: PriorCorrection = "logits",
) -> bench.Predictions:
    """Run ROID, but regularize toward a Kalman filter's estimate of the weights instead of the source weights.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        momentum: After each step, the weights move toward the estimate by 1 - momentum.
        persistence: Before each filter update, the estimate moves toward the source weights by 1 - persistence.
        noise: The filter's process noise for ViT-B. It is scaled by the number of trained parameters.
        sharpness: The inverse temperature of the per-image loss weights.
        consistency: Whether to add a consistency loss on an augmented view.
        prior: What the batch's class distribution corrects, as in `roid`.
    """
    parameters = train_only_norms(model.network)
    norm_optimizer = ConditionalOptimizer(optimizer, parameters, lr)
    estimates = [parameter.clone() for parameter in norm_optimizer.source_parameters]
    variance = torch.zeros((), device=model.mean.device)
    process_noise = min(noise * sum(parameter.numel() for parameter in parameters) / VIT_BASE_NORM_PARAMETER_COUNT, 1)

    def regularize_weights() -> None:
        foreach_lerp_(estimates, norm_optimizer.source_parameters, 1 - persistence)
        variance.mul_(persistence**2).add_(process_noise)
        gain = (variance / (variance + 1 - process_noise)).clamp(max=0.11)
        gain = gain * (gain > 1e-4)
        variance.mul_(1 - gain)
        foreach_add_(estimates, foreach_mul(foreach_sub(parameters, estimates), gain))
        foreach_lerp_(parameters, estimates, 1 - momentum)

    return run_self_training(model, stream, norm_optimizer, regularize_weights, sharpness, consistency, prior)
