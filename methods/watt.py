"""WATT: weight average test-time adaptation, in its sequential variant (Osowiechi et al. 2024)."""

import torch
from torch import Tensor

import bench
from bench.methods.shared.transductive import TransductiveTrainer
from bench.utils.torch_internals import foreach_add_, foreach_copy_

# The order affects the result. The first two templates have no final period in the authors' configuration.
TEMPLATES = (
    "a photo of a {}",
    "itap of a {}",
    "a bad photo of the {}.",
    "a origami {}.",
    "a photo of the large {}.",
    "a {} in a video game.",
    "art of the {}.",
    "a photo of the small {}.",
)


@bench.method(
    "watt",
    needs=["text", "norm"],
    paper="Osowiechi et al. 2024",
    batch_size=128,
    min_batch_size=2,
    defaults={"cifar10": {"lr": 1e-3}, "cifar100": {"lr": 1e-3}},
)
def watt(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.NonNegative = 1e-4,
    steps: bench.Count = 2,
    rounds: bench.Count = 5,
) -> bench.Predictions:
    """Adapt the image tower to each batch with one prompt template after another, and average the weights.

    Args:
        lr: Adam's learning rate.
        steps: The number of steps per template.
        rounds: The number of passes over the eight templates. Each ends by averaging the weights after each template.
    """
    template_features = [model.text.encode_classes((template,)) for template in TEMPLATES]
    classifier = model.text.logit_scale * model.text.encode_classes(TEMPLATES).T
    trainer = TransductiveTrainer(model, lr)

    @bench.graphed
    def step(images: Tensor, class_features: Tensor) -> None:
        features = model.features(images)
        trainer.step(features, class_features[(features @ class_features.T).argmax(1)])

    @torch.no_grad()
    def classify(images: Tensor) -> Tensor:
        return model.features(images) @ classifier

    stream.probe = classify
    for images in stream:
        for _ in range(rounds):
            mean_parameters = [torch.zeros_like(parameter) for parameter in trainer.parameters]
            for class_features in template_features:
                for _ in range(steps):
                    step(images, class_features)
                with torch.no_grad():
                    foreach_add_(mean_parameters, trainer.parameters, alpha=1 / len(TEMPLATES))
            with torch.no_grad():
                foreach_copy_(trainer.parameters, mean_parameters)
        logits = classify(images)
        trainer.reset()
        yield logits
