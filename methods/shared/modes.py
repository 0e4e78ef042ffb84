"""Set a model up for inference or for training during adaptation."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

import bench
from bench.methods.shared.norms import use_batch_statistics, use_eval_mode

Statistics = Literal["batch", "running"]


def predict_stream(forward: Callable[[Tensor], Tensor], stream: bench.Stream) -> bench.Predictions:
    """Yield `forward(images)` for each batch of `stream`, without gradients."""
    yield from map(bench.graphed(torch.no_grad()(forward)), stream)


def start_training(model: bench.Model, statistics: Statistics) -> Callable[[Tensor], Tensor]:
    """Put `model` in train mode, and return a function that predicts in eval mode with these BatchNorm `statistics`."""
    use_batch_statistics(model.train(), track=statistics == "running")

    @torch.no_grad()
    def predict(images: Tensor) -> Tensor:
        with use_eval_mode(model, running_statistics=statistics == "running"):
            return model(images)

    return predict


def train_only_encoder(model: bench.Model) -> list[Tensor]:
    """Freeze all of `model` except the layers before the classifier head, and return the trainable parameters."""
    model.requires_grad_(False).network.requires_grad_(True)
    model.head.requires_grad_(False)
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
