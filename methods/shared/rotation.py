"""The views and loss of the rotation prediction task, on which TTT and TTCP adapt."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

import bench
from bench.methods.shared.copies import PerSampleParameters
from bench.transforms.augment import draws_to_indices, repeat_images
from bench.transforms.pretext import ROTATION, Pretext

Rotations = Literal["random", "cycle"]


@dataclass
class PretextViews:
    """The views of each image for one adaptation step.

    Attributes:
        stream: The source of the draws and of the training augmentation.
        count: The number of views per image.
        augment: Whether to apply the training augmentation first. None means only if `count` > 1.
        rotations: Whether to sample the pretext labels at random or to cycle through them.
        pretext: The task.
    """

    stream: bench.Stream
    count: int
    augment: bool | None = None
    rotations: Rotations = "random"
    pretext: Pretext = ROTATION

    def __post_init__(self) -> None:
        self._augments = self.count > 1 if self.augment is None else self.augment

    def sample_draws(self, step_count: int) -> Tensor:
        """Return the draws for the stream's current batch, of the shape (images, steps, views, numbers)."""
        return self.stream.draws(step_count, self.count, 1 + self.stream.augmentation.draw_count * self._augments)

    def __call__(self, images: Tensor, draws: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the views before and after the pretext transform, and its labels, each as (images, views, ...)."""
        draws, upright_views = draws[:, step].flatten(0, 1), repeat_images(images, self.count)
        if self._augments:
            upright_views = self.stream.augmentation(upright_views, draws[:, 1:])
        label_count, shape = self.pretext.label_count, (len(images), self.count)
        if self.rotations == "random":
            labels = draws_to_indices(draws[:, 0], label_count)
        else:
            labels = (torch.arange(len(draws), device=images.device) % self.count + step * self.count) % label_count
        views = self.pretext.transform_images(upright_views, labels)
        return upright_views.unflatten(0, shape), views.unflatten(0, shape), labels.view(shape)


def adapt_and_predict(
    parameters: PerSampleParameters, make_views: PretextViews, lr: float, images: Tensor, draws: Tensor
) -> Tensor:
    """Train `parameters` on the rotation task for each step of `draws`, and return the class logits of `images`."""

    def compute_loss(views: Tensor, labels: Tensor) -> Tensor:
        return ROTATION.compute_loss(parameters.model.predict_rotation(parameters.model.encode(views)), labels)

    for step in range(draws.shape[1]):
        parameters.step(compute_loss, *make_views(images, draws, step)[1:], lr=lr)
    return parameters.predict(images)
