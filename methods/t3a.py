"""T3A: Test-Time Template Adjuster (Iwasawa and Matsuo 2021)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.defaults import BATCH_SIZE_DEFAULTS
from bench.methods.shared.losses import entropy

SupportCount = Annotated[bench.Count, bench.Candidates(1, 5, 20, 50, 100, 300, 1000)]


@bench.method(
    "t3a",
    needs=["features"],
    paper="Iwasawa and Matsuo 2021",
    batch_size=200,
    defaults=BATCH_SIZE_DEFAULTS,
    frozen=True,
)
def t3a(model: bench.Model, stream: bench.Stream, *, supports: SupportCount = 100) -> bench.Predictions:
    """Replace the classifier with class prototypes computed from the most confident test features.

    Args:
        supports: The maximum number of features per class in the support set.
    """
    model.requires_grad_(False)
    support_set = _SupportSet(model.class_weights, model.classify_features(model.class_weights), supports)
    encode_batch = bench.graphed(torch.no_grad()(model.logits_and_features))
    stream.probe = lambda images: support_set.classify(model.features(images))
    for images in stream:
        logits, features = encode_batch(images)
        support_set.add(features, logits)
        yield support_set.classify(features)


class _SupportSet:
    """The `max_per_class` normalized features with the lowest entropy, for each class of the source classifier."""

    def __init__(self, features: Tensor, logits: Tensor, max_per_class: int) -> None:
        self._max_per_class, self._class_count = max_per_class, logits.shape[1]
        self._features, self._labels, self._entropies = F.normalize(features), logits.argmax(1), entropy(logits)

    def add(self, features: Tensor, logits: Tensor) -> None:
        labels = torch.cat([self._labels, logits.argmax(1)])
        entropies = torch.cat([self._entropies, entropy(logits)])
        entropy_order = entropies.argsort(stable=True)
        labels, class_order = labels[entropy_order].sort(stable=True)
        ranks = torch.arange(len(labels), device=labels.device) - torch.searchsorted(labels, labels)
        indices = entropy_order[class_order][ranks < self._max_per_class]
        self._features = torch.cat([self._features, F.normalize(features)])[indices]
        self._labels, self._entropies = labels[ranks < self._max_per_class], entropies[indices]

    def classify(self, features: Tensor) -> Tensor:
        sums = features.new_zeros(self._class_count, features.shape[1]).index_add_(0, self._labels, self._features)
        return features @ F.normalize(sums).T
