"""BoostAdapter: regional bootstrapping for a test-time cache (Zhang et al. 2024)."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.class_cache import CacheHistory, compute_affinities
from bench.methods.shared.defaults import IMAGENET_SHIFTS
from bench.methods.shared.dynamic_adapter import CacheWeight, DynamicAdapter, Sharpness, make_cache_defaults
from bench.methods.shared.view_logits import classify_views, select_confident_features

DEFAULTS = make_cache_defaults(
    {dataset: {"average_views": True} for dataset in IMAGENET_SHIFTS},
    {dataset: {"extra_capacity": 0} for dataset in ("dtd", "eurosat", "flowers102", "oxford-pets", "ucf101")},
    {dataset: {"extra_capacity": 2} for dataset in ("fgvc-aircraft", "caltech101")},
    {dataset: {"extra_capacity": 3} for dataset in ("imagenet-a", "imagenet-r", "stanford-cars", "food101")},
)


@bench.method("boostadapter", needs=["text"], paper="Zhang et al. 2024", defaults=DEFAULTS)
def boostadapter(
    model: bench.Model,
    stream: bench.Stream,
    *,
    alpha: CacheWeight = 2.0,
    beta: Sharpness = 5.0,
    capacity: bench.Count = 3,
    extra_capacity: bench.Whole = 1,
    negative_alpha: bench.NonNegative = 0.117,
    negative_capacity: bench.Count = 2,
    views: bench.Count = 64,
    fraction: bench.Fraction = 0.1,
    average_views: bool = False,
) -> bench.Predictions:
    """Run TDA, and add each image's most confident views to the positive cache while that image is classified.

    Args:
        alpha: The weight of the positive cache.
        beta: How quickly a positive entry's weight decays with its cosine distance.
        capacity: The number of positive entries per class.
        extra_capacity: The number of further entries per class while the cache holds an image's views.
        negative_alpha: The weight of the negative cache.
        negative_capacity: The number of negative entries per class. The oldest is evicted.
        views: The number of views, including the image itself.
        fraction: The fraction of the views, by lowest entropy, that is offered to the cache.
        average_views: Whether the mean of those views represents the image, instead of the image's own feature.
    """
    adapter = DynamicAdapter(
        model.requires_grad_(False),
        alpha=alpha,
        beta=beta,
        capacity=capacity,
        negative_alpha=negative_alpha,
        negative_capacity=negative_capacity,
        evict_oldest_negative=True,
    )
    stream.probe = adapter.probe
    for _ in stream:
        view_features = stream.view_features(views)
        confident_features = select_confident_features(model, view_features, fraction)
        features, positive, negative = adapter.insert(confident_features if average_views else view_features[:, :1])
        view_logits = classify_views(model, confident_features)
        positive, view_masks = _offer_views(positive, view_logits, capacity + extra_capacity)
        view_affinities = compute_affinities(features[:, None] @ confident_features.mT, beta)
        yield adapter.classify(features, positive, negative) + alpha * (view_affinities @ view_masks)[:, 0]


def _offer_views(history: CacheHistory, view_logits: Tensor, capacity: int) -> tuple[CacheHistory, Tensor]:
    """Let each image's views compete with the entries that this image sees, for `capacity` slots per class.

    Args:
        history: The contents of the cache for each image.
        view_logits: The logits of the views by rising entropy, of shape (images, views, classes).
        capacity: The number of entries and views per class that remain.

    Returns:
        The entries that remain, and the one-hot label of each view, which is zero if the view does not remain.
    """
    labels, entropies = view_logits.argmax(2), torch.special.entr(view_logits.softmax(2)).sum(2)
    is_same_class = (labels[..., None] == history.labels) & history.is_present[:, None]
    has_priority = entropies[..., None] < history.entropies
    entry_ranks = history.ranks + (is_same_class & has_priority).sum(1)
    earlier_view_counts = (labels[..., None] == labels[:, None]).tril(-1).sum(2)
    view_ranks = earlier_view_counts + (is_same_class & ~has_priority).sum(2)
    view_masks = F.one_hot(labels, view_logits.shape[2]) * (view_ranks < capacity)[..., None]
    history = replace(history, ranks=entry_ranks, is_present=history.is_present & (entry_ranks < capacity))
    return history, view_masks.to(view_logits)
