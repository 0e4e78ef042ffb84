"""SHOT: Source HypOthesis Transfer (Liang et al. 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.feature_moments import predict_with_features
from bench.methods.shared.losses import entropy, marginal_entropy
from bench.methods.shared.modes import Statistics, start_training, train_only_encoder
from bench.methods.shared.schedules import Schedule, compute_decay, is_adapting
from bench.methods.shared.views import WEAK_VIEW_DRAWS, make_weak_view
from bench.optimizers import descend, make_optimizer, set_lr

WEIGHT_DECAY = 1e-3


@bench.method(
    "shot",
    needs=["features"],
    paper="Liang et al. 2020",
    batch_size=64,
    defaults={"visda": {"lr": 1e-4}, "multi-pass": {"schedule": "poly"}, "large multi-pass": {"crop": True}},
)
def shot(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    schedule: Schedule = "constant",
    label_weight: bench.NonNegative = 0.3,
    crop: bool = False,
    statistics: Statistics = "running",
) -> bench.Predictions:
    """Freeze the classifier, and train the encoder by information maximization and on clustered pseudo-labels.

    Args:
        lr: The learning rate, for Nesterov SGD.
        schedule: The decay of the learning rate.
        label_weight: The weight of the cross-entropy on the pseudo-labels.
        crop: Whether to train on random crops and flips.
        statistics: The BatchNorm statistics used for predictions outside a training step.
    """
    stream.probe = predict = start_training(model, statistics)
    optimizer = make_optimizer("nesterov", train_only_encoder(model), lr, WEIGHT_DECAY)

    @bench.graphed
    def step(images: Tensor, labels: Tensor | None = None) -> Tensor:
        logits, features = model.logits_and_features(images)
        if not stream.epochs:
            labels = compute_cluster_labels(logits, features)
        loss = entropy(logits).mean() - marginal_entropy(logits)
        descend(optimizer, loss if labels is None else loss + label_weight * F.cross_entropy(logits, labels))
        return logits

    # One of the authors' epochs takes two passes: the first clusters all images, and the second trains on the labels.
    cluster_passes = range(stream.epochs - 2, -1, -2)
    batch_outputs: list[tuple[Tensor, ...]] = []
    update_count, labels = 0, None
    for images in stream:
        if not is_adapting(stream):
            yield predict(images)
        elif stream.epoch in cluster_passes:
            batch_outputs.append((stream.ids, *predict_with_features(model, predict, images)))
            yield batch_outputs[-1][1]
        else:
            if batch_outputs:
                ids, logits, features = map(torch.cat, zip(*batch_outputs, strict=True))
                labels, batch_outputs = compute_cluster_labels(logits, features)[ids.argsort()], []
            if crop:
                images = make_weak_view(images, stream.draws(WEAK_VIEW_DRAWS), "crop", stream.flips)
            update_count += 1
            set_lr(optimizer, lr * compute_decay(schedule, stream, update_count, stream.epochs - len(cluster_passes)))
            yield step(images) if labels is None else step(images, labels[stream.ids])


@torch.no_grad()
def compute_cluster_labels(logits: Tensor, features: Tensor) -> Tensor:
    """Label each image with its nearest class centroid by cosine similarity, in two rounds.

    The first round weights the centroids by the predicted probabilities, and the second by the first round's labels.
    """
    embeddings = F.normalize(F.pad(features, (0, 1), value=1), dim=1)
    classes = torch.arange(logits.shape[1], device=logits.device)
    weights = logits.softmax(1)
    for _ in range(2):
        is_present = (weights.argmax(1, keepdim=True) == classes).any(0)
        centroids = F.normalize(weights.T @ embeddings, dim=1)
        labels = torch.where(is_present, embeddings @ centroids.T, -torch.inf).argmax(1)
        weights = (labels[:, None] == classes).float()
    return labels
