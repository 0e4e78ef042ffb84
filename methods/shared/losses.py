"""Losses on logits, whose class dimension is 1. A `target` holds probabilities.

Each loss returns one value per image (per pixel in segmentation), except `marginal_entropy`, which is a scalar.
"""

from torch import Tensor

TINY = 1e-8


def entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the softmax of `logits`, in nats."""
    log_probabilities = logits.log_softmax(1)
    return -(log_probabilities.exp() * log_probabilities).sum(1)


def safe_log(probabilities: Tensor) -> Tensor:
    """Return the logarithm of `probabilities`, clamped below at `TINY`."""
    return probabilities.clamp(min=TINY).log()


def marginal_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the batch's mean class probabilities."""
    marginal = logits.softmax(1).movedim(1, 0).flatten(1).mean(1)
    return -(marginal * (marginal + TINY).log()).sum()


def soft_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Return -sum(target × log softmax(logits))."""
    return -(target * logits.log_softmax(1)).sum(1)


def flipped_cross_entropy(target: Tensor, logits: Tensor) -> Tensor:
    """Return -sum(softmax(logits) × log target): the cross-entropy with its arguments swapped."""
    return -(logits.softmax(1) * safe_log(target)).sum(1)


def symmetric_cross_entropy(teacher_logits: Tensor, logits: Tensor) -> Tensor:
    """Return the mean of the cross-entropies in both directions. Gradients flow to both arguments."""
    forward_loss = soft_cross_entropy(teacher_logits.softmax(1), logits)
    return (forward_loss + soft_cross_entropy(logits.softmax(1), teacher_logits)) / 2


def kl_divergence(target: Tensor, logits: Tensor) -> Tensor:
    """Return KL(target ‖ softmax(logits))."""
    return (target * (safe_log(target) - logits.log_softmax(1))).sum(1)
