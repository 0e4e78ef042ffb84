"""RDumb (Press et al. 2023)."""

import bench
from bench.methods.shared.defaults import TentLearningRate
from bench.methods.shared.selective_entropy import ETA_DEFAULTS, SelectiveEntropy
from bench.optimizers import OptimizerName


@bench.method("rdumb", needs=["norm"], paper="Press et al. 2023", batch_size=200, defaults=ETA_DEFAULTS)
def rdumb(
    model: bench.Model,
    stream: bench.Stream,
    *,
    reset_every: bench.Count = 1000,
    lr: TentLearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    margin: bench.Fraction = 0.4,
    similarity: bench.Fraction | None = None,
) -> bench.Predictions:
    """Run ETA, and reset to the source model at a fixed interval.

    Args:
        reset_every: The number of batches between resets.
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        margin: The entropy below which an image is selected, as a fraction of log(classes).
        similarity: The cosine similarity to the moving average of selected predictions below which an image is
            selected. None means 0.4 × sqrt(10 / classes).
    """
    eta = SelectiveEntropy(model, stream.classes, optimizer, lr, margin, similarity)
    step = bench.graphed(eta.step)
    for batch_count, images in enumerate(stream, start=1):
        logits = step(images)
        if batch_count % reset_every == 0:
            eta.reset()
        yield logits
