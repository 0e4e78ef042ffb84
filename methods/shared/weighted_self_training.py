"""The self-training of ROID and CMF: a loss weighted by certainty and diversity, and a class prior correction."""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.conditional import ConditionalOptimizer
from bench.methods.shared.losses import TINY, entropy, symmetric_cross_entropy
from bench.methods.shared.moments import compute_masked_logits
from bench.methods.shared.norms import use_batch_statistics
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view

PriorCorrection = Literal["logits", "probabilities", "off"]


def run_self_training(
    model: bench.Model,
    stream: bench.Stream,
    optimizer: ConditionalOptimizer,
    regularize_weights: Callable[[], None],
    sharpness: float,
    consistency: bool,
    prior: PriorCorrection,
) -> bench.Predictions:
    """Yield a prediction per batch, and call `regularize_weights` without gradients after each step of `optimizer`.

    The `roid` method describes the hyperparameters.
    """
    use_batch_statistics(model)
    average_prediction = torch.full((stream.classes,), 1 / stream.classes, device=model.mean.device)

    @bench.graphed
    def step(images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
        logits = model(images)
        with torch.no_grad():
            probabilities = logits.softmax(1)
            diversity = _normalize_min_max(1 - F.cosine_similarity(probabilities, average_prediction[None]))
            mask = diversity >= diversity.mean()
            weights = mask * (sharpness * diversity * _normalize_min_max(-entropy(logits))).exp()
            average_prediction.lerp_(probabilities.mean(0), 0.1)
        losses = _compute_soft_likelihood_ratio(logits)
        if consistency:
            views = make_cotta_view(images, draws, flips=stream.flips, padding_mode="reflection", blur_and_noise=False)
            losses = losses + symmetric_cross_entropy(logits, compute_masked_logits(model, views, mask))
        optimizer.step((weights * losses).mean(), condition=mask.any())
        with torch.no_grad():
            regularize_weights()
            return _correct_prior(logits.detach(), prior)

    for images in stream:
        yield bench.Prediction(*step(images, stream.draws(COTTA_DRAWS)))


def _normalize_min_max(values: Tensor) -> Tensor:
    """Rescale `values` to [0, 1]. If they are all equal, as in a batch of one, the result is zero."""
    return (values - values.min()) / (values.max() - values.min()).clamp(min=TINY)


def _compute_soft_likelihood_ratio(logits: Tensor) -> Tensor:
    probabilities = logits.softmax(1).clamp(max=0.99)
    return -(probabilities * (probabilities / (1 - probabilities) + 1e-5).log()).sum(1)


def _correct_prior(logits: Tensor, correction: PriorCorrection) -> tuple[Tensor, Tensor]:
    """Return the logits and labels, corrected by the batch's smoothed class distribution."""
    class_prior = logits.softmax(1).mean(0)
    class_prior = class_prior + 1 / min(logits.shape) / class_prior.max()
    if correction == "probabilities":
        logits = logits + class_prior.log()
    # The product of logits and a prior is not a log-probability, so it only selects the label.
    return logits, (logits * class_prior if correction == "logits" else logits).argmax(1)
