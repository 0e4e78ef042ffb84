"""Initialize a new classifier head by logistic regression before fine-tuning (LP-FT, Kumar et al. 2022).

The scale of the features differs between pretrained weights, so no single learning rate trains a random head on all
of them. The regression standardizes the features and runs to convergence, so it does not depend on that scale.
"""

import math
from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.models.model import Model
from bench.training.recipes import TrainingSettings
from bench.training.training_set import TrainingSet

L2_WEIGHT = 0.1
MAX_ITERATIONS = 100
MAX_TRAINED_HEAD_LOSS = 0.5  # As a fraction of log(classes), the loss of a uniform prediction.


def initialize_head(model: Model, training_set: TrainingSet, settings: TrainingSettings, seed: int) -> None:
    """Fit the head of a train-mode `model` to `settings.probe_images` images, unless it already classifies them."""
    if not isinstance(head := model.head, nn.Linear) or head.bias is None:
        return
    logits, features, labels = _encode_images(deepcopy(model), training_set, settings, seed)
    if F.cross_entropy(logits, labels) > MAX_TRAINED_HEAD_LOSS * math.log(head.out_features):
        head.load_state_dict(_fit_logistic_regression(features, labels, head.out_features))


@torch.no_grad()
def _encode_images(model: Model, training_set: TrainingSet, settings: TrainingSettings, seed: int) -> list[Tensor]:
    """Return the logits, features and labels of random images, with training's augmentation and batch statistics."""
    rng, images, device, batches = np.random.default_rng(seed), training_set.images, model.mean.device, []
    indices = rng.permutation(training_set.image_count)[: max(settings.probe_images, 2)]
    # Each batch has at least `batch_size` images, because BatchNorm fails on a remainder of one.
    for batch_indices in np.array_split(indices, max(len(indices) // settings.batch_size, 1)):
        inputs = training_set.convert_pixels(torch.from_numpy(images.read(batch_indices)).to(device))
        draws = rng.random((len(batch_indices), training_set.augmentation.draw_count), np.float32)
        inputs = training_set.augment_images(inputs, torch.from_numpy(draws).to(device))
        labels = torch.from_numpy(images.labels[batch_indices]).to(device, torch.long)
        batches.append((*model.logits_and_features(inputs), labels))
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def _fit_logistic_regression(features: Tensor, labels: Tensor, class_count: int) -> dict[str, Tensor]:
    """Return the state dict of a linear layer that predicts `labels` from `features`."""
    mean = features.mean(0)
    scale = (features - mean).square().mean().sqrt().clamp(min=1e-6)
    inputs = (features - mean) / scale
    weight = features.new_zeros(class_count, len(mean), requires_grad=True)
    bias = features.new_zeros(class_count, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [weight, bias], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        # Each class has 1 / class_count of the data term, so the penalty is divided likewise. It includes the bias,
        # which would diverge for a class without images.
        penalty = L2_WEIGHT / class_count * (weight.square().sum() + bias.square().sum())
        loss = F.cross_entropy(F.linear(inputs, weight, bias), labels) + penalty
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return {"weight": (weight / scale).detach(), "bias": (bias - weight @ mean / scale).detach()}
