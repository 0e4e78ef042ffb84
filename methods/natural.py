"""The baseline without adaptation."""

import bench
from bench.methods.shared.modes import predict_stream


@bench.method(
    "natural",
    tasks=["classification", "segmentation"],
    state="none",
    batch_size=200,
    defaults={"large": {"batch_size": 64}},
    frozen=True,
)
def natural(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Predict with the unchanged source model."""
    return predict_stream(model.forward, stream)
