"""TDA: a training-free dynamic adapter (Karmanov et al. 2024)."""

import bench
from bench.methods.shared.defaults import IMAGENET_SHIFTS
from bench.methods.shared.dynamic_adapter import CacheWeight, DynamicAdapter, Sharpness, make_cache_defaults
from bench.methods.shared.view_logits import select_confident_features

DEFAULTS = make_cache_defaults({dataset: {"views": 64, "augmix": True} for dataset in IMAGENET_SHIFTS})


@bench.method("tda", needs=["text"], paper="Karmanov et al. 2024", defaults=DEFAULTS)
def tda(
    model: bench.Model,
    stream: bench.Stream,
    *,
    alpha: CacheWeight = 2.0,
    beta: Sharpness = 5.0,
    capacity: bench.Count = 3,
    negative_alpha: bench.NonNegative = 0.117,
    negative_capacity: bench.Count = 2,
    views: bench.Count = 1,
    fraction: bench.Fraction = 0.1,
    augmix: bool = False,
) -> bench.Predictions:
    """Correct the zero-shot logits with caches of confident and of uncertain test features.

    Args:
        alpha: The weight of the positive cache.
        beta: How quickly a positive entry's weight decays with its cosine distance.
        capacity: The number of positive entries per class.
        negative_alpha: The weight of the negative cache.
        negative_capacity: The number of negative entries per class.
        views: The number of views, including the image itself.
        fraction: The fraction of the views, by lowest entropy, whose mean represents the image.
        augmix: Whether AugMix is applied to the views.
    """
    adapter = DynamicAdapter(
        model.requires_grad_(False),
        alpha=alpha,
        beta=beta,
        capacity=capacity,
        negative_alpha=negative_alpha,
        negative_capacity=negative_capacity,
    )
    stream.probe = adapter.probe
    for _ in stream:
        confident_features = select_confident_features(model, stream.view_features(views, augmix), fraction)
        yield adapter.classify(*adapter.insert(confident_features))
