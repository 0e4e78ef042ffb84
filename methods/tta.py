"""Test-time augmentation (Krizhevsky et al. 2012)."""

from contextlib import nullcontext
from typing import Annotated

import torch
from torch import Tensor

import bench
from bench.methods.shared import moments
from bench.methods.shared.copies import map_in_chunks
from bench.methods.shared.moments import BatchNormOverride, Moments, blend_moments, debias_moments
from bench.methods.shared.views import AugMixStrength, AugMixViews


@bench.method(
    "tta",
    state="none",
    paper="Krizhevsky et al. 2012",
    batch_size=500,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"copies": 8}},
    one_core=True,
)
def tta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    copies: bench.Count = 32,
    test_share: Annotated[bench.Fraction, bench.Candidates(0, 0.1, 0.3)] = 0.0,
    strength: Annotated[AugMixStrength, bench.Candidates(1, 3, 6)] = 1.0,
    fill: bench.Fraction = 0.5,
) -> bench.Predictions:
    """Average the logits of each image and its AugMix views, without training.

    Args:
        copies: The number of augmented views.
        test_share: The weight of the views' statistics in BatchNorm. The source statistics have the rest.
        strength: The maximum level of an AugMix operation, on a scale up to 10.
        fill: The gray value of pixels that an affine operation reads from outside the image.
    """
    make_views, view_count = AugMixViews(stream, copies, strength, fill), 1 + copies

    def compute_moments(inputs: Tensor, running_moments: Moments, eps: float) -> Moments:
        """Treat the views of each image as a separate batch."""
        value_count = view_count * inputs[0, 0].numel()
        if len(inputs) == view_count:
            test_moments = moments.compute_batch_moments(inputs)
            return blend_moments(running_moments, debias_moments(test_moments, value_count), test_share)
        view_moments = moments.compute_image_moments(inputs)
        means, variances = (moment.unflatten(0, (-1, view_count)).transpose(0, 1) for moment in view_moments)
        test_moments = moments.pool_moments((means, variances))
        mean, variance = blend_moments(running_moments, debias_moments(test_moments, value_count), test_share)
        return mean.repeat_interleave(view_count, 0), variance.repeat_interleave(view_count, 0)

    @torch.no_grad()
    def predict(images: Tensor, draws: Tensor) -> Tensor:
        views = torch.cat([images[:, None], make_views(images, draws)], 1)
        with BatchNormOverride(compute_moments) if test_share else nullcontext():
            return model(views.flatten(0, 1)).unflatten(0, views.shape[:2]).mean(1)

    predict_batch = map_in_chunks(predict, model, view_count)
    for images in stream:
        yield predict_batch(images, make_views.sample_draws())
