"""MTA: MeanShift for test-time augmentation (Zanella and Ben Ayed 2024)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.methods.shared.view_logits import classify_views

NEIGHBOR_FRACTION = 0.3
MIN_VARIANCE = 1e-6  # for an image whose views are all equal


@bench.method("mta", needs=["text"], state="none", paper="Zanella and Ben Ayed 2024")
def mta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: bench.Count = 64,
    affinity_weight: Annotated[bench.NonNegative, bench.Candidates(0, 1, 2, 4, 8)] = 4.0,
    entropy_weight: Annotated[float, Range(0.001), bench.Candidates(0.05, 0.1, 0.2, 0.4, 0.8)] = 0.2,
    steps: bench.Count = 5,
) -> bench.Predictions:
    """Classify the mode of the density of an image's view features, in which outlying views have a lower weight.

    Args:
        views: The number of views, including the image itself.
        affinity_weight: How much a view's inlier score rises when its prediction agrees with those of other inliers.
        entropy_weight: The softmax temperature of the inlier scores.
        steps: The number of rounds, and the number of updates of the scores and then of the mode in each round.
    """
    model.requires_grad_(False)

    @bench.graphed
    def predict(view_features: Tensor) -> Tensor:
        probabilities = classify_views(model, view_features).softmax(2)
        affinities = affinity_weight * probabilities @ probabilities.mT
        weights = _find_mode(view_features @ view_features.mT, affinities, entropy_weight, steps)
        return model.classify_features(F.normalize((weights.mT @ view_features)[:, 0]))

    for _ in stream:
        yield predict(stream.view_features(views))


def _find_mode(similarities: Tensor, affinities: Tensor, temperature: float, steps: int) -> Tensor:
    """Return the weights of the views whose normalized weighted sum is the mode, of shape (images, views, 1).

    The mode is a combination of unit features, so the iteration needs only their cosine `similarities`. They and the
    `affinities` have the shape (images, views, views).
    """
    view_count = similarities.shape[1]
    neighbor_count = max(int(NEIGHBOR_FRACTION * (view_count - 1)), 1)
    neighbor_similarities = similarities.sort(2, descending=True).values[..., 1 : neighbor_count + 1]
    variances = ((1 - neighbor_similarities).sum(2, keepdim=True) / neighbor_count).clamp(min=MIN_VARIANCE)

    log_densities = (similarities[..., :1] - 1) / variances
    scores = torch.full_like(variances, 1 / view_count)
    for _ in range(steps):
        densities = log_densities.clamp(max=0).exp()
        for _ in range(steps):
            score_logits = torch.baddbmm(densities, affinities, scores) / temperature
            scores = score_logits.softmax(1)
        for _ in range(steps):
            weights = (score_logits + log_densities).softmax(1)
            projections = similarities @ weights
            log_densities = (projections * (weights.mT @ projections).rsqrt() - 1) / variances
    return weights
