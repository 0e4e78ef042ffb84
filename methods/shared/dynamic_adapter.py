"""The positive and the negative cache of TDA, which BoostAdapter also uses."""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.class_cache import CacheHistory, ClassCache, compute_affinities
from bench.methods.shared.view_logits import classify_views

CacheWeight = Annotated[bench.NonNegative, bench.Candidates(0.5, 1, 2, 3, 5)]
Sharpness = Annotated[bench.NonNegative, bench.Candidates(1, 2, 3, 5, 8)]

POSITIVE_CACHE_DEFAULTS: dict[str, dict[str, Any]] = {
    "imagenet-r": {"alpha": 1.0, "beta": 8.0},
    "imagenet-v2": {"alpha": 1.0, "beta": 8.0},
    "imagenet-sketch": {"alpha": 2.363, "beta": 7.45},
    "fgvc-aircraft": {"alpha": 2.0, "beta": 2.0},
    "caltech101": {"alpha": 5.0, "beta": 5.0},
    "stanford-cars": {"alpha": 1.0, "beta": 7.0},
    "dtd": {"alpha": 2.0, "beta": 3.0},
    "eurosat": {"alpha": 4.0, "beta": 8.0},
    "flowers102": {"alpha": 1.0, "beta": 5.0},
    "food101": {"alpha": 1.0, "beta": 1.0},
    "oxford-pets": {"alpha": 2.0, "beta": 7.0},
    "sun397": {"alpha": 2.0, "beta": 3.0},
    "ucf101": {"alpha": 3.0, "beta": 8.0},
}

NEGATIVE_BETA = 1.0
NEGATIVE_ENTROPY_RANGE = (0.2, 0.5)  # in nats divided by log2(classes)
NEGATIVE_MIN_PROBABILITY = 0.03


def make_cache_defaults(*additions: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return `POSITIVE_CACHE_DEFAULTS` merged with `additions`, which also map dataset names to hyperparameters."""
    defaults: dict[str, dict[str, Any]] = {}
    for table in (POSITIVE_CACHE_DEFAULTS, *additions):
        for dataset, values in table.items():
            defaults[dataset] = defaults.get(dataset, {}) | values
    return defaults


class DynamicAdapter:
    """Two caches whose entries are a feature followed by a mask of classes.

    A positive entry raises the logit of its predicted class for similar images. A negative entry comes from an
    uncertain image, and lowers the logits of all its probable classes.
    """

    def __init__(
        self,
        model: bench.Model,
        *,
        alpha: float,
        beta: float,
        capacity: int,
        negative_alpha: float,
        negative_capacity: int,
        evict_oldest_negative: bool = False,
    ) -> None:
        self._model, self._alpha, self._beta, self._negative_alpha = model, alpha, beta, negative_alpha
        class_features = model.text.class_features
        self._class_count, width, device = len(class_features), sum(class_features.shape), class_features.device
        self._positive_cache = ClassCache(capacity, width, device)
        self._negative_cache = ClassCache(negative_capacity, width, device, evict_oldest=evict_oldest_negative)

    def insert(self, view_features: Tensor) -> tuple[Tensor, CacheHistory, CacheHistory]:
        """Insert the mean over the views of `view_features`, which has the shape (images, views, dimensions).

        Returns:
            The mean features, and the contents of the positive and of the negative cache after each image.
        """
        view_logits = classify_views(self._model, view_features)
        features, labels = view_features.mean(1), view_logits.mean(1).argmax(1)
        probabilities = view_logits.softmax(2).mean(1)
        entropies = torch.special.entr(probabilities).sum(1)
        low, high = (bound * math.log2(self._class_count) for bound in NEGATIVE_ENTROPY_RANGE)
        positive_entries = torch.cat([features, F.one_hot(labels, self._class_count).to(features)], 1)
        negative_entries = torch.cat([features, (probabilities > NEGATIVE_MIN_PROBABILITY).to(features)], 1)
        return (
            features,
            self._positive_cache.insert(positive_entries, labels, entropies),
            self._negative_cache.insert(negative_entries, labels, entropies, (low < entropies) & (entropies < high)),
        )

    def classify(self, features: Tensor, positive: CacheHistory, negative: CacheHistory) -> Tensor:
        """Return the zero-shot logits of `features`, corrected by the `positive` and the `negative` entries."""
        logits = self._model.classify_features(features) + self._alpha * _read_cache(features, positive, self._beta)
        return logits - self._negative_alpha * _read_cache(features, negative, NEGATIVE_BETA)

    def probe(self, images: Tensor) -> Tensor:
        """Classify `images` without inserting them."""
        return self.classify(self._model.features(images), self._positive_cache.contents, self._negative_cache.contents)


def _read_cache(features: Tensor, history: CacheHistory, beta: float) -> Tensor:
    keys, class_masks = history.entries.tensor_split([features.shape[1]], 1)
    return (compute_affinities(features @ keys.T, beta) * history.is_present) @ class_masks
