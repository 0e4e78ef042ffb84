"""Apply the zero-shot classifier to view features, which have the shape (images, views, dimensions)."""

from torch import Tensor

import bench
from bench.methods.shared.confident_views import select_confident_views


def classify_views(model: bench.Model, view_features: Tensor) -> Tensor:
    """Return the logits of `view_features`, of shape (images, views, classes)."""
    return model.classify_features(view_features.flatten(0, 1)).unflatten(0, view_features.shape[:2])


def select_confident_features(model: bench.Model, view_features: Tensor, fraction: float) -> Tensor:
    """Return the `fraction` of each image's `view_features` that has the lowest entropy, by rising entropy."""
    indices = select_confident_views(classify_views(model, view_features), fraction)
    return view_features.take_along_dim(indices[..., None], 1)
