"""DMN: Dual Memory Networks, in their zero-shot setting, which has only the dynamic memory (Zhang et al. 2024)."""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.class_cache import CacheHistory, ClassCache
from bench.methods.shared.losses import TINY, safe_log
from bench.methods.shared.view_logits import classify_views, select_confident_features


@bench.method("dmn", needs=["text"], paper="Zhang et al. 2024", defaults={"fine-grained": {"augmix": True}})
def dmn(
    model: bench.Model,
    stream: bench.Stream,
    *,
    alpha: Annotated[bench.NonNegative, bench.Candidates(0.01, 0.03, 0.1, 0.3, 1, 3, 10)] = 1.0,
    beta: bench.NonNegative = 5.5,
    capacity: bench.Count = 50,
    views: bench.Count = 64,
    fraction: bench.Fraction = 0.1,
    augmix: bool = False,
) -> bench.Predictions:
    """Average the zero-shot prediction with that of a classifier which each image reads from a memory of test features.

    Args:
        alpha: The weight of the memory's probabilities. The zero-shot probabilities have the weight 1.
        beta: How quickly a stored feature's weight decays with its cosine distance.
        capacity: The number of stored features per class.
        views: The number of views, including the image itself.
        fraction: The fraction of the views, by lowest entropy, whose mean prediction gives the label and the entropy.
        augmix: Whether AugMix is applied to the views.
    """
    class_features = model.requires_grad_(False).text.class_features
    memory = ClassCache(capacity, class_features.shape[1], class_features.device)

    def classify(features: Tensor, history: CacheHistory) -> Tensor:
        memory_logits = model.text.logit_scale * _read_memory(features, history, class_features, beta)
        probabilities = model.classify_features(features).softmax(1) + alpha * memory_logits.softmax(1)
        return safe_log(probabilities / (1 + alpha))

    stream.probe = lambda images: classify(model.features(images), memory.contents)
    for _ in stream:
        view_features = stream.view_features(views, augmix)
        confident_logits = classify_views(model, select_confident_features(model, view_features, fraction))
        features, probabilities = view_features[:, 0], confident_logits.softmax(2).mean(1)
        entropies = torch.special.entr(probabilities).sum(1)
        yield classify(features, memory.insert(features, probabilities.argmax(1), entropies))


def _read_memory(features: Tensor, history: CacheHistory, class_features: Tensor, beta: float) -> Tensor:
    """Return each image's cosine similarity to the affinity-weighted sum of each class's entries and text feature."""
    similarities = features @ class_features.T
    if not len(history.labels):
        return similarities
    # Arrange the entries in one row per occupied class. The padding repeats other entries, and is masked.
    sorted_labels, order = history.labels.sort(stable=True)
    classes, counts = sorted_labels.unique_consecutive(return_counts=True)
    slots = torch.arange(int(counts.max()), device=features.device)
    indices = order[((counts.cumsum(0) - counts)[:, None] + slots).clamp(max=len(order) - 1)]
    is_present = F.pad(history.is_present[:, indices] & (slots < counts[:, None]), (0, 1), value=True)
    keys = torch.cat([history.entries[indices], class_features[classes, None]], 1)

    # The sum is normalized, so a softmax may replace the affinities. It cannot underflow at a large beta.
    weights = (beta * torch.einsum("id,csd->ics", features, keys)).masked_fill(~is_present, -torch.inf).softmax(2)
    sums = weights.transpose(0, 1) @ keys
    similarities[:, classes] = (torch.linalg.vecdot(sums, features) / sums.norm(dim=2).clamp(min=TINY)).T
    return similarities
