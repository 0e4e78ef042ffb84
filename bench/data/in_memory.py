"""Read a `torch.utils.data.Dataset` into memory, as a dataset whose identity is its pixels and labels."""

import hashlib
import operator
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset, Subset

from bench.data.base import LARGE_IMAGE_SIZE, DatasetMetadata, Images, ImageView, Preprocess, select_indices
from bench.data.shifts import CleanDataset
from bench.runtime.global_state import GlobalStateGuard
from bench.utils.console import track_progress
from bench.utils.errors import BenchError, MissingData
from bench.utils.files import hash_json

ROUNDING_TOLERANCE = 0.01  # in 8-bit levels


def describe_images(name: str, classes: tuple[str, ...], shape: tuple[int, ...], **fields: Any) -> DatasetMetadata:
    """Return the metadata of a user's images of `shape` (channels, height, width). `fields` override the defaults."""
    channels, height, width = shape
    defaults: dict[str, Any] = {
        "family": "folder",
        "source": name,
        "side": height if height == width else None,
        "channels": channels,
        "flips": channels == 3,  # grayscale images are often digits or letters
        "padding": height // 8 if height == width <= LARGE_IMAGE_SIZE else 0,
    }
    return DatasetMetadata(name=name, classes=classes, **defaults | fields)


class MemoryImages(Images):
    """The uint8 NHWC array `pixels` with `labels`."""

    def __init__(self, pixels: np.ndarray, labels: np.ndarray) -> None:
        # A prefix must be representative, and the images of an ImageFolder are grouped by class.
        is_grouped = np.count_nonzero(np.diff(labels)) < len(np.unique(labels))
        self.samples = select_indices(len(labels), None, "", shuffle=bool(is_grouped))
        self._pixels, self.labels = pixels, labels[self.samples]

    @cached_property
    def fingerprint(self) -> str:
        return hash_json([self._pixels.shape, hashlib.sha256(self._pixels.data).hexdigest(), self.labels.tolist()])

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self._pixels[self.samples[positions]]

    def sizes(self) -> np.ndarray:
        return np.broadcast_to(self._pixels.shape[1:3], (len(self), 2))


class MemoryDataset(CleanDataset):
    """A torch dataset of (image, label) pairs, which is read once, with seeded random generators.

    Args:
        name: The dataset's name in tables.
        test_data: The test images.
        source_data: The training images, or None.

    Attributes:
        normalization: The mean and the std of the `Normalize` that ends the transform of `test_data`, or None. The
            stored pixels are not normalized.
    """

    source_hint = "; pass it to bench.run as source_data"

    def __init__(self, name: str, test_data: Any, source_data: Any = None) -> None:
        self.normalization = _find_normalization(test_data)
        pixels, labels, is_rounded = _read_samples(test_data, name)
        self._test = MemoryImages(pixels, labels)
        self._train = None if source_data is None else MemoryImages(*_read_samples(source_data, "source_data")[:2])
        max_label = int(max(images.labels.max() for images in (self._test, self._train) if images))
        names = tuple(map(str, _get_attribute(test_data, "classes", ())))
        if names and max_label >= len(names):
            raise BenchError(f"{name} has the label {max_label}, but its attribute `classes` has {len(names)} names.")
        # A label is an output index. Numeric names would be read as other indices.
        classes = tuple(map(str, range(len(names) or max_label + 1))) if all(map(str.isdecimal, names)) else names
        _, height, width, channels = pixels.shape
        flips = _get_attribute(test_data, "flips", None)
        self.source_is_test_set = self._train is not None and self._train.fingerprint == self._test.fingerprint
        self.metadata = describe_images(
            name,
            classes,
            (channels, height, width),
            source=f"memory-{hash_json([self._train and self._train.fingerprint, classes])}",
            identity=hash_json([self._test.fingerprint, classes]),
            held_out=not self.source_is_test_set,
            note="The images are rounded to 8 bits." * is_rounded,
            **({} if flips is None else {"flips": bool(flips)}),
        )

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return ImageView(self._test, 0, len(select_indices(len(self._test), limit, self.metadata.name)))

    def train_images(self, preprocess: Preprocess) -> Images:
        if self._train is None:
            raise MissingData(
                f"{self.metadata.name} has no training images. Pass a trained model as models, or pass source_data."
            )
        return self._train


