"""The contrastive loss of RMT and SANTA, whose positives are an image, its view and the nearest source prototype."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bench
from bench.api.parameters import Range

PROJECTION_DIM = 128
Temperature = Annotated[float, Range(0.001)]


def predict_source_labels(model: bench.Model, stream: bench.Stream, limit: int) -> list[Tensor]:
    """Label the batches of `limit` source images with the unadapted `model`, because a stream provides no labels."""
    predict = bench.graphed(torch.no_grad()(model.forward))
    return stream.once(lambda: [predict(images).argmax(1) for images in stream.source_images(limit)])


def _compute_prototypes(model: bench.Model, stream: bench.Stream, label_batches: list[Tensor]) -> Tensor:
    """Return the mean source feature of each class that occurs in `label_batches`."""
    extract_features, all_labels = bench.graphed(torch.no_grad()(model.features)), torch.cat(label_batches)
    sums = torch.zeros((), device=all_labels.device)
    for images, labels in zip(stream.source_images(len(all_labels)), label_batches, strict=True):
        sums = sums + F.one_hot(labels, stream.classes).T.float() @ extract_features(images)
    counts = all_labels.bincount(minlength=stream.classes)
    return (sums / counts[:, None])[counts > 0]


class PrototypeContrastiveLoss(nn.Module):
    """The loss, whose parameters are a new projection head. Construct it before adapting `model`.

    `label_batches` is the result of `predict_source_labels`.
    """

    def __init__(self, model: bench.Model, stream: bench.Stream, label_batches: list[Tensor], temperature: float):
        super().__init__()
        self._prototypes = stream.once(lambda: _compute_prototypes(model, stream, label_batches))
        self._temperature = temperature
        self._projection = nn.Sequential(
            nn.Linear(self._prototypes.shape[1], PROJECTION_DIM), nn.ReLU(), nn.Linear(PROJECTION_DIM, PROJECTION_DIM)
        ).to(self._prototypes.device)

    def forward(self, features: Tensor, view_features: Tensor) -> Tensor:
        """Return the mean loss for the `features` of a batch and the `view_features` of its augmented view."""
        nearest = (features.detach() @ F.normalize(self._prototypes).T).argmax(1)
        embeddings = F.normalize(self._projection(torch.cat([self._prototypes[nearest], features, view_features])))
        is_self = torch.eye(len(embeddings), dtype=torch.bool, device=embeddings.device)
        scores = (embeddings @ embeddings.T / self._temperature).masked_fill(is_self, -math.inf).log_softmax(1)
        # The two positives of a row are at cyclic offsets of one and two batch sizes.
        return -torch.stack([scores.roll(offset * len(features), 1).diagonal() for offset in (1, 2)]).mean()
