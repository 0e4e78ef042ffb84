"""OnZeta: online zero-shot transfer (Qian and Hu 2024)."""

from typing import Annotated

import torch
from torch import Tensor

import bench
from bench.api.parameters import Range
from bench.methods.shared.losses import TINY, safe_log


@bench.method(
    "onzeta",
    needs=["text"],
    paper="Qian and Hu 2024",
    defaults={"fine-grained": {"proxy_weight": 0.4}, "caltech101": {"balance": 0.0}},
)
def onzeta(
    model: bench.Model,
    stream: bench.Stream,
    *,
    proxy_weight: Annotated[bench.Fraction, bench.Candidates(0.2, 0.4, 0.6, 0.8, 1)] = 0.8,
    proxy_lr: bench.NonNegative = 0.5,
    temperature: Annotated[float, Range(0.001)] = 0.04,
    balance: Annotated[bench.Fraction, bench.Candidates(0, 0.4, 0.6, 0.8, 1)] = 1.0,
    balance_lr: bench.NonNegative = 20.0,
) -> bench.Predictions:
    """Balance the zero-shot predictions over the classes, and learn class proxies in the image feature space from them.

    Args:
        proxy_weight: The weight of the proxies' prediction at the end of the stream. It starts near 0.
        proxy_lr: The learning rate of the proxies at the first image. It decays with the square root of the count.
        temperature: The softmax temperature of the proxies' prediction.
        balance: The minimum share of the predictions that each class should receive, as a fraction of 1 / classes.
        balance_lr: The learning rate of the class biases at the first image. It decays like `proxy_lr`.
    """
    proxies = model.requires_grad_(False).text.class_features.clone()
    biases, image_count = proxies.new_zeros(len(proxies)), proxies.new_zeros((), dtype=torch.long)
    total_count = stream.size * (stream.epochs + 1)

    def mix_predictions(text_probabilities: Tensor, proxy_probabilities: Tensor, counts: Tensor) -> Tensor:
        weights = proxy_weight * (counts / total_count).clamp(max=1).sqrt()
        return safe_log(text_probabilities.lerp(proxy_probabilities, weights))

    @bench.graphed
    def step(features: Tensor) -> Tensor:
        counts = image_count + torch.arange(1, len(features) + 1, device=features.device)
        image_count.add_(len(features))
        text_rows, proxy_rows = [], []
        for feature, logits, decay in zip(features, model.classify_features(features), counts**-0.5, strict=True):
            text_rows.append((logits + biases).softmax(0))
            proxy_rows.append((proxies @ feature / temperature).softmax(0))
            biases.addcmul_(text_rows[-1] - balance / len(biases), decay, value=-balance_lr).relu_()
            proxies.addr_(decay * (text_rows[-1] - proxy_rows[-1]), feature, alpha=proxy_lr / temperature)
            proxies.div_(proxies.norm(dim=1, keepdim=True).clamp(min=TINY))
        return mix_predictions(torch.stack(text_rows), torch.stack(proxy_rows), counts[:, None])

    def probe(images: Tensor) -> Tensor:
        features = model.features(images)
        text_probabilities = (model.classify_features(features) + biases).softmax(1)
        return mix_predictions(text_probabilities, (features @ proxies.T / temperature).softmax(1), image_count)

    stream.probe = probe
    for _ in stream:
        yield step(stream.view_features(1)[:, 0])
