"""A dataset's training images, and the conversion of their uint8 pixels to a model's input."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from bench.data.base import Dataset, Images, Preprocess
from bench.streams.batch_loader import to_input
from bench.transforms.augment import Augmentation
from bench.utils.errors import BenchError


@dataclass(frozen=True)
class TrainingSet:
    """The images that one job trains on.

    Attributes:
        name: The dataset's name.
        images: The training split. For segmentation, the last channel of each image is its mask.
        image_count: The number of images used, from the start of `images`.
        image_size: The model's input size in pixels, or 0 if it accepts any size.
        preprocess: The size and channel count of the images before augmentation.
        augmentation: The dataset's crop and flip augmentation.
    """

    name: str
    images: Images
    image_count: int
    image_size: int
    preprocess: Preprocess
    augmentation: Augmentation

    @cached_property
    def description(self) -> dict[str, Any]:
        """The identity of the data. Checkpoints store these keys."""
        augmentation = {"padding": self.augmentation.padding, "flips": self.augmentation.flips}
        return {"images": self.images.fingerprint, "count": self.image_count, "side": self.image_size} | augmentation

    def convert_pixels(self, pixels: Tensor) -> Tensor:
        """Convert uint8 NHWC `pixels` to float NCHW images in [0, 1]."""
        return to_input(pixels, self.preprocess)

    def augment_images(self, images: Tensor, draws: Tensor) -> Tensor:
        """Apply the dataset's augmentation with the uniform random `draws`. The result has the model's input size."""
        return self.augmentation(images, draws, (self.image_size, self.image_size))


def load_training_set(dataset: Dataset, preprocess: Preprocess, limit: int | None) -> TrainingSet:
    """Open a dataset's training split, which may download it.

    Args:
        dataset: The dataset whose source domain is trained on.
        preprocess: The input that the model expects.
        limit: The number of images to use, or None for all.
    """
    metadata, image_size = dataset.metadata, preprocess.size or 0
    # A random resized crop samples from the whole image, not only from the center crop that is used at test time.
    decoded_size = image_size if metadata.padding else round(image_size / preprocess.crop)
    preprocess = replace(preprocess, size=decoded_size or None, crop=1.0)
    images = dataset.train_images(preprocess)
    if metadata.task == "segmentation":
        if (size_count := len(np.unique(images.sizes(), axis=0))) > 1:
            raise BenchError(f"The images of {metadata.name} have {size_count:,} sizes. Give `bench train` a --size.")
        images = ImagesWithMasks(images)
    if limit and limit > len(images):
        raise BenchError(f"--limit is {limit:,}, but {metadata.name} has {len(images):,} training images. Lower it.")
    augmentation = Augmentation(metadata.padding, metadata.flips)
    return TrainingSet(metadata.name, images, limit or len(images), image_size, preprocess, augmentation)


class ImagesWithMasks(Images):
    """Append each mask to its image as one more channel, so that both are shuffled and batched together."""

    def __init__(self, images: Images) -> None:
        self._images, self.labels, self.samples = images, images.labels, images.samples

    @property
    def fingerprint(self) -> str:
        return self._images.fingerprint

    def read(self, positions: np.ndarray) -> np.ndarray:
        return np.concatenate([self._images.read(positions), self._images.read_masks(positions)[..., None]], 3)

    def sizes(self) -> np.ndarray:
        return self._images.sizes()
