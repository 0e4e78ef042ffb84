"""TTT++: contrastive test-time training with feature alignment (Liu et al. 2021)."""

from functools import partial

import torch
from torch import Tensor

import bench
from bench.methods.shared.feature_moments import FeatureMoments, compute_feature_moments, encode_source_images
from bench.methods.shared.modes import Statistics, start_training, train_only_encoder
from bench.methods.shared.queue import Queue
from bench.methods.shared.schedules import clamp_warmup, is_adapting
from bench.optimizers import make_optimizer
from bench.transforms.strong_views import STRONG_VIEW_DRAWS, make_strong_view, simclr_loss

TEMPERATURE = 0.5
CONTRASTIVE_WEIGHT = TEMPERATURE / 0.07  # As in the released code.
MIN_SOURCE_IMAGES = 4  # Two subsets to compare, each large enough for a covariance.


# The authors' rates for CIFAR suit their ResNet-50 and collapse a ResNet-20, so only the paper's preset uses them.
@bench.method(
    "ttt++",
    needs=["features", "projection", "source-images"],
    recipe="contrastive",
    paper="Liu et al. 2021",
    batch_size=256,
    defaults={
        "mnist-demo": {"batch_size": 50, "queue": 250},
        "cifar100": {"lr": 1e-5, "feature_weight": 5.0, "projection_weight": 20.0, "queue": 2048},
        "large": {"lr": 1e-4, "batch_size": 128},
    },
)
def ttt_plus_plus(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    feature_weight: bench.NonNegative = 0.05,
    projection_weight: bench.NonNegative = 0.2,
    queue: bench.Count = 1536,
    warmup: bench.Whole = 2,
    source_images: bench.Count = 50_000,
    statistics: Statistics = "running",
) -> bench.Predictions:
    """Continue the contrastive task from training, and align the features' mean and covariance with the source's.

    Args:
        lr: The learning rate of SGD on the encoder.
        feature_weight: The weight of the alignment loss on the encoder's features.
        projection_weight: The weight of the alignment loss on the projection head's outputs.
        queue: The number of recent features from which the test moments are estimated.
        warmup: The number of initial passes that only update the BatchNorm statistics, under the multi-pass protocol.
            The alignment starts one pass after them.
        source_images: The maximum number of source images from which the source moments are computed.
        statistics: The BatchNorm statistics used for predictions.
    """
    projection = model.projection
    assert projection is not None
    optimizer = make_optimizer("sgd", train_only_encoder(model), lr)
    _, source_features = encode_source_images(model, stream, source_images, crop=True)
    feature_alignment = _MomentAlignment(source_features, queue, stream.batch_size)
    projection_alignment = _MomentAlignment(projection(source_features), queue, stream.batch_size)
    del source_features
    stream.probe = predict = start_training(model, statistics)
    projection.eval()

    def compute_contrastive_loss(images: Tensor, draws: Tensor) -> Tensor:
        views = [make_strong_view(images, view_draws, flips=stream.flips, blur=False) for view_draws in draws.unbind(1)]
        first, second = projection(model.features(torch.cat(views))).chunk(2)
        return CONTRASTIVE_WEIGHT * simclr_loss(first, second, TEMPERATURE)

    def update_encoder(images: Tensor, draws: Tensor, *, align: bool) -> Tensor:
        optimizer.zero_grad()
        loss = compute_contrastive_loss(images, draws)
        loss.backward()
        if align:
            features = model.features(images)
            feature_loss = feature_weight * feature_alignment.compute_loss(features)
            (feature_loss + projection_weight * projection_alignment.compute_loss(projection(features))).backward()
            if statistics == "running":  # As in the released code, the original images update them twice.
                with torch.no_grad():
                    model(images)
        optimizer.step()
        return loss

    updates = {align: bench.graphed(partial(update_encoder, align=align)) for align in (False, True)}
    for images in stream:
        if stream.epoch < clamp_warmup(stream, warmup):
            with torch.no_grad():
                compute_contrastive_loss(images, stream.draws(2, STRONG_VIEW_DRAWS))
        elif is_adapting(stream):
            updates[stream.epoch >= clamp_warmup(stream, warmup + 1)](images, stream.draws(2, STRONG_VIEW_DRAWS))
        yield predict(images) if stream.scored else images.new_zeros(len(images), stream.classes)


class _MomentAlignment:
    """The distance of the recent features' moments from the source's, relative to that between two source subsets."""

    def __init__(self, source_features: Tensor, queue_length: int, batch_size: int) -> None:
        if (source_count := len(source_features)) < MIN_SOURCE_IMAGES:
            raise bench.BenchError(
                f"ttt++ needs at least {MIN_SOURCE_IMAGES} source images, but got {source_count}. "
                "Increase ttt++.source_images, or use a larger training split."
            )
        subset_size = min(max(queue_length, batch_size, 2), source_count // 2)
        subsets = source_features.split(subset_size)[: source_count // subset_size]
        reference = compute_feature_moments(subsets[0])
        distances = [_compute_distances(reference, compute_feature_moments(subset)) for subset in subsets[1:]]
        self._scales = torch.stack(distances).mean(0)
        self._source_moments = compute_feature_moments(source_features)
        self._queue = Queue(max(queue_length - batch_size, 1), source_features.device)

    def compute_loss(self, features: Tensor) -> Tensor:
        # As in the released code, the queue is used only once it is full, and then it also contains this batch.
        mask = torch.cat([features.new_ones(len(features)), self._queue.is_filled.all().expand(self._queue.length)])
        self._queue.add(features)
        moments = compute_feature_moments(torch.cat([features, self._queue.rows]), mask[None])
        mean_loss, covariance_loss = _compute_distances(self._source_moments, moments) / self._scales.clamp(min=1e-20)
        return mean_loss / 2 + covariance_loss


def _compute_distances(first: FeatureMoments, second: FeatureMoments) -> Tensor:
    """Return the mean squared differences of the means and of the covariances."""
    return torch.stack([(left - right).square().mean() for left, right in zip(first, second, strict=True)])
