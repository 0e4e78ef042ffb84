"""Baselines that gain robustness from their training augmentation, and do not adapt."""

import bench
from bench.methods.shared.modes import predict_stream


@bench.method("autoaugment", recipe="autoaugment", state="none", paper="Cubuk et al. 2019")
@bench.method("patch-gaussian", recipe="patch-gaussian", state="none", paper="Lopes et al. 2019")
@bench.method("augmix", recipe="augmix", state="none", paper="Hendrycks et al. 2020")
def predict_robust(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Predict without adaptation, with a model trained with the data augmentation of this name."""
    return predict_stream(model.forward, stream)
