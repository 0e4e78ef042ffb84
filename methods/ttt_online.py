"""TTT-Online: the online version of Test-Time Training (Sun et al. 2020)."""

from functools import partial

import torch

import bench
from bench.methods.shared.copies import PerSampleParameters
from bench.methods.shared.rotation import PretextViews, Rotations, adapt_and_predict


@bench.method(
    "ttt-online",
    needs=["rotation"],
    recipe="jt",
    paper="Sun et al. 2020",
    batch_size=8,
    defaults={"large": {"copies": 64}, "mnist-demo": {"copies": 4}},
    one_core=True,
)
def ttt_online(
    model: bench.Model,
    stream: bench.Stream,
    *,
    steps: bench.Whole = 1,
    copies: bench.Count = 32,
    lr: bench.NonNegative = 1e-3,
    augment: bool = True,
    rotations: Rotations = "random",
) -> bench.Predictions:
    """Run TTT without a reset, so that each image's update carries over to the next.

    Args:
        steps: The number of steps per image.
        copies: The number of rotated views per step.
        lr: The learning rate of plain SGD on the trunk and the rotation head.
        augment: Whether to apply the dataset's training augmentation to each view.
        rotations: Whether to sample the rotations at random or to cycle through 0°, 90°, 180° and 270°.
    """
    make_views = PretextViews(stream, copies, augment, rotations)
    parameters = PerSampleParameters(model, [model.trunk, model.rotation], count=1)
    stream.probe = lambda images: torch.cat([parameters.predict(image) for image in images.split(1)])
    adapt_image = bench.graphed(partial(adapt_and_predict, parameters, make_views, lr))
    for images in stream:
        pairs = zip(images.split(1), make_views.sample_draws(steps).split(1), strict=True)
        logits = torch.cat([adapt_image(image, draws) for image, draws in pairs])
        parameters.write_to_model()  # for --save-adapted and `Adapter.model`
        yield logits