def _get_attribute(dataset: Any, name: str, default: Any) -> Any:
    """Return an attribute of `dataset`, or of the dataset that it is a `Subset` of."""
    while isinstance(dataset, Subset) and not hasattr(dataset, name):
        dataset = dataset.dataset
    return getattr(dataset, name, default)


def _find_normalization(dataset: Any) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    transform = _get_attribute(dataset, "transform", None)
    while steps := getattr(transform, "transforms", None):
        transform = steps[-1]
    if transform is None or type(transform).__name__ != "Normalize":  # torchvision has one such class per API version
        return None
    mean, std = (tuple(np.ravel(values).astype(float).tolist()) for values in (transform.mean, transform.std))
    return mean, std


def _iterate_samples(dataset: Any, name: str) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        yield from dataset
        return
    with track_progress(f"Reading {name}", len(dataset)) as advance:
        for index in range(len(dataset)):
            yield dataset[index]
            advance(1)


def _read_samples(dataset: Any, name: str) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the uint8 NHWC pixels and the labels of `dataset`, and whether the conversion changed any pixel."""
    mean, std = (np.array(values) for values in _find_normalization(dataset) or (0, 1))
    content, labels, shape, is_rounded = bytearray(), [], None, False
    with GlobalStateGuard(0, torch.device("cpu")).activate():
        for index, sample in enumerate(_iterate_samples(dataset, name)):
            pixels, label = _parse_sample(sample, f"Sample {index} of {name}")
            if pixels.shape != (shape := shape or pixels.shape):
                raise BenchError(
                    f"Sample {index} of {name} has the height, width and channels {pixels.shape}, but sample 0 has "
                    f"{shape}. Resize the images in the dataset, or use folder:PATH."
                )
            if pixels.dtype != np.uint8:
                levels = (pixels * std + mean) * 255
                if not (levels.min() > -0.5 and levels.max() < 255.5):
                    raise BenchError(
                        f"Sample {index} of {name} has values from {pixels.min():.3g} to {pixels.max():.3g}, but "
                        "corruptions and augmentations need images in [0, 1]. Move the normalization into the model, "
                        "or make torchvision's Normalize the last step of the dataset's `transform`."
                    )
                pixels = levels.round().astype(np.uint8)
                is_rounded |= bool(np.abs(levels - pixels).max() > ROUNDING_TOLERANCE)
            content += pixels.tobytes()
            labels.append(label)
    if shape is None:
        raise BenchError(f"{name} is empty. Pass a dataset with at least one sample.")
    return np.frombuffer(content, np.uint8).reshape(-1, *shape), np.array(labels, np.int64), is_rounded


def _parse_sample(sample: Any, description: str) -> tuple[np.ndarray, int]:
    """Return the HWC pixels and the label of `sample`."""
    if not isinstance(sample, tuple | list) or len(sample) != 2:
        raise BenchError(f"{description} is a {type(sample).__name__} that is not a pair. Return (image, label).")
    image, raw_label = sample
    try:
        label = operator.index(raw_label)
    except TypeError:
        label = -1
    if label < 0:
        raise BenchError(
            f"{description} has the label {raw_label!r:.60}. Return a class index from 0, or use masks:PATH for masks."
        )
    if isinstance(image, Image.Image) and image.mode in ("1", "P", "RGBA", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
        image = image.movedim(0, -1) if image.ndim == 3 else image
    pixels = np.asarray(image)
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    if pixels.ndim != 3 or pixels.shape[2] not in (1, 3) or not (pixels.dtype == np.uint8 or pixels.dtype.kind == "f"):
        raise BenchError(
            f"{description} has an image of {pixels.dtype} with the height, width and channels {pixels.shape}. Return "
            "a CHW tensor, an HWC array or a PIL image, with 1 or 3 channels of uint8 or float."
        )
    return pixels, label
