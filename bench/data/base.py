"""The dataset interface that the rest of the harness uses."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.schema.constants import CLEAN, Task
from bench.utils.errors import BenchError, MissingData, MissingSourceData
from bench.utils.files import hash_json

IGNORE_INDEX = 255  # the mask value of a pixel that is neither scored nor trained on
LARGE_IMAGE_SIZE = 64  # images larger than this get the settings for ImageNet


@dataclass(frozen=True)
class Preprocess:
    """The input format that a model declares. Datasets of image files decode to it."""

    size: int | None = None  # edge length of the square input; None keeps each image's stored size
    crop: float = 1.0  # the shorter edge is resized to size / crop before the center crop
    interpolation: str = "bilinear"
    channels: int = 3
    stretch: bool = False  # whether both edges are resized to size / crop, instead of keeping the aspect ratio


class Images(ABC):
    """Labeled images with random access. Constructing an instance reads no pixels.

    A position is an index into this object. A sample is an index into the whole dataset.
    """

    labels: np.ndarray  # int64, one per image; all 0 in segmentation
    samples: np.ndarray  # int64, each image's index in the whole dataset
    volumes: np.ndarray | None = None  # segmentation only: int64, the index of the volume that contains each slice

    def __len__(self) -> int:
        return len(self.labels)

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes whenever a pixel or label changes. It does not depend on file paths."""

    @abstractmethod
    def read(self, positions: np.ndarray) -> np.ndarray:
        """Return a new uint8 NHWC array of the images at `positions`, which must all have the same size."""

    def read_original(self, position: int) -> np.ndarray:
        """Return the image at `position` before any resizing or cropping for the model, as a uint8 HWC array."""
        return self.read(np.array([position]))[0]

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        """Return each pixel's class or IGNORE_INDEX for the images at `positions`, as a uint8 NHW array."""
        raise NotImplementedError(f"{type(self).__name__} has one label per image and no masks.")

    @abstractmethod
    def sizes(self) -> np.ndarray:
        """Return the (height, width) that `read` gives each image, as an (N, 2) array."""

    def prepare(self) -> None:  # noqa: B027
        """Do slow one-time work, such as generating corruptions, so that it is not counted in a method's time."""

    def release(self) -> None:  # noqa: B027
        """Close open files and memory maps. The next `read` reopens them."""

    def get_common_size(self, positions: np.ndarray) -> tuple[int, int]:
        """Return the (height, width) that all images at `positions` share, or raise ValueError."""
        sizes = self.sizes()[positions]
        if not len(sizes) or (sizes != sizes[0]).any():
            raise ValueError(
                f"positions must select one or more images of a single size, got {np.unique(sizes, axis=0).tolist()}."
            )
        return int(sizes[0, 0]), int(sizes[0, 1])


class ImageView(Images):
    """`count` consecutive images (None: all the rest) of `base`, from the position `start`.

    Subclasses override the parts that they transform.
    """

    def __init__(self, base: Images, start: int = 0, count: int | None = None) -> None:
        self.base, self._range = base, slice(start, count and start + count)
        self.labels, self.samples = base.labels[self._range], base.samples[self._range]
        self.volumes = None if base.volumes is None else base.volumes[self._range]

    @property
    def fingerprint(self) -> str:
        return hash_json([self.base.fingerprint, self._range.start, len(self)])

    def read(self, positions: np.ndarray) -> np.ndarray:
        return self.base.read(positions + self._range.start)

    def read_original(self, position: int) -> np.ndarray:
        if (
            type(self).read is not ImageView.read
        ):  # the subclass transforms the pixels, so it must not expose the base's
            return super().read_original(position)
        return self.base.read_original(position + self._range.start)

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        return self.base.read_masks(positions + self._range.start)

    def sizes(self) -> np.ndarray:
        return self.base.sizes()[self._range]

    def prepare(self) -> None:
        self.base.prepare()

    def release(self) -> None:
        self.base.release()


