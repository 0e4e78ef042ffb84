"""VTE: vision and text space ensembling (Döbler et al. 2024)."""

from typing import Annotated, Literal

import bench
from bench.methods.shared.confident_views import select_confident_views
from bench.models.clip.templates import load_templates


@bench.method(
    "vte", needs=["text"], state="none", paper="Döbler et al. 2024", defaults={"fine-grained": {"augmix": True}}
)
def vte(
    model: bench.Model,
    stream: bench.Stream,
    *,
    templates: Literal["ensemble", "ensemble7", "model"] = "ensemble",
    views: bench.Count = 64,
    fraction: Annotated[bench.Fraction, bench.Candidates(0.05, 0.1, 0.2, 0.3)] = 0.1,
    augmix: bool = False,
) -> bench.Predictions:
    """Classify the mean feature of an image's low-entropy views with an ensemble of prompt templates.

    Args:
        templates: OpenAI's 80 templates ("ensemble"), its 7 ("ensemble7"), or the model's own ("model").
        views: The number of views, including the image itself.
        fraction: The fraction of the views, by lowest entropy, that is averaged.
        augmix: Whether AugMix is applied to the views.
    """
    text = model.requires_grad_(False).text
    class_features = text.class_features if templates == "model" else text.encode_classes(load_templates(templates))
    classifier = text.logit_scale * class_features.T
    stream.probe = lambda images: model.features(images) @ classifier
    for _ in stream:
        logits = stream.view_features(views, augmix) @ classifier
        yield logits.take_along_dim(select_confident_views(logits, fraction)[..., None], 1).mean(1)
