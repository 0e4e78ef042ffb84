"""BATCLIP: bimodal online test-time adaptation for CLIP (Maharana et al. 2025)."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import bench
from bench.api.learning_rates import LearningRate
from bench.methods.shared.losses import entropy
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.optimizers import descend, make_optimizer


@bench.method(
    "batclip",
    needs=["text", "norm"],
    paper="Maharana et al. 2025",
    batch_size=64,
    defaults={
        "cifar10": {"lr": 1e-3, "batch_size": 200},
        "cifar100": {"optimizer": "adam", "batch_size": 200},
    },
)
def batclip(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: LearningRate = 5e-4,
    optimizer: Literal["adamw", "adam"] = "adamw",
    weight_decay: bench.NonNegative = 0.01,
) -> bench.Predictions:
    """Train both towers' normalization layers to lower entropy, align class means with the text, and separate them.

    Args:
        lr: The learning rate.
        optimizer: The optimizer. "adam" adds the weight decay to the gradient, and "adamw" decouples it.
        weight_decay: The coefficient of the weight decay.
    """
    use_batch_statistics(model)
    text = model.text
    parameters = train_only_norms(model.network) + train_only_norms(text)
    norm_optimizer = make_optimizer(optimizer, parameters, lr, weight_decay)
    prompt_sets = [text.tokenize(text.fill_template(template)) for template in text.templates]

    def encode_classes() -> Tensor:
        if len(prompt_sets) == 1:
            return F.normalize(text(prompt_sets[0]))
        # Recompute each template's activations in the backward pass, so that memory does not grow with the ensemble.
        outputs = [checkpoint(text, prompts, use_reentrant=False, preserve_rng_state=False) for prompts in prompt_sets]
        return F.normalize(F.normalize(torch.stack(outputs), dim=2).mean(0))

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        embeddings, class_features = model.embed_images(images), encode_classes()
        logits = text.logit_scale * F.normalize(embeddings) @ class_features.T
        descend(
            norm_optimizer, entropy(logits).mean() - _score_class_means(embeddings, class_features, logits.argmax(1))
        )
        return logits

    stream.probe = lambda images: text.logit_scale * model.features(images) @ encode_classes().T
    for images in stream:
        yield step(images)


def _score_class_means(embeddings: Tensor, class_features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean projection of the class means on their text features, plus the sum of their cosine distances.

    Both terms cover the classes that occur in `labels`. The means are those of the unnormalized `embeddings`.
    """
    memberships = (torch.arange(len(class_features), device=labels.device)[:, None] == labels).to(embeddings)
    counts = memberships.sum(1, keepdim=True)
    means, present_count = memberships @ embeddings / counts.clamp(min=1), counts.count_nonzero()
    # An absent class has a zero mean, and the sum of all pairwise cosines is the squared norm of the unit means' sum.
    distance_sum = present_count.square() - F.normalize(means).sum(0).square().sum()
    return (means * class_features).sum() / present_count + distance_sum
