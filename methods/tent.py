"""TENT: fully test-time adaptation by entropy minimization (Wang et al. 2021)."""

from torch import Tensor

import bench
from bench.methods.shared.defaults import TentLearningRate
from bench.methods.shared.losses import entropy
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method(
    "tent",
    tasks=["classification", "segmentation"],
    needs=["norm"],
    paper="Wang et al. 2021",
    batch_size=200,
    defaults={"large": {"optimizer": "sgd", "lr": 2.5e-4, "batch_size": 64}, "mnist-demo": {"batch_size": 50}},
)
def tent(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: TentLearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    steps: bench.Count = 1,
) -> bench.Predictions:
    """Minimize the entropy of the predictions over the normalization layers' scale and shift.

    Args:
        lr: The learning rate.
        optimizer: The optimizer. Both kinds of SGD have the momentum 0.9.
        steps: The number of steps per batch. The last forward pass is scored.
    """
    use_batch_statistics(model)
    norm_optimizer = make_optimizer(optimizer, train_only_norms(model.network), lr)

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        for _ in range(steps):
            logits = model(images)
            descend(norm_optimizer, entropy(logits).mean())
        return logits

    for images in stream:
        yield step(images)
