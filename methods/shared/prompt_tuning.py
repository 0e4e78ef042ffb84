"""Test-time prompt tuning, which TPT and C-TPT share."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.confident_views import compute_marginal_entropy, select_confident_views


def tune_prompts(
    model: bench.Model,
    stream: bench.Stream,
    *,
    views: int,
    augmix: bool,
    fraction: float,
    lr: float,
    steps: int,
    penalize: Callable[[Tensor], Tensor] | None = None,
) -> bench.Predictions:
    """For each image, tune the embeddings of the words before the class name, and classify the first view.

    `penalize` maps the unit class features to a term that is added to the loss. The other arguments are TPT's.
    """
    text = model.text
    prompts, initial_context = text.tokenize(text.fill_template(text.templates[0])), text.embed_context()
    # Every image starts from the same prompts, so their forward pass runs once, and its graph is kept.
    initial_features = F.normalize(text(prompts, initial_context.requires_grad_()))

    def adapt_image(features: Tensor) -> Tensor:
        scaled_features = text.logit_scale * features
        selected_features = scaled_features[select_confident_views(scaled_features @ initial_features.T, fraction)]
        context = initial_context.detach().clone().requires_grad_()
        optimizer = torch.optim.AdamW([context], lr)
        class_features, graph_input = initial_features, initial_context
        for step in range(steps):
            loss = compute_marginal_entropy(selected_features @ class_features.T)
            if penalize:
                loss = loss + penalize(class_features)
            (context.grad,) = torch.autograd.grad(loss, graph_input, retain_graph=step == 0)
            optimizer.step()
            with torch.set_grad_enabled(step < steps - 1):
                class_features, graph_input = F.normalize(text(prompts, context)), context
        return class_features @ scaled_features[0]

    for _ in stream:
        yield torch.stack([*map(adapt_image, stream.view_features(views, augmix))])
