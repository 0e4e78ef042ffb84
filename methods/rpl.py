"""RPL: Robust Pseudo-Labeling (Rusak et al. 2022)."""

from typing import Annotated

from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method(
    "rpl", needs=["norm"], paper="Rusak et al. 2022", batch_size=200, defaults=make_sgd_defaults("nesterov", 5e-4)
)
def rpl(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    q: Annotated[float, Range(0.001, 1)] = 0.8,
) -> bench.Predictions:
    """Train on the model's predicted labels with the generalized cross-entropy, which tolerates label noise.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift.
        q: The exponent of the loss. Near 0 it is the cross-entropy, and at 1 the mean absolute error.
    """
    use_batch_statistics(model)
    norm_optimizer = make_optimizer(optimizer, train_only_norms(model.network), lr)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        logits = model(images)
        confidence = logits.softmax(1).amax(1)
        descend(norm_optimizer, ((1 - confidence**q) / q).mean())
        return logits

    yield from map(step, stream)
