"""Compare feature moments, queues and schedules with direct reference implementations."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, kl_divergence

from bench.methods.shared.feature_moments import GaussianAlignment, compute_feature_moments
from bench.methods.shared.queue import FeatureBank
from bench.methods.shared.schedules import compute_lr_factor
from bench.methods.shot import compute_cluster_labels

CPU = torch.device("cpu")


def sample_normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("diagonal", [False, True])
def test_moments_are_computed_per_group(diagonal):
    features, labels = sample_normal(0, 40, 5) + 3, torch.arange(40) % 3
    mean, covariance = compute_feature_moments(features, torch.arange(4)[:, None] == labels, diagonal=diagonal)
    for group in range(3):
        group_features = features[labels == group]
        torch.testing.assert_close(mean[group], group_features.mean(0))
        torch.testing.assert_close(covariance[group], group_features.var(0) if diagonal else group_features.T.cov())
    assert not mean[3].any() and not covariance[3].any()


@given(st.lists(st.integers(1, 30), min_size=1, max_size=5))
def test_running_moments_are_exact_until_the_window_is_full(sizes):
    source, features = compute_feature_moments(sample_normal(0, 20, 4)), sample_normal(1, sum(sizes), 4) + 1
    alignment = GaussianAlignment(source, source.ridge)
    for batch in features.split(sizes):
        alignment.update(batch)
    mean, covariance = alignment.target
    torch.testing.assert_close(mean[0], features.mean(0))
    torch.testing.assert_close(covariance[0], features.T.cov(correction=0), atol=1e-4, rtol=0)


def test_batch_larger_than_the_window_replaces_the_covariance():
    source = compute_feature_moments(sample_normal(0, 20, 4))
    alignment, batch = GaussianAlignment(source, source.ridge, window_size=8), sample_normal(2, 30, 4)
    alignment.update(10 * sample_normal(1, 30, 4))
    alignment.update(batch)
    torch.testing.assert_close(alignment.target.covariance[0], batch.T.cov(correction=0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("diagonal", [False, True])
def test_surrogate_gradient_matches_torch_distributions(diagonal):
    """Use two batches with unequal class sizes, one absent class, and one image without a class."""
    source = compute_feature_moments(
        sample_normal(0, 60, 6), torch.arange(3)[:, None] == torch.arange(60) % 3, diagonal=diagonal
    )
    alignment, ridge = GaussianAlignment(source, torch.tensor(0.1)), 0.1 * torch.eye(6)
    first_batch, second_batch = sample_normal(1, 9, 6), (2 * sample_normal(2, 9, 6) + 1).requires_grad_()
    group_masks = torch.arange(3)[:, None] == torch.tensor([0, 1, 0, 0, -1, 1, 0, 0, 1])
    alignment.update(first_batch, group_masks)
    actual, expected = alignment.compute_surrogate_loss(alignment.update(second_batch, group_masks)).sum(), 0
    for group in 0, 1:
        group_features = torch.cat([first_batch[group_masks[group]], second_batch[group_masks[group]]])
        covariances = (
            source.covariance[group],
            group_features.var(0, correction=0) if diagonal else group_features.T.cov(correction=0),
        )
        first, second = (
            MultivariateNormal(mean, (covariance.diag() if diagonal else covariance) + ridge)
            for mean, covariance in zip((source.mean[group], group_features.mean(0)), covariances, strict=True)
        )
        expected += kl_divergence(first, second) + kl_divergence(second, first)
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, second_batch) for loss in (actual, expected)), atol=1e-3, rtol=1e-4
    )


def test_indefinite_covariance_gives_a_finite_gradient():
    source, features = (
        compute_feature_moments(sample_normal(0, 50, 30)),
        (1e6 * sample_normal(1, 3, 30)).requires_grad_(),
    )
    alignment = GaussianAlignment(source, source.ridge)
    assert (
        torch.autograd.grad(alignment.compute_surrogate_loss(alignment.update(features))[0], features)[0]
        .isfinite()
        .all()
    )


def test_empty_slots_are_not_neighbors():
    bank = FeatureBank(8, CPU)
    bank.add_features(torch.tensor([[1.0, 0], [0, 5]]), torch.tensor([[0.8, 0.2], [0.4, 0.6]]))
    query = torch.tensor([[-1.0, -3]])  # nearer to an empty slot than to either entry
    torch.testing.assert_close(bank.average_neighbors(query, 1), torch.tensor([[0.8, 0.2]]))
    torch.testing.assert_close(bank.average_neighbors(query, 5), torch.tensor([[0.6, 0.4]]))


def test_clustering_corrects_an_uncertain_label_and_skips_absent_classes():
    features = torch.tensor([[9.0, 0], [8, 1], [9, 1], [0, 9], [1, 8]])
    logits = torch.tensor([[3.0, 0, 2], [3, 0, 2], [0, 0.1, 0], [0, 3, 0], [0, 3, 0]])
    assert compute_cluster_labels(logits, features).tolist() == [0, 0, 0, 1, 1]


class FakeStream(SimpleNamespace):
    def __len__(self):
        return 10 * (self.epochs + 1)


@pytest.mark.parametrize(("epochs", "warmup", "first", "last"), [(0, 0, 0, 10), (4, 0, 0, 40), (4, 1, 10, 40)])
def test_schedule_spans_the_adapting_passes(epochs, warmup, first, last):
    stream = FakeStream(epochs=epochs)
    cosine = [compute_lr_factor("cosine", stream, step, warmup) for step in (first, (first + last) // 2, last)]
    assert cosine == pytest.approx([1, 0.5, 0])
    assert compute_lr_factor("poly", stream, last, warmup) == pytest.approx(11**-0.75)
