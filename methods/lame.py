"""LAME: Laplacian Adjusted Maximum-likelihood Estimation (Boudiaf et al. 2022)."""

import math
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.defaults import BATCH_SIZE_DEFAULTS
from bench.methods.shared.losses import TINY

Affinity = Literal["rbf", "knn"]


@bench.method(
    "lame", needs=["features"], paper="Boudiaf et al. 2022", batch_size=200, defaults=BATCH_SIZE_DEFAULTS, frozen=True
)
def lame(
    model: bench.Model,
    stream: bench.Stream,
    *,
    affinity: Annotated[Affinity, bench.Candidates("rbf", "knn")] = "rbf",
    neighbours: Annotated[bench.Count, bench.Candidates(2, 3, 5, 10, 20)] = 5,
    steps: bench.Count = 100,
) -> bench.Predictions:
    """Keep the model fixed, and smooth each batch's predictions over neighbors in feature space.

    Args:
        affinity: The kernel between features: a Gaussian ("rbf") or the nearest-neighbor indicator ("knn").
        neighbours: The number of neighbors. For "rbf", the mean distance to that neighbor is the bandwidth.
        steps: The maximum number of fixed-point iterations.
    """

    @bench.graphed
    @torch.no_grad()
    def encode_batch(images: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = model.logits_and_features(images)
        return (logits.softmax(1) + 1e-10).log(), _compute_affinities(F.normalize(features), affinity, neighbours)

    for images in stream:
        yield _optimize_logits(*encode_batch(images), steps)


def _compute_affinities(features: Tensor, affinity: Affinity, neighbor_count: int) -> Tensor:
    distances = torch.cdist(features, features)
    if affinity == "knn":
        nearest = distances.fill_diagonal_(math.inf).topk(min(neighbor_count, len(features) - 1), largest=False).indices
        return torch.zeros_like(distances).scatter_(1, nearest, 1.0)
    bandwidth = distances.fill_diagonal_(0).kthvalue(min(neighbor_count, len(features))).values.mean()
    return (-0.5 * (distances / bandwidth.clamp(min=TINY)).square()).exp()


def _optimize_logits(log_probabilities: Tensor, affinities: Tensor, max_steps: int) -> Tensor:
    """Add the neighbors' probabilities to each image's logits until the energy converges."""
    probabilities, energy = log_probabilities.softmax(1), math.inf
    for step in range(max_steps):
        logits = log_probabilities + affinities @ probabilities
        probabilities = logits.softmax(1)
        previous_energy, energy = energy, -logits.logsumexp(1).sum().item()
        if step > 1 and abs(energy - previous_energy) <= 1e-8 * abs(previous_energy):
            break
    return logits
