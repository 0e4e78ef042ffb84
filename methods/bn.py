"""BatchNorm adaptation (Schneider et al. 2020)."""

from typing import Annotated

import bench
from bench.methods.shared.modes import predict_stream
from bench.methods.shared.norms import blend_statistics, use_batch_statistics

Prior = Annotated[bench.NonNegative, bench.Candidates(0, 4, 16, 64, 256, 1024, 4096)]


@bench.method(
    "bn",
    tasks=["classification", "segmentation"],
    needs=["batchnorm"],
    paper="Schneider et al. 2020",
    batch_size=200,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"batch_size": 50}},
)
def bn(model: bench.Model, stream: bench.Stream, *, prior: Prior = 0.0) -> bench.Predictions:
    """Normalize with each test batch's BatchNorm statistics, optionally blended with the source's.

    Args:
        prior: The number of images that the source statistics count as. A batch of n has the weight n / (prior + n).
    """
    if prior:
        blend_statistics(model, prior)
    else:
        use_batch_statistics(model)
    return predict_stream(model.forward, stream)
