"""ZERO: a vote of the most confident views (Farina et al. 2024)."""

import math
from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.confident_views import select_confident_views
from bench.methods.shared.losses import safe_log
from bench.methods.shared.view_logits import classify_views


@bench.method("zero", needs=["text"], state="none", paper="Farina et al. 2024")
def zero(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: bench.Count = 64,
    fraction: Annotated[bench.Fraction, bench.Candidates(0.1, 0.2, 0.3, 0.5)] = 0.3,
) -> bench.Predictions:
    """Predict the class that most of an image's low-entropy views vote for.

    Args:
        views: The number of views, including the image itself.
        fraction: The fraction of the views, by lowest entropy, that vote.
    """
    model.requires_grad_(False)
    for _ in stream:
        logits = classify_views(model, stream.view_features(views))
        voter_count = select_confident_views(logits, fraction).shape[1]
        logits = logits.take_along_dim(select_confident_views(logits, 1)[..., None], 1)
        vote_counts = F.one_hot(logits[:, :voter_count].argmax(2), stream.classes).sum(1)
        # If every view votes, the least confident one also breaks ties.
        labels = _break_ties(vote_counts == vote_counts.amax(1, keepdim=True), logits[:, min(voter_count, views - 1) :])
        yield bench.Prediction(safe_log(vote_counts / voter_count), labels)


def _break_ties(is_tied: Tensor, view_logits: Tensor) -> Tensor:
    """Return the first view's label that `is_tied` selects, or else the tied class that the first view ranks highest.

    Args:
        is_tied: A mask of the classes with the most votes, of shape (images, classes).
        view_logits: The logits of the views that did not vote, of shape (images, views, classes).
    """
    fallback_labels = view_logits[:, :1].masked_fill(~is_tied[:, None], -math.inf).argmax(2)
    candidates = torch.cat([view_logits.argmax(2), fallback_labels], 1)
    return candidates.gather(1, is_tied.gather(1, candidates).int().argmax(1, keepdim=True))[:, 0]
