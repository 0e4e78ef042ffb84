"""Provide source-domain images and feature statistics to the methods that declare a need for them."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bench.streams.batch_loader import load_input_batches
from bench.streams.sampler import check_image_sizes

if TYPE_CHECKING:
    from bench.data.base import Images, Preprocess
    from bench.models.model import Model

MAX_STATISTICS_IMAGES = 50_000  # all of CIFAR, and a representative sample of a larger dataset

type SourceImages = Images | Callable[[int, int | None], Iterator[Tensor]]
"""A dataset's images, or a function from a batch size and a limit to batches of float images in [0, 1]."""


def get_source_limit(needs: Collection[str], parameters: Mapping[str, Any]) -> int | None:
    """Return the number of source images that a method can read, or None for all. Only those are hashed.

    Args:
        needs: The method's declared needs.
        parameters: Its hyperparameters. An integer named `source_images` bounds `stream.source_images`.
    """
    limit = parameters.get("source_images") if "source-images" in needs else 1
    if type(limit) is not int:
        return None
    return max(limit, MAX_STATISTICS_IMAGES if "source-statistics" in needs else 1)


@dataclass
class SourceData:
    """A cell's access to the training set. `max_images` caps every request of the method."""

    training_images: SourceImages | None
    copy_model: Callable[[], Model]
    preprocess: Preprocess
    device: torch.device
    batch_size: int
    max_images: int | None = None

    def iterate_images(self, limit: int | None) -> Iterator[Tensor]:
        """Return an iterator over batches of at most `limit` training images in total."""
        assert self.training_images is not None
        limit = min((count for count in (limit, self.max_images) if count is not None), default=None)
        if callable(self.training_images):
            return (images.to(self.device) for images in self.training_images(self.batch_size, limit))
        check_image_sizes(self.training_images, self.batch_size)
        batches = load_input_batches(self.training_images, self.preprocess, self.device, self.batch_size, limit)
        return (images for images, _ in batches)

    def get_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean and the covariance of the source model's features on the training images."""
        mean, covariance = (moment.float().to(self.device) for moment in self._moments)
        return mean, covariance

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        model = self.copy_model()
        device = "cpu" if self.device.type == "mps" else self.device  # MPS has no float64
        count, total, products = 0, torch.zeros(()), torch.zeros(())
        for images in self.iterate_images(MAX_STATISTICS_IMAGES):
            features = model.features(images).to(device).double()
            count, total, products = count + len(features), total + features.sum(0), products + features.T @ features
        return total / count, (products - total.outer(total) / count) / max(count - 1, 1)
