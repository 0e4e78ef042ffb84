"""MEMO: Marginal Entropy Minimization with One test point (Zhang et al. 2022)."""

from torch import Tensor

import bench
from bench.methods.shared import moments
from bench.methods.shared.copies import PerSampleParameters, map_in_chunks
from bench.methods.shared.losses import marginal_entropy
from bench.methods.shared.moments import BatchNormOverride, Moments
from bench.methods.shared.views import AugMixStrength, AugMixViews


@bench.method(
    "memo",
    state="episodic",
    paper="Zhang et al. 2022",
    batch_size=500,
    defaults={"large": {"copies": 64, "lr": 2.5e-4, "batch_size": 64}, "mnist-demo": {"copies": 8}},
    one_core=True,
)
def memo(
    model: bench.Model,
    stream: bench.Stream,
    *,
    copies: bench.Count = 32,
    steps: bench.Whole = 1,
    lr: bench.NonNegative = 5e-3,
    test_share: bench.Fraction = 1 / 17,
    strength: AugMixStrength = 1.0,
    fill: bench.Fraction = 0.5,
) -> bench.Predictions:
    """Adapt to each image separately by minimizing the entropy of the mean prediction over its AugMix views.

    Args:
        copies: The number of augmented views per step.
        steps: The number of steps per image.
        lr: The learning rate of plain SGD on all weights.
        test_share: The weight of the test statistics in BatchNorm. The source statistics have the rest.
        strength: The maximum level of an AugMix operation, on a scale up to 10.
        fill: The gray value of pixels that an affine operation reads from outside the image.
    """
    make_views = AugMixViews(stream, copies, strength, fill)

    def compute_moments(inputs: Tensor, running_moments: Moments, eps: float) -> Moments:
        batch_moments = moments.debias_moments(moments.compute_batch_moments(inputs.detach()), inputs[:, 0].numel())
        return moments.blend_moments(running_moments, batch_moments, test_share)

    def adapt_images(images: Tensor, *step_draws: Tensor) -> Tensor:
        parameters = PerSampleParameters(model, [model.network], len(images))
        for views in (make_views(images, draws) for draws in step_draws):
            with BatchNormOverride(compute_moments):
                parameters.step(lambda image_views: marginal_entropy(model(image_views)), views, lr=lr)
        with BatchNormOverride(compute_moments):
            return parameters.predict(images)

    adapt_batch = map_in_chunks(adapt_images, model, 1 + copies)  # The views and the image itself.
    for images in stream:
        yield adapt_batch(images, *(make_views.sample_draws() for _ in range(steps)))
