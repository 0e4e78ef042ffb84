"""TPS: Test-time Prototype Shifting (Sui et al. 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.confident_views import compute_marginal_entropy, select_confident_views
from bench.optimizers import descend


@bench.method(
    "tps",
    needs=["text"],
    state="episodic",
    paper="Sui et al. 2025",
    batch_size=8,
    defaults={"fine-grained": {"augmix": True, "lr": 1e-3}},
)
def tps(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: bench.Count = 64,
    augmix: bool = False,
    fraction: bench.Fraction = 0.1,
    lr: bench.NonNegative = 5e-3,
    steps: bench.Count = 1,
) -> bench.Predictions:
    """Shift each class's text feature for each image, to minimize the entropy of its confident views' mean prediction.

    Args:
        views: The number of views per image, including the image itself.
        augmix: Whether the views are transformed by AugMix.
        fraction: The share of the views, those with the lowest entropy, that enter the loss.
        lr: The learning rate of AdamW.
        steps: The number of steps per image.
    """
    text = model.text

    def classify(features: Tensor, shifts: Tensor) -> Tensor:
        return text.logit_scale * features @ F.normalize(text.class_features + shifts).T

    def adapt_image(features: Tensor) -> Tensor:
        shifts = torch.zeros_like(text.class_features, requires_grad=True)
        optimizer = torch.optim.AdamW([shifts], lr)
        for _ in range(steps):
            logits = classify(features, shifts)
            descend(optimizer, compute_marginal_entropy(logits[select_confident_views(logits, fraction)]))
        return classify(features[0], shifts.detach())

    for _ in stream:
        yield torch.stack([*map(adapt_image, stream.view_features(views, augmix))])
