"""Ablations of TTCP++ (Sarkar et al. 2022), which remove or replace its components. Most differ in the recipe."""

from typing import Literal

import bench
from bench.methods.shared.modes import predict_stream
from bench.methods.shared.rotation import PretextViews
from bench.methods.ttcp import run_ttcp
from bench.methods.ttt import run_episodic_ttt
from bench.transforms.pretext import Pretext


@bench.method("kd", recipe="kd", state="none", paper="Sarkar et al. 2022")
def predict_distilled(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Predict without adaptation, with a student trained by knowledge distillation."""
    return predict_stream(model.forward, stream)


@bench.method("vq", needs=["autoencoder"], recipe="vq", state="none", paper="Sarkar et al. 2022")
@bench.method("vq+kd", needs=["autoencoder"], recipe="vq+kd", state="none", paper="Sarkar et al. 2022")
@bench.method("dae", needs=["autoencoder"], recipe="dae", state="none", paper="Sarkar et al. 2022")
def predict_reconstructed(model: bench.Model, stream: bench.Stream) -> bench.Predictions:
    """Classify an autoencoder's reconstruction of each image, without adaptation.

    `vq` uses a VQ autoencoder, `vq+kd` adds a distilled student, and `dae` uses a denoising autoencoder.
    """
    stream.probe = predict = lambda images: model(model.reconstruct(images))
    return predict_stream(predict, stream)


@bench.method(
    "vq+kd+ttt",
    needs=["rotation", "autoencoder"],
    recipe="ttcp++",
    state="episodic",
    paper="Sarkar et al. 2022",
    batch_size=500,
    defaults={"large": {"copies": 64, "batch_size": 64}, "mnist-demo": {"copies": 4, "steps": 1, "lr": 3e-4}},
    one_core=True,
)
def ttt_reconstructed(
    model: bench.Model,
    stream: bench.Stream,
    *,
    steps: bench.Whole = 10,
    copies: bench.Count = 32,
    lr: bench.NonNegative = 1e-3,
) -> bench.Predictions:
    """Run TTT on a VQ autoencoder's reconstruction of each image, with the student of TTCP++.

    The hyperparameters are those of `ttt`.
    """
    return run_episodic_ttt(model, stream, PretextViews(stream, copies, augment=True), steps, lr, reconstruct=True)


@bench.method(
    "ttcp++-crop",
    needs=["rotation", "autoencoder"],
    recipe="ttcp++-crop",
    state="episodic",
    paper="Sarkar et al. 2022, in our reading",
    batch_size=1000,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"steps": 3, "lr": 1e-4}},
    one_core=True,
)
def ttcp_crop(
    model: bench.Model,
    stream: bench.Stream,
    *,
    reading: Literal["upright", "literal"] = "upright",
    steps: bench.Count = 10,
    copies: bench.Count = 1,
    lr: bench.NonNegative = 1e-3,
) -> bench.Predictions:
    """Run TTCP++ with a pretext task that predicts which corner was cropped, instead of the rotation.

    The hyperparameters are those of `ttcp`.
    """
    return run_ttcp(model, PretextViews(stream, copies, pretext=Pretext(("crop",))), reading, steps, lr)


@bench.method(
    "ttcp++-rot+crop",
    needs=["rotation", "autoencoder"],
    recipe="ttcp++-rot+crop",
    state="episodic",
    paper="Sarkar et al. 2022, in our reading",
    batch_size=1000,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"steps": 3, "lr": 1e-4}},
    one_core=True,
)
def ttcp_rotation_and_crop(
    model: bench.Model,
    stream: bench.Stream,
    *,
    reading: Literal["upright", "literal"] = "upright",
    steps: bench.Count = 10,
    copies: bench.Count = 1,
    lr: bench.NonNegative = 1e-3,
) -> bench.Predictions:
    """Run TTCP++ with a pretext task that predicts both the cropped corner and the rotation.

    The hyperparameters are those of `ttcp`.
    """
    return run_ttcp(model, PretextViews(stream, copies, pretext=Pretext(("crop", "rotation"))), reading, steps, lr)
