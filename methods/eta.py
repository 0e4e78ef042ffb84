"""ETA: Efficient Test-time Adaptation (Niu et al. 2022)."""

import bench
from bench.methods.shared.defaults import TentLearningRate
from bench.methods.shared.selective_entropy import ETA_DEFAULTS, SelectiveEntropy
from bench.optimizers import OptimizerName


@bench.method("eta", needs=["norm"], paper="Niu et al. 2022", batch_size=200, defaults=ETA_DEFAULTS)
def eta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: TentLearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    margin: bench.Fraction = 0.4,
    similarity: bench.Fraction | None = None,
) -> bench.Predictions:
    """Minimize the confidence-weighted entropy of predictions that are reliable and not redundant.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        margin: The entropy below which an image is selected, as a fraction of log(classes).
        similarity: The cosine similarity to the moving average of selected predictions below which an image is
            selected. None means 0.4 × sqrt(10 / classes).
    """
    step = bench.graphed(SelectiveEntropy(model, stream.classes, optimizer, lr, margin, similarity).step)
    yield from map(step, stream)
