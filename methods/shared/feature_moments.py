"""Means and covariances of features, and the alignment of the test features' moments with the source's."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import bench
from bench.models.model import record_layer_inputs
from bench.transforms.augment import RESIZED_CROP_DRAWS, crop_and_resize

GLOBAL_WINDOW_SIZE = 1280  # Images.


class FeatureMoments(NamedTuple):
    """The mean (groups, dim) and covariance (groups, dim, dim) of groups. A diagonal covariance is (groups, dim)."""

    mean: Tensor
    covariance: Tensor

    @property
    def ridge(self) -> Tensor:
        """The regularizer that TTAC derives from the global moments, and adds to the diagonal of every covariance."""
        return (self.covariance.max() / 30).clamp(min=1e-6)


def compute_feature_moments(
    features: Tensor, group_masks: Tensor | None = None, *, diagonal: bool = False
) -> FeatureMoments:
    """Return the mean and unbiased covariance of each group of `features`.

    Args:
        features: One row per image.
        group_masks: Of the shape (groups, images), with each image in at most one group. The default is one group.
        diagonal: Whether to compute only the variances.
    """
    group_masks = features.new_ones(1, len(features)) if group_masks is None else group_masks.float()
    counts = group_masks.sum(1, keepdim=True)
    mean = group_masks @ features / counts.clamp(min=1)
    centered = features - group_masks.T @ mean
    if diagonal:
        scatter = group_masks @ centered.square()
    else:
        scatter = torch.stack([(mask[:, None] * centered).T @ centered for mask in group_masks])
    return FeatureMoments(mean, scatter / _unsqueeze_like(counts - 1, scatter).clamp(min=1))


def _unsqueeze_like(values: Tensor, reference: Tensor) -> Tensor:
    """Reshape one value per group so that it broadcasts against `reference`."""
    return values.view(-1, *[1] * (reference.dim() - 1))


def predict_with_features(
    model: bench.Model, predict: Callable[[Tensor], Tensor], images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `predict(images)` and the features that `model.head` received during that call."""
    with record_layer_inputs([model.head]) as inputs:
        return predict(images), inputs[-1][1][: len(images)].flatten(1).float()


@torch.no_grad()
def encode_source_images(model: bench.Model, stream: bench.Stream, limit: int, *, crop: bool) -> tuple[Tensor, Tensor]:
    """Return the predicted labels and features of `limit` source images. `crop` applies contrastive training's crop."""
    label_batches, feature_batches = [], []
    for images in stream.source_images(limit):
        if crop:
            draws = torch.rand(len(images), RESIZED_CROP_DRAWS).to(images.device)
            images = crop_and_resize(images, draws, area=(0.2, 1.0), flips=stream.flips)
        logits, features = model.logits_and_features(images)
        label_batches.append(logits.argmax(1))
        feature_batches.append(features)
    return torch.cat(label_batches), torch.cat(feature_batches)


class GroupedBatch(NamedTuple):
    """A batch's features by group, padded to the largest group, and their weights in the groups' running moments."""

    features: Tensor  # (groups, rows, dim)
    weights: Tensor  # (groups, rows, 1); zero for the padding


class GaussianAlignment:
    """Running Gaussian estimates of each group's test features, and their divergence from the source's.

    Args:
        source: The source features' moments.
        ridge: The value added to the diagonal of every covariance.
        window_size: The approximate number of recent images per group that the running moments cover.
    """

    def __init__(self, source: FeatureMoments, ridge: Tensor, window_size: int = GLOBAL_WINDOW_SIZE) -> None:
        self._is_diagonal, self._window_size = source.covariance.dim() == 2, window_size
        self._ridge = ridge if self._is_diagonal else ridge * torch.eye(source.mean.shape[1], device=ridge.device)
        self._source = FeatureMoments(source.mean, source.covariance + self._ridge)
        self._solve_source = self._make_solver(self._source.covariance)
        self.target = FeatureMoments(*map(torch.zeros_like, source))
        self.counts = source.mean.new_zeros(len(source.mean))

    def update(self, features: Tensor, group_masks: Tensor | None = None) -> GroupedBatch:
        """Add a batch of `features` to the running moments. `group_masks` is as in `compute_feature_moments`."""
        if group_masks is None:
            rows, is_member = features[None], features.new_ones(1, len(features))
        else:
            is_member, indices = group_masks.float().topk(max(int(group_masks.sum(1).max()), 1))
            rows = features[indices]
        batch_counts = is_member.sum(1)
        self.counts += batch_counts
        # Without the maximum, a batch larger than the window would give the old covariance a negative weight.
        rate = 1 / torch.maximum(self.counts.clamp(1, self._window_size), batch_counts)
        weights = (rate[:, None] * is_member)[..., None]
        mean, covariance = self.target
        centered = rows.detach() - mean[:, None]
        mean_shift = (weights * centered).sum(1, keepdim=True)
        mean += mean_shift[:, 0]
        covariance *= _unsqueeze_like(1 - rate * batch_counts, covariance)
        left, right = torch.cat([weights * centered, -mean_shift], 1), torch.cat([centered, mean_shift], 1)
        if self._is_diagonal:
            covariance += (left * right).sum(1)
        else:
            covariance.baddbmm_(left.mT, right)
        return GroupedBatch(rows, weights)

    def compute_surrogate_loss(self, batch: GroupedBatch) -> Tensor:
        """Return, per group, a value with the gradient of KL(source ‖ target) + KL(target ‖ source).

        The gradient is with respect to `batch`, the result of the latest `update`. In closed form it needs one
        factorization and products with a few rows. The divergence itself, which nothing reads, and its backward pass
        under autograd would each need several products of full covariances.
        """
        rows, solve_target = batch.features.detach(), self._make_solver(self.target.covariance + self._ridge)
        mean_difference = (self.target.mean - self._source.mean)[:, None]
        offsets = solve_target(rows - self.target.mean[:, None])
        if self._is_diagonal:
            covariance_term = offsets * (self._source.covariance[:, None] + mean_difference.square())
        else:
            covariance_term = offsets @ self._source.covariance + offsets @ mean_difference.mT * mean_difference
        source_term = self._solve_source(rows - self._source.mean[:, None])
        gradients = source_term + solve_target(mean_difference - covariance_term)
        return (batch.weights * gradients * batch.features).sum((1, 2))

    def _make_solver(self, covariance: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that multiplies each group's rows by the inverse of its `covariance`."""
        if self._is_diagonal:
            return lambda rows: rows / covariance[:, None]
        factor, error_codes = torch.linalg.cholesky_ex(covariance)
        solve = partial(torch.linalg.solve_triangular, left=False)
        # Rounding can make a covariance that is far larger than the ridge indefinite. Its group gets no gradient.
        return lambda rows: solve(factor, solve(factor.mT, rows, upper=True), upper=False).where(
            _unsqueeze_like(error_codes, rows) == 0, 0
        )
