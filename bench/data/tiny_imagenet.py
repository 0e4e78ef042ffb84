"""Tiny-ImageNet and Tiny-ImageNet-C."""

from functools import cached_property
from pathlib import Path

from bench.corruptions import EXTRA
from bench.data.base import DatasetMetadata, Images, Preprocess
from bench.data.directory_scan import find_directory, list_directory, scan_classes
from bench.data.download import Archive, DownloadRequired, ensure_downloaded
from bench.data.file_dataset import FileDataset
from bench.data.image_files import AS_STORED, ImageFiles
from bench.data.listing import FileListing
from bench.data.shifts import ReleasedDataset
from bench.data.text_list import read_names, read_rows
from bench.schema.constants import CLEAN
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

CLASS_COUNT = 200
CLEAN_DIRECTORY, CORRUPTED_DIRECTORY = "tiny-imagenet-200", "Tiny-ImageNet-C"
ARCHIVE = Archive(
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip", "md5:90528d7ca1a48142e341f4ef8d21d0de", 248_100_043
)
# A repaired mirror. In the original record, frost has 1,000 class directories.
CORRUPTED_ARCHIVE = Archive.from_zenodo(
    8206060, "Tiny-ImageNet-C.tar", "md5:f9c9a9dbdc11469f0b850190f7ad8be1", 1_794_775_040
)
EXTRA_ARCHIVE = Archive.from_zenodo(8206060, "Tiny-ImageNet-C-extra.tar", "md5:0db0588d243cf403ef93449ec52b70eb", None)
NO_CLEAN_IMAGES_MESSAGE = (
    "tiny-imagenet-c has no clean counterpart: its images were cropped from ImageNet separately. "
    "For clean images, use the dataset tiny-imagenet."
)


class TinyImageNet(FileDataset):
    """Clean Tiny-ImageNet. The test images are its validation split, because its test split has no labels.

    Args:
        data_dir: The data directory.
        prefer_corrupted_classes: Whether to take the class list from a complete directory of Tiny-ImageNet-C
            if there is one, so that wnids.txt need not be downloaded.
    """

    constants = "tiny-imagenet"
    jpeg = True

    def __init__(self, data_dir: Path, prefer_corrupted_classes: bool = False) -> None:
        self.data_dir, self._prefer_corrupted_classes = data_dir, prefer_corrupted_classes

    @cached_property
    def metadata(self) -> DatasetMetadata:
        classes = tuple(sorted(self._load_wnids()))
        is_complete = len(classes) == CLASS_COUNT
        return DatasetMetadata(
            name="tiny-imagenet",
            family="tiny-imagenet",
            source="tiny-imagenet" if is_complete else f"tiny-imagenet-{hash_json(classes)}",
            classes=classes,
            side=64,
            padding=8,
            note="" if is_complete else f"This copy of Tiny-ImageNet has {len(classes)} classes, not {CLASS_COUNT}.",
        )

    def open_files(self, files: FileListing, preprocess: Preprocess) -> Images:
        return ImageFiles(files, AS_STORED)  # corruptions are applied at 64 pixels, whatever the model's size

    def train_files(self) -> FileListing:
        return scan_classes(self._ensure_path("train"), self.metadata.classes)

    def test_files(self) -> FileListing:
        root, classes = self._ensure_path("val"), self.metadata.classes
        # Many users move these images into class directories for torchvision's ImageFolder.
        for directory in (root, root / "images"):
            if set(list_directory(directory).directories) & set(classes):
                return scan_classes(directory, classes)
        return self._list_annotated_files(root / "images", root / "val_annotations.txt")

    def source_test_files(self) -> FileListing | None:
        return self.test_files() if (self.data_dir / CLEAN_DIRECTORY / "val").is_dir() else None

    def _ensure_path(self, name: str) -> Path:
        return ensure_downloaded({self.data_dir / CLEAN_DIRECTORY / name: ARCHIVE}, self.data_dir)[0]

    def _load_wnids(self) -> list[str]:
        if self._prefer_corrupted_classes:
            for directory in sorted(find_directory(self.data_dir, CORRUPTED_DIRECTORY).glob("*/[1-5]")):
                if len(wnids := list_directory(directory).directories) == CLASS_COUNT:
                    return wnids
        try:
            path = self._ensure_path("wnids.txt")
        except DownloadRequired:
            raise
        except BenchError as error:
            raise BenchError(
                "Tiny-ImageNet's labels are indices into its sorted list of classes, so they cannot be known "
                f"without wnids.txt. {error}"
            ) from error
        return read_names(path, r"n\d+", "n01443537")

    def _list_annotated_files(self, root: Path, annotations_path: Path) -> FileListing:
        labels = {wnid: label for label, wnid in enumerate(self.metadata.classes)}
        wnids = {fields[0]: fields[1] for fields in read_rows(annotations_path) if len(fields) > 1}
        names = list_directory(root).images
        for name in names:
            if wnids.get(name) not in labels:
                raise BenchError(
                    f"{annotations_path} has no line that assigns {name} to a class of wnids.txt. "
                    "Restore both files from the dataset's archive."
                )
        pairs = [(name, labels[wnids[name]]) for name in names]
        return FileListing.from_pairs(root, sorted(pairs, key=lambda pair: pair[1]))


class TinyImageNetC(ReleasedDataset):
    """Tiny-ImageNet-C, whose images are not corrupted copies of any Tiny-ImageNet split."""

    def __init__(self, data_dir: Path) -> None:
        super().__init__(TinyImageNet(data_dir, prefer_corrupted_classes=True), "tiny-imagenet-c")
        self.data_dir = data_dir

    def expand_shifts(self, corruptions: list[str], severities: list[int] | None) -> list[tuple[str, int]]:
        if CLEAN in corruptions:
            raise BenchError(NO_CLEAN_IMAGES_MESSAGE)
        return super().expand_shifts(corruptions, severities)

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        raise BenchError(NO_CLEAN_IMAGES_MESSAGE)

    def corrupted_images(self, corruption: str, severity: int, limit: int | None) -> Images:
        archive = EXTRA_ARCHIVE if corruption in EXTRA else CORRUPTED_ARCHIVE
        directory = find_directory(self.data_dir, CORRUPTED_DIRECTORY) / corruption / str(severity)
        ensure_downloaded({directory: archive}, self.data_dir)
        remedy = (
            f"The first release has such directories in frost: delete {directory.parent} to download it from "
            f"{archive.url}. Otherwise, restore the complete {CLEAN_DIRECTORY}/wnids.txt."
        )
        return ImageFiles(scan_classes(directory, self.metadata.classes, remedy).select(limit), AS_STORED)
