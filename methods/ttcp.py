"""TTCP and TTCP++: Test-Time Consensus Prediction (Sarkar et al. 2022)."""

from typing import Literal

import torch
from torch import Tensor

import bench
from bench.methods.shared.copies import PerSampleParameters, map_in_chunks
from bench.methods.shared.losses import safe_log
from bench.methods.shared.rotation import PretextViews, Rotations

Reading = Literal["upright", "literal", "rotation-trained"]


@bench.method(
    "ttcp",
    needs=["rotation"],
    recipe=lambda parameters: "jt-rotated" if parameters["reading"] == "rotation-trained" else "jt",
    state="episodic",
    paper="Sarkar et al. 2022",
    batch_size=1000,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"steps": 3}},
    one_core=True,
)
def ttcp(
    model: bench.Model,
    stream: bench.Stream,
    *,
    reading: Reading = "upright",
    steps: bench.Count = 10,
    copies: bench.Count = 1,
    lr: bench.NonNegative = 1e-3,
    augment: bool | None = None,
    rotations: Rotations = "random",
) -> bench.Predictions:
    """Adapt to each image separately on rotation prediction, and classify it by a majority vote over the steps.

    A view's vote is valid only if the model predicts that view's rotation correctly.

    Args:
        reading: The image that a vote classifies. "upright" is the view before its rotation, and "literal" is the
            rotated view. "rotation-trained" is the rotated view, with a classifier trained on rotated images.
        steps: The number of steps per image.
        copies: The number of views per step. Each casts one vote.
        lr: The learning rate of plain SGD on the trunk.
        augment: Whether to apply the dataset's training augmentation to each view. None means only if `copies` > 1.
        rotations: Whether to sample the rotations at random or to cycle through 0°, 90°, 180° and 270°.
    """
    return run_ttcp(model, PretextViews(stream, copies, augment, rotations), reading, steps, lr, reconstruct=False)


@bench.method(
    "ttcp++",
    needs=["rotation", "autoencoder"],
    recipe=lambda parameters: "ttcp++-rotated" if parameters["reading"] == "rotation-trained" else "ttcp++",
    state="episodic",
    paper="Sarkar et al. 2022",
    batch_size=1000,
    defaults={"large": {"batch_size": 64}, "mnist-demo": {"steps": 3, "lr": 1e-4}},
    one_core=True,
)
def ttcp_plus_plus(
    model: bench.Model,
    stream: bench.Stream,
    *,
    reading: Reading = "upright",
    steps: bench.Count = 10,
    copies: bench.Count = 1,
    lr: bench.NonNegative = 1e-3,
    augment: bool | None = None,
    rotations: Rotations = "random",
) -> bench.Predictions:
    """Run TTCP on a VQ autoencoder's reconstruction of each image, with a student distilled on reconstructions.

    The hyperparameters are those of `ttcp`.
    """
    return run_ttcp(model, PretextViews(stream, copies, augment, rotations), reading, steps, lr)


def run_ttcp(
    model: bench.Model, make_views: PretextViews, reading: Reading, steps: int, lr: float, reconstruct: bool = True
) -> bench.Predictions:
    """Run TTCP on the stream and task of `make_views`, and on the autoencoder's output if `reconstruct`."""
    stream, pretext = make_views.stream, make_views.pretext
    if reconstruct:
        stream.probe = lambda images: model(model.reconstruct(images))

    def evaluate_views(upright_views: Tensor, views: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoded = model.encode(views)
        pretext_logits = model.predict_rotation(encoded)
        with torch.no_grad():
            logits = model(upright_views) if reading == "upright" else model.classify(encoded)
        return (
            pretext.compute_loss(pretext_logits, labels),
            logits.softmax(1),
            pretext.is_correct(pretext_logits, labels),
        )

    def adapt_images(images: Tensor, draws: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if reconstruct:
            images = model.reconstruct(images)
        parameters = PerSampleParameters(model, [model.trunk], len(images))
        outputs = [parameters.step(evaluate_views, *make_views(images, draws, step), lr=lr) for step in range(steps)]
        votes, is_valid = (torch.cat(tensors, 1) for tensors in zip(*outputs, strict=True))
        return count_votes(votes, is_valid, fallback=parameters.predict(images).softmax(1))

    adapt_batch = map_in_chunks(adapt_images, model, make_views.count)
    for images in stream:
        probabilities, labels, valid_counts = adapt_batch(images, make_views.sample_draws(steps))
        yield bench.Prediction(safe_log(probabilities), labels, notes={"ballots": valid_counts})


def count_votes(votes: Tensor, is_valid: Tensor, fallback: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Combine each image's votes by majority. The higher mean probability breaks a tie.

    Args:
        votes: Probabilities of the shape (images, votes, classes).
        is_valid: A mask of the shape (images, votes).
        fallback: The probabilities for an image without a valid vote.

    Returns:
        Per image, the mean of the valid votes, the winning class, and the number of valid votes.
    """
    valid_counts = is_valid.sum(1, keepdim=True)
    mean = torch.where(valid_counts > 0, (votes * is_valid[..., None]).sum(1) / valid_counts.clamp(min=1), fallback)
    class_counts = torch.zeros_like(mean).scatter_add_(1, votes.argmax(2), is_valid.float())
    has_max_count = class_counts == class_counts.amax(1, keepdim=True)
    return mean, torch.where(has_max_count, mean, -1).argmax(1), valid_counts[:, 0]
