"""The natural distribution shifts of ImageNet: ImageNet-A, -R, -V2 and -Sketch."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.data.base import DatasetMetadata
from bench.data.directory_scan import descend_wrappers, find_directory, scan_classes
from bench.data.download import Archive, ensure_downloaded
from bench.data.imagenet import VALIDATION_SOURCE, ImageNet
from bench.data.imagenet_classes import get_wordnet_ids
from bench.data.listing import FileListing
from bench.utils.errors import MissingData, make_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class ImageNetEdition:
    """One test set with ImageNet's classes.

    Attributes:
        name: The dataset's name.
        archive: The archive that contains the images.
        directories: The accepted directory names, in order of precedence. The last is the archive's own.
        class_list: The name of timm's list of the dataset's WordNet IDs.
        has_numbered_classes: Whether a class directory is named by its label instead of its WordNet ID.
    """

    name: str
    archive: Archive
    directories: tuple[str, ...]
    class_list: str = "imagenet"
    has_numbered_classes: bool = False


IMAGENET_A = ImageNetEdition(
    name="imagenet-a",
    archive=Archive(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-a.tar",
        "sha256:3bb3632277e6ba6392ea64c02ddbf4dd2266c9caffd6bc09c9656d28f012589e",
        687_552_512,
    ),
    directories=("imagenet-adversarial", "imagenet-a"),
    class_list="imagenet_a",
)
IMAGENET_R = ImageNetEdition(
    name="imagenet-r",
    archive=Archive(
        "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
        "sha256:18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
        2_191_079_936,
    ),
    directories=("imagenet-rendition", "imagenet-r"),
    class_list="imagenet_r",
)
IMAGENET_V2 = ImageNetEdition(
    name="imagenet-v2",
    archive=Archive(
        "https://huggingface.co/datasets/vaishaal/ImageNetV2/resolve/main/imagenetv2-matched-frequency.tar.gz",
        "sha256:f0c37fdf925916b19ea1323cd9a2208cdb6959ba2c32eef2a7fc393835c9ca7c",
        1_264_079_360,
    ),
    directories=("imagenet-v2", "imagenetv2", "imagenetv2-matched-frequency-format-val"),
    has_numbered_classes=True,
)
IMAGENET_SKETCH = ImageNetEdition(
    name="imagenet-sketch",
    archive=Archive(
        "https://huggingface.co/datasets/songweig/imagenet_sketch/resolve/main/data/ImageNet-Sketch.zip",
        "sha256:4d3ce6b82a7c48aabf14aeac105eb533e75707f152cc858f55bfc022031a72ed",
        7_593_573_012,
    ),
    directories=("imagenet-sketch", "sketch"),
)


class ImageNetVariant(ImageNet):
    """A test set whose source domain is ImageNet, restricted to the test set's classes.

    Args:
        edition: The test set.
        data_dir: The data directory.
        option: "source=val" to use ImageNet's validation images as the source images.
    """

    def __init__(self, edition: ImageNetEdition, data_dir: Path, option: str | None = None) -> None:
        if option not in (None, VALIDATION_SOURCE):
            raise make_unknown_name_error(f"option of {edition.name}", str(option), [VALIDATION_SOURCE])
        super().__init__(data_dir)
        self.edition, self._option, self._imagenet = edition, option, ImageNet(data_dir)
        if not option:
            self.source_hint = f" ({edition.name}:{VALIDATION_SOURCE} uses ImageNet's validation images instead)"

    @cached_property
    def metadata(self) -> DatasetMetadata:
        edition, suffix = self.edition, f":{self._option}" if self._option else ""
        return replace(
            self._imagenet.metadata,
            name=edition.name + suffix,
            source=edition.class_list + ("-val" if self._option else ""),
            classes=get_wordnet_ids(edition.class_list),
            note="Source images are ImageNet's validation images." if self._option else "",
        )

    def test_files(self) -> FileListing:
        edition, classes = self.edition, self.metadata.classes
        directory = find_directory(self.data_dir, *edition.directories)
        if not directory.is_dir():
            (directory,) = ensure_downloaded({self.data_dir / edition.directories[-1]: edition.archive}, self.data_dir)
        if edition.has_numbered_classes:
            classes = tuple(map(str, range(len(classes))))
        return scan_classes(descend_wrappers(directory, classes), classes)

    def train_files(self) -> FileListing:
        return self._select_classes(self._imagenet.test_files() if self._option else self._imagenet.train_files())

    def source_test_files(self) -> FileListing | None:
        try:
            return self._select_classes(self._imagenet.test_files())
        except MissingData:
            return None

    def _select_classes(self, files: FileListing) -> FileListing:
        """Keep the ImageNet files that belong to this dataset's classes, and give them this dataset's labels."""
        is_kept = np.isin(self._imagenet.metadata.classes, self.metadata.classes)
        if not len(files := files[is_kept[files.labels]]):
            raise MissingData(f"{files.root} has no image of the classes of {self.edition.name}. Add those classes.")
        labels = (is_kept.cumsum() - 1)[files.labels]
        return FileListing(files.root, files.names, labels, np.arange(len(files), dtype=np.int64))
