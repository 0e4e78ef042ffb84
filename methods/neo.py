"""NEO: No-Optimization test-time adaptation through latent re-centering (Murphy et al. 2025)."""

import torch
from torch import Tensor

import bench


@bench.method("neo", needs=["features"], paper="Murphy et al. 2025", batch_size=64)
def neo(model: bench.Model, stream: bench.Stream, *, update_rate: bench.Fraction | None = None) -> bench.Predictions:
    """Subtract the mean of the test features, including the current batch's, before the classifier head.

    Args:
        update_rate: The weight of each batch in a moving average that starts at zero, as in NEO-Continual. None
            selects the mean of all features so far.
    """
    model.requires_grad_(False)
    center, image_count = torch.zeros_like(model.class_weights[0]), model.mean.new_zeros(())

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        features = model.features(images)
        image_count.add_(len(images))
        center.add_((features.mean(0) - center) * (len(images) / image_count if update_rate is None else update_rate))
        return model.classify_features(features - center)

    stream.probe = lambda images: model.classify_features(model.features(images) - center)
    yield from map(step, stream)
