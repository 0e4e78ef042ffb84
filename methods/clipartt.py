"""CLIPArTT: adaptation of CLIP with prompts that name several classes (Vargas Hakim et al. 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.transductive import TransductiveTrainer


@bench.method("clipartt", needs=["text", "norm"], paper="Vargas Hakim et al. 2025", batch_size=128, min_batch_size=2)
def clipartt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.NonNegative = 1e-3,
    steps: bench.Count = 10,
    top_classes: bench.Count = 3,
) -> bench.Predictions:
    """Adapt the image tower to each batch, toward prompts that name each image's most probable classes.

    Args:
        lr: Adam's learning rate.
        steps: The number of steps per batch.
        top_classes: The number of class names in an image's prompt.
    """
    trainer = TransductiveTrainer(model, lr)
    for images in stream:
        features_by_prompt: dict[str, Tensor] = {}
        for _ in range(steps):
            features = model.features(images)
            labels = model.classify_features(features).topk(min(top_classes, stream.classes)).indices
            trainer.step(features, _encode_top_classes(model, labels, features_by_prompt))
        with torch.no_grad():
            logits = model(images)
        trainer.reset()
        yield logits


@torch.no_grad()
def _encode_top_classes(model: bench.Model, labels: Tensor, features_by_prompt: dict[str, Tensor]) -> Tensor:
    """Return the unit feature of one prompt per row of `labels`. New prompts are added to `features_by_prompt`."""
    text = model.text
    prompts = ["a photo of a " + " or ".join(text.class_names[label] for label in row) for row in labels.tolist()]
    if new_prompts := sorted(set(prompts) - features_by_prompt.keys()):
        features_by_prompt.update(zip(new_prompts, F.normalize(text(text.tokenize(new_prompts))), strict=True))
    return torch.stack([features_by_prompt[prompt] for prompt in prompts])
