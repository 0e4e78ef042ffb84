"""Joint training, the baseline of test-time training (Sun et al. 2020)."""

import bench
from bench.methods.shared.modes import predict_stream


@bench.method(
    "jt",
    needs=["rotation"],
    recipe="jt",
    state="none",
    paper="Sun et al. 2020",
    batch_size=200,
    defaults={"large": {"batch_size": 64}},
    frozen=True,
)
def jt(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Predict without adaptation, with a model trained jointly on classification and rotation prediction."""
    return predict_stream(model.forward, stream)
