"""Mint: maximizing the inter-class variance of CLIP's image features (Bao et al. 2025)."""

import torch
import torch.nn.functional as F
from torch import Tensor

import bench
from bench.methods.shared.conditional import assign_vector, flatten_tensors
from bench.methods.shared.norms import train_only_norms

ADAM_EPSILON = 1e-8


@bench.method(
    "mint",
    needs=["text", "norm"],
    paper="Bao et al. 2025",
    batch_size=20,
    defaults={"imagenet": {"lr": 0.015}},
)
def mint(
    model: bench.Model, stream: bench.Stream, *, lr: bench.NonNegative = 0.007, prior: bench.Count = 10000
) -> bench.Predictions:
    """Take one step from the source weights that separates the predicted classes, along the stream's mean gradient.

    Args:
        lr: Adam's learning rate. A first Adam step moves each weight by about this much, at any batch size.
        prior: The number of images that a text feature counts as, when it is averaged with its class's mean feature.
    """
    parameters, class_features = train_only_norms(model.network), model.text.class_features
    source_weights = flatten_tensors(parameters).detach()
    mean_gradient, batch_count = torch.zeros_like(source_weights), source_weights.new_zeros(())
    source_means, adapted_means = _ClassMeans(class_features), _ClassMeans(class_features)

    @torch.no_grad()
    def encode_adapted(images: Tensor) -> Tensor:
        # This is the first step of an Adam optimizer, whose moments are the gradient and its square.
        assign_vector(parameters, source_weights - lr * mean_gradient / (mean_gradient.abs() + ADAM_EPSILON))
        features = model.features(images)
        assign_vector(parameters, source_weights)
        return features

    def classify(features: Tensor) -> Tensor:
        prototypes = prior * class_features + adapted_means.counts.sum() * adapted_means.compute_class_means()
        return model.text.logit_scale * features @ F.normalize(prototypes).T

    @bench.graphed
    def step(images: Tensor) -> Tensor:
        features = model.features(images)
        labels = model.classify_features(features).argmax(1)
        source_means.add(features, labels)
        gradients = torch.autograd.grad(
            _compute_loss(features, labels, source_means), parameters, materialize_grads=True
        )
        mean_gradient.lerp_(flatten_tensors(gradients), 1 / batch_count.add_(1))
        features = encode_adapted(images)
        adapted_means.add(features, model.classify_features(features).argmax(1))
        return classify(features)

    stream.probe = lambda images: classify(encode_adapted(images))
    for images in stream:
        yield step(images)


class _ClassMeans:
    """The running sums of the features of each predicted class, in the shape of `class_features`."""

    def __init__(self, class_features: Tensor) -> None:
        self.sums, self.counts = torch.zeros_like(class_features), torch.zeros_like(class_features[:, :1])

    def add(self, features: Tensor, labels: Tensor) -> None:
        memberships = (torch.arange(len(self.sums), device=labels.device)[:, None] == labels).to(features)
        self.sums.addmm_(memberships, features.detach())
        self.counts.add_(memberships.sum(1, keepdim=True))

    def compute_class_means(self) -> Tensor:
        return self.sums / self.counts.clamp(min=1)


def _compute_loss(features: Tensor, labels: Tensor, means: _ClassMeans) -> Tensor:
    """Return the batch's intra-class variance minus its total variance, up to a constant. Classes count equally."""
    weights = 1 / (labels[:, None] == labels).sum(1)
    # While only one class has occurred, the offsets must be exactly zero: Adam would scale rounding errors up.
    offsets = means.sums.sum(0) / means.counts.sum() - means.compute_class_means()[labels]
    return 2 * (weights * torch.linalg.vecdot(features, offsets)).sum() / weights.sum()