@dataclass(frozen=True, kw_only=True)
class DatasetMetadata:
    """The properties of a dataset. The field names are stored in checkpoint metadata."""

    name: str  # shown in tables; for a user's directory, the last component of its path
    family: str  # shared by a clean dataset and its corrupted versions; selects a method's defaults
    source: str  # identifies the training data, and therefore the cached models; valid as a directory name
    classes: tuple[str, ...]
    class_names: tuple[str, ...] = ()  # the names for a zero-shot classifier's prompts, if they differ from `classes`
    side: int | None  # edge length of the images in pixels; None if they differ in size
    task: Task = "classification"
    metric: str = "accuracy"  # the default metric of tables
    channels: int = 3
    flips: bool = True  # whether a horizontal flip preserves the label
    padding: int = 0  # padding of the training crop; 0 selects a random resized crop
    released: bool = False  # whether corruptions are read from published files instead of generated
    identity: str = ""  # distinguishes two user datasets with the same name
    architecture: str = "resnet26"  # the default of --models
    corruptions: tuple[str, ...] = (CLEAN,)  # the default of --corruptions
    batch_size: int | None = None  # the default of --batch-size; None selects it by task and image size
    held_out: bool = True  # False if test images are also training images
    note: str = ""  # one sentence that every caption includes


class Dataset(ABC):
    """A named dataset. Its constructor reads no files; requesting images downloads and validates what they need."""

    source_is_test_set = False  # whether every test image is a training image
    source_hint = ""  # appended to the reason why source images are missing

    @cached_property
    def metadata(self) -> DatasetMetadata:
        """The dataset's properties. A subclass assigns them, or overrides this property if it must read files."""
        raise NotImplementedError(f"{type(self).__name__} must define its DatasetMetadata.")

    @abstractmethod
    def expand_shifts(self, corruptions: list[str], severities: list[int] | None) -> list[tuple[str, int]]:
        """Validate and expand a selection of corruptions.

        Args:
            corruptions: Names of corruptions or of groups.
            severities: The severities to select, or None for all.

        Returns:
            (corruption, severity) pairs. `clean` has severity 0.
        """

    @abstractmethod
    def test_images(
        self, corruption: str, severity: int, *, seed: int, limit: int | None, preprocess: Preprocess
    ) -> Images:
        """Return the test images under one corruption, in the dataset's order.

        Args:
            corruption: The corruption's name, or `clean`.
            severity: The corruption's severity.
            seed: The seed of generated corruptions.
            limit: The number of leading images to return, or None for all.
            preprocess: The model's input format.
        """

    @abstractmethod
    def train_images(self, preprocess: Preprocess) -> Images:
        """Return the source domain's training split, ordered so that every prefix is a representative sample."""

    def source_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        """Return up to `limit` (None: all) of the source images that a method may read. No others are hashed.

        Raises:
            MissingSourceData: The source images are not on disk, or are the test images.
        """
        if self.source_is_test_set:
            raise MissingSourceData(f"needs source images, but those of {self.metadata.name} are its test images")
        try:
            return self.open_source_images(preprocess, limit)
        except MissingData as error:
            raise MissingSourceData(
                f"needs source images, but the training set of {self.metadata.name} is not on disk{self.source_hint}"
            ) from error

    def open_source_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        """Return up to `limit` leading training images. Override this if their fingerprint reads every file."""
        return ImageView(self.train_images(preprocess), 0, limit)

    def source_test_images(self, preprocess: Preprocess, limit: int | None) -> Images | None:
        """Return up to `limit` clean held-out images of the source domain, or None if there are none on disk."""
        return None


def select_indices(sample_count: int, limit: int | None, dataset_name: object, *, shuffle: bool = False) -> np.ndarray:
    """Return the first `limit` of `sample_count` indices.

    Args:
        sample_count: The number of images in the dataset.
        limit: The number of indices to return, or None for all.
        dataset_name: The name or path that an error message shows.
        shuffle: Whether to apply the fixed permutation first.
    """
    if limit is not None and not 1 <= limit <= sample_count:
        raise BenchError(
            f"The limit is {limit:,}, but {dataset_name} has {sample_count:,} images. "
            f"Set --limit to a value from 1 to {sample_count:,}, or omit it."
        )
    # NumPy guarantees that the output of RandomState never changes. It does not for Generator.
    indices = np.random.RandomState(0).permutation(sample_count) if shuffle else np.arange(sample_count)
    return indices[:limit].astype(np.int64)


def clamp_limit(limit: int | None, sample_count: int) -> int:
    """Return `limit`, or `sample_count` if `limit` is larger or None."""
    return sample_count if limit is None else min(limit, sample_count)
