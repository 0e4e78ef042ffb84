"""An approximation of SSDN: Self-Supervised Dynamic Networks (Cohen et al. 2020)."""

import bench
from bench.methods.shared.modes import predict_stream


@bench.method("ssdn", needs=["rotation"], recipe="ssdn", state="none", paper="Cohen et al. 2020, in our approximation")
def ssdn(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Predict with a network whose rotation branch mixes its convolution kernels during the forward pass."""
    return predict_stream(model.forward, stream)
