"""SANTA: Source Anchoring Network and Target Alignment (Chakrabarty et al. 2023)."""

from torch import Tensor

import bench
from bench.methods.shared.defaults import make_sgd_defaults
from bench.methods.shared.losses import soft_cross_entropy
from bench.methods.shared.norms import train_only_norms, use_batch_statistics
from bench.methods.shared.prototypes import PrototypeContrastiveLoss, Temperature, predict_source_labels
from bench.methods.shared.teacher import make_frozen_copy
from bench.methods.shared.views import COTTA_DRAWS, make_cotta_view
from bench.optimizers import OptimizerName, descend, make_optimizer


@bench.method(
    "santa",
    needs=["norm", "features", "source-images"],
    paper="Chakrabarty et al. 2023",
    batch_size=200,
    defaults=make_sgd_defaults("nesterov", 0.01, source_images=200),
)
def santa(
    model: bench.Model,
    stream: bench.Stream,
    *,
    lr: bench.LearningRate = 1e-3,
    optimizer: OptimizerName = "adam",
    contrast_weight: bench.NonNegative = 1.0,
    temperature: Temperature = 0.1,
    source_images: bench.Count = 100_000,
) -> bench.Predictions:
    """Keep the predictions near the source model's, and align the features with the source prototypes.

    Args:
        lr: The learning rate.
        optimizer: The optimizer of the normalization layers' scale and shift, and of the projection head.
        contrast_weight: The weight of the contrastive loss with the source prototypes.
        temperature: The temperature of the contrastive loss.
        source_images: The maximum number of source images from which the prototypes are computed.
    """
    source_labels = predict_source_labels(model, stream, source_images)
    use_batch_statistics(model)
    contrastive_loss = PrototypeContrastiveLoss(model, stream, source_labels, temperature)
    source_model = make_frozen_copy(model)
    model_optimizer = make_optimizer(optimizer, [*train_only_norms(model.network), *contrastive_loss.parameters()], lr)

    @bench.graphed
    def step(images: Tensor, draws: Tensor) -> Tensor:
        logits, features = model.logits_and_features(images)
        view_logits, view_features = model.logits_and_features(make_cotta_view(images, draws, flips=stream.flips))
        anchor_loss = soft_cross_entropy((logits.softmax(1) + view_logits.softmax(1)) / 2, source_model(images)).mean()
        descend(model_optimizer, anchor_loss + contrast_weight * contrastive_loss(features, view_features))
        return logits

    for images in stream:
        yield step(images, stream.draws(COTTA_DRAWS))
