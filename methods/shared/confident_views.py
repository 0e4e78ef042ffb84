"""Select the views of an image on which a model is most confident."""

import math

from torch import Tensor

from bench.methods.shared.losses import entropy


def select_confident_views(logits: Tensor, fraction: float) -> Tensor:
    """Return the indices of the views with the lowest entropy, in order of rising entropy.

    Args:
        logits: A tensor of shape (..., views, classes).
        fraction: The share of the views to select. Their number is rounded down, to a minimum of 1.
    """
    entropies = entropy(logits.detach().flatten(0, -2)).view(logits.shape[:-1])
    return entropies.argsort(dim=-1, stable=True)[..., : max(1, int(logits.shape[-2] * fraction))]


def compute_marginal_entropy(logits: Tensor) -> Tensor:
    """Return the entropy of the mean class probabilities of the rows of `logits`.

    Unlike `losses.marginal_entropy`, it has no epsilon, because Adam scales up the gradients of improbable classes.
    """
    log_marginal = logits.log_softmax(1).logsumexp(0) - math.log(len(logits))
    return -(log_marginal.exp() * log_marginal).sum()
