"""TTT: Test-Time Training (Sun et al. 2020)."""

from torch import Tensor

import bench
from bench.methods.shared.copies import PerSampleParameters, map_in_chunks
from bench.methods.shared.rotation import PretextViews, Rotations, adapt_and_predict


@bench.method(
    "ttt",
    needs=["rotation"],
    recipe="jt",
    state="episodic",
    paper="Sun et al. 2020",
    batch_size=500,
    defaults={"large": {"copies": 64, "batch_size": 64}, "mnist-demo": {"copies": 4, "steps": 1, "lr": 3e-3}},
    one_core=True,
)
def ttt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    steps: bench.Whole = 10,
    copies: bench.Count = 32,
    lr: bench.NonNegative = 1e-3,
    augment: bool = True,
    rotations: Rotations = "random",
) -> bench.Predictions:
    """Adapt to each image separately on rotation prediction, then classify it.

    Args:
        steps: The number of steps per image.
        copies: The number of rotated views per step.
        lr: The learning rate of plain SGD on the trunk and the rotation head.
        augment: Whether to apply the dataset's training augmentation to each view.
        rotations: Whether to sample the rotations at random or to cycle through 0°, 90°, 180° and 270°.
    """
    return run_episodic_ttt(model, stream, PretextViews(stream, copies, augment, rotations), steps, lr)


def run_episodic_ttt(
    model: bench.Model, stream: bench.Stream, make_views: PretextViews, steps: int, lr: float, reconstruct: bool = False
) -> bench.Predictions:
    """Run TTT from the source weights for each image, or for the autoencoder's output if `reconstruct`."""
    if reconstruct:
        stream.probe = lambda images: model(model.reconstruct(images))

    def adapt_images(images: Tensor, draws: Tensor) -> Tensor:
        if reconstruct:
            images = model.reconstruct(images)
        parameters = PerSampleParameters(model, [model.trunk, model.rotation], len(images))
        return adapt_and_predict(parameters, make_views, lr, images, draws)

    adapt_batch = map_in_chunks(adapt_images, model, make_views.count)
    for images in stream:
        yield adapt_batch(images, make_views.sample_draws(steps))
