"""ImageNet, ImageNet-C, and RobustBench's 5,000-image subset of ImageNet-C."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from bench.corruptions import GROUPS
from bench.data.base import DatasetMetadata, Images, Preprocess
from bench.data.directory_scan import (
    assign_labels,
    descend_wrappers,
    find_directory,
    find_package_file,
    list_directory,
    scan_classes,
)
from bench.data.download import Archive, ensure_downloaded
from bench.data.file_dataset import FileDataset
from bench.data.image_files import AS_STORED, ImageFiles
from bench.data.imagenet_classes import get_wordnet_ids
from bench.data.imagenet_labels import LABEL_FILES, find_label_file, group_by_label_file
from bench.data.listing import FileListing
from bench.data.recropped import RecroppedImages
from bench.data.shifts import ReleasedDataset
from bench.data.text_list import read_names
from bench.utils.errors import BenchError, MissingData, make_unknown_name_error
from bench.utils.files import hash_json

STANDARD_CROP = Preprocess(size=224, crop=224 / 256)
ARCHIVES = {
    group: Archive.from_zenodo(2235448, f"{group}.tar", f"md5:{md5}", size)
    for group, md5, size in [
        ("noise", "e80562d7f6c3f8834afb1ecf27252745", 22_565_673_785),
        ("blur", "2d8e81fdd8e07fef67b9334fa635e45c", 7_112_704_951),
        ("weather", "33ffea4db4d93fe4a428c40a6ce0c25d", 12_797_438_995),
        ("digital", "89157860d7b10d5797849337ca2e5c03", 7_757_510_705),
        ("extra", "d492dfba5fc162d8ec2c3cd8ee672984", 15_789_490_144),
    ]
}
DIRECTORY_NAMES = ("imagenet", "imagenet2012", "ILSVRC2012", "imagenet-object-localization-challenge")
KAGGLE_DIRECTORY = "ILSVRC/Data/CLS-LOC"
VALIDATION_SOURCE, SECOND_RESIZE = "source=val", "resize=256"
OPTION_NOTES = {
    VALIDATION_SOURCE: "Source images are clean validation images, as in EATA's code: the originals of the test "
    "images.",
    SECOND_RESIZE: "The corrupted images are resized to 256 pixels and cropped to 224 again, as in ViDA's code.",
}
LIST_NAME = "imagenet_test_image_ids.txt"
ROBUSTBENCH_LIST_HASH = "c966ef04180d1e954102"


class ImageNet(FileDataset):
    """Clean ImageNet, with the validation split as the test images."""

    constants = "imagenet"
    jpeg = True

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir

    @cached_property
    def metadata(self) -> DatasetMetadata:
        return DatasetMetadata(
            name="imagenet",
            family="imagenet",
            source="imagenet",
            classes=get_wordnet_ids(),
            side=224,
            architecture="timm:resnet50.tv_in1k",
        )

    @property
    def root(self) -> Path:
        root = find_directory(self.data_dir, *DIRECTORY_NAMES)
        return self.data_dir if not root.is_dir() and (self.data_dir / KAGGLE_DIRECTORY).is_dir() else root

    def get_corruption_preprocess(self, preprocess: Preprocess) -> Preprocess:
        return STANDARD_CROP

    def open_files(self, files: FileListing, preprocess: Preprocess) -> Images:
        return ImageFiles(files, preprocess if preprocess.size else STANDARD_CROP)

    def test_files(self) -> FileListing:
        directory = self.find_split("val")
        if list_directory(directory).directories:
            return scan_classes(directory, self.metadata.classes)
        if (label_path := find_label_file(self.root, directory.parent, directory)) is None:
            raise MissingData(
                f"{directory} has no class directories, and {self.root} has no label file. Save one of these there: "
                f"{', '.join(LABEL_FILES[:-1])}. The devkit is at https://image-net.org/download.php."
            )
        return assign_labels(directory, group_by_label_file(directory, label_path), self.metadata.classes)

    def train_files(self) -> FileListing:
        return scan_classes(self.find_split("train"), self.metadata.classes)

    def source_test_files(self) -> FileListing | None:
        try:
            return self.test_files()
        except MissingData:
            return None

    def find_split(self, split: str) -> Path:
        """Return the directory that contains the class directories or images of `split`, which is "train" or "val"."""
        for name in split, f"{KAGGLE_DIRECTORY}/{split}", f"ILSVRC2012_img_{split}", f"images/{split}":
            if (directory := self.root / name).is_dir():
                entries = list_directory(directory)
                if entries.directories or (split == "val" and entries.images):
                    return descend_wrappers(directory, self.metadata.classes)
        raise MissingData(
            f"{self.root / split} has no class directories, and ImageNet needs registration. Sign in at "
            f"https://image-net.org/download.php, and save ILSVRC2012_img_{split}.tar and "
            f"ILSVRC2012_devkit_t12.tar.gz in {self.root}. In that directory, move any existing '{split}' "
            "elsewhere and run:\n  python -c \"import torchvision; torchvision.datasets.ImageNet('.', "
            f"'{split}')\"\nIf the data is in another directory, set --data-dir."
        )


class ImageNetC(ReleasedDataset):
    """ImageNet-C. Its images were cropped before they were corrupted, so by default they are read as stored.

    Args:
        data_dir: The data directory.
        option: One or both of these, joined by ":". "source=val" gives methods clean validation images as source
            images, as EATA's code does. "resize=256" resizes and crops each image again, as ViDA's code does.
    """

    clean: ImageNet
    base_name = "imagenet-c"

    def __init__(self, data_dir: Path, option: str | None = None) -> None:
        options = [] if option is None else option.split(":")
        for name in options:
            if name not in OPTION_NOTES:
                raise make_unknown_name_error(f"option of {self.base_name}", name, OPTION_NOTES)
        super().__init__(ImageNet(data_dir), f"{self.base_name}:{option}" if option else self.base_name)
        self._options = options
        if VALIDATION_SOURCE not in options:
            self.source_hint = f" ({self.base_name}:{VALIDATION_SOURCE} uses clean validation images instead)"

    @cached_property
    def metadata(self) -> DatasetMetadata:
        return replace(super().metadata, note=" ".join(OPTION_NOTES[name] for name in self._options))

    def open_source_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        if VALIDATION_SOURCE not in self._options:
            return super().open_source_images(preprocess, limit)
        if (files := self.clean.source_test_files()) is None:
            raise BenchError(f"{self.metadata.name} needs ImageNet's labeled validation images in {self.clean.root}.")
        # Reverse the permutation, so that a run with --limit gets the originals of other images than it scores.
        return self.clean.open_files(files.select(None)[::-1][:limit], preprocess)

    @property
    def root(self) -> Path:
        return find_directory(self.clean.data_dir, "ImageNet-C")

    def corrupted_images(self, corruption: str, severity: int, limit: int | None) -> Images:
        files = scan_classes(self._ensure_directory(corruption, severity), self.metadata.classes)
        return self._open_corrupted_files(files.select(limit))

    def _open_corrupted_files(self, files: FileListing) -> Images:
        images = ImageFiles(files, AS_STORED)
        return RecroppedImages(images) if SECOND_RESIZE in self._options else images

    def _ensure_directory(self, corruption: str, severity: int) -> Path:
        group = next(group for group in ARCHIVES if corruption in GROUPS[group])
        root, relative_path = self.root, Path(corruption, str(severity))
        if (root / group / relative_path).is_dir():  # the user unpacked each archive into a separate directory
            return root / group / relative_path
        return ensure_downloaded({root / relative_path: ARCHIVES[group]}, root)[0]


class ImageNetC5k(ImageNetC):
    """The images in RobustBench's list, in the list's order, which is already shuffled."""

    base_name = "imagenet-c-5k"

    @cached_property
    def metadata(self) -> DatasetMetadata:
        metadata, note = super().metadata, "RobustBench's subset of 5,000 ImageNet-C images."
        if self._list_path and (identity := hash_json(self._file_names)) != ROBUSTBENCH_LIST_HASH:
            note = f"A list of {len(self._file_names):,} ImageNet-C images that is not RobustBench's."
            metadata = replace(metadata, identity=identity)
        return replace(metadata, note=f"{note} {metadata.note}".strip())

    @cached_property
    def _list_path(self) -> Path | None:
        candidates = [self.root / LIST_NAME, self.clean.data_dir / LIST_NAME]
        with suppress(BenchError):
            candidates.append(find_package_file("robustbench", f"helper_files/{LIST_NAME}"))
        return next((path for path in candidates if path.is_file()), None)

    @cached_property
    def _file_names(self) -> list[str]:
        if self._list_path is None:
            raise BenchError(
                "imagenet-c-5k needs RobustBench's list of images. Run `pip install --no-deps "
                f"robustbench`, or copy robustbench/helper_files/{LIST_NAME} from that package into {self.root}."
            )
        return read_names(self._list_path, r"n\d{8}/[\w.-]+", "n01440764/ILSVRC2012_val_00000293.JPEG")

    @cached_property
    def _listing(self) -> FileListing:
        labels = {wnid: label for label, wnid in enumerate(self.metadata.classes)}
        try:
            pairs = [(name, labels[name.partition("/")[0]]) for name in self._file_names]
        except KeyError as error:
            raise BenchError(f"{self._list_path}: {error} is not an ImageNet class. Correct that line.") from None
        return FileListing.from_pairs(self._list_path or self.root, pairs)

    def corrupted_images(self, corruption: str, severity: int, limit: int | None) -> Images:
        files = self._listing.select(limit, shuffle=False)
        return self._open_corrupted_files(replace(files, root=self._ensure_directory(corruption, severity)))

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        files = self._listing.select(limit, shuffle=False)
        files = replace(files, root=self.clean.find_split("val"))
        if not list_directory(files.root).directories:  # a flat directory
            files = replace(files, names=np.array([name.partition("/")[2] for name in files.names], object))
        return self.clean.open_files(files, preprocess)
