"""CIFAR-10, CIFAR-100 and their released corrupted versions, and CIFAR-10.1."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.data.arrays import ArrayImages, RecordFile, load_npy_labels, make_damaged_file_error
from bench.data.base import DatasetMetadata, Images, Preprocess, clamp_limit, select_indices
from bench.data.cifar_pickle import convert_to_binary
from bench.data.directory_scan import find_directory
from bench.data.download import Archive, ensure_downloaded
from bench.data.shifts import RELEASED_SEVERITY_COUNT, CleanDataset, ReleasedDataset

IMAGE_SHAPE = (32, 32, 3)


@dataclass(frozen=True, kw_only=True)
class CifarEdition:
    """The properties that differ between CIFAR-10 and CIFAR-100."""

    name: str
    classes: str  # separated by whitespace
    binary_directory: str
    pickle_directory: str
    train_files: tuple[str, ...]
    test_file: str
    label_keys: tuple[str, ...]
    archive: Archive
    corrupted_archive: Archive


CIFAR10 = CifarEdition(
    name="cifar10",
    classes="airplane automobile bird cat deer dog frog horse ship truck",
    binary_directory="cifar-10-batches-bin",
    pickle_directory="cifar-10-batches-py",
    train_files=tuple(f"data_batch_{number}" for number in range(1, 6)),
    test_file="test_batch",
    label_keys=("labels",),
    archive=Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "md5:c32a1d4ab5d03f1284b67883e8d87530",
        170_052_171,
    ),
    corrupted_archive=Archive.from_zenodo(
        2535967, "CIFAR-10-C.tar", "md5:56bf5dcef84df0e2308c6dcbcbbd8499", 2_918_471_680
    ),
)
CIFAR100 = CifarEdition(
    name="cifar100",
    classes="""apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus
        butterfly camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab
        crocodile cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard
        lamp lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
        oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
        possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake spider
        squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor train trout
        tulip turtle wardrobe whale willow_tree wolf woman worm""",
    binary_directory="cifar-100-binary",
    pickle_directory="cifar-100-python",
    train_files=("train",),
    test_file="test",
    label_keys=("coarse_labels", "fine_labels"),
    archive=Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "md5:03b5dce01913d631647c71ecec9e9cb8",
        168_513_733,
    ),
    corrupted_archive=Archive.from_zenodo(
        3555552, "CIFAR-100-C.tar", "md5:11f0ed0f1191edbf9fa23466ae6021d3", 2_918_473_216
    ),
)
CIFAR10_1_FILES = [
    Archive(
        "https://raw.githubusercontent.com/modestyachts/CIFAR-10.1/d9982abb0bfc4846b8d13a11e66b887d946205d0/datasets/"
        f"cifar10.1_v6_{content}.npy",
        f"sha256:{sha256}",
        size,
    )
    for content, sha256, size in [
        ("data", "2997188e5816f5bd545dc77771b6227828c28146049fcecf3fa10775474cacc6", 6_144_128),
        ("labels", "ae40beda001693674edc94d925ee8268cfe68905f8f9aff800c8dcdfcd6c9448", 8_128),
    ]
]


class Cifar(CleanDataset):
    """Clean CIFAR-10 or CIFAR-100, in the binary layout or in torchvision's pickled layout."""

    constants = "cifar"

    def __init__(self, edition: CifarEdition, data_dir: Path) -> None:
        self.edition, self.data_dir = edition, data_dir
        name, classes = edition.name, tuple(edition.classes.split())
        self.metadata = DatasetMetadata(name=name, family=name, source=name, classes=classes, side=32, padding=4)

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return self._open_images((self.edition.test_file,), limit)

    def train_images(self, preprocess: Preprocess) -> Images:
        return self._open_images(self.edition.train_files, None)

    def source_test_images(self, preprocess: Preprocess, limit: int | None) -> Images | None:
        if not any(path.exists() for path in self._get_batch_paths(self.edition.test_file)):
            return None
        test_file = self.edition.test_file
        return self._open_images((test_file,), clamp_limit(limit, self._open_batch(test_file).count))

    def _open_images(self, batch_names: tuple[str, ...], limit: int | None) -> Images:
        files = [self._open_batch(name) for name in batch_names]
        labels = np.concatenate([file.read_labels(len(self.metadata.classes)) for file in files])
        return ArrayImages(files, labels, select_indices(len(labels), limit, self.metadata.name))

    def _get_batch_paths(self, name: str) -> tuple[Path, Path]:
        edition = self.edition
        return self.data_dir / edition.binary_directory / f"{name}.bin", self.data_dir / edition.pickle_directory / name

    def _open_batch(self, name: str) -> RecordFile:
        binary_path, pickle_path = self._get_batch_paths(name)
        if pickle_path.exists() and not binary_path.exists():
            binary_path = convert_to_binary(pickle_path, self.edition.label_keys)
        else:
            ensure_downloaded({binary_path: self.edition.archive}, self.data_dir)
        return RecordFile.from_raw(binary_path, IMAGE_SHAPE, label_bytes=len(self.edition.label_keys), planar=True)


class Cifar10Replica(Cifar):
    """CIFAR-10.1, version 6: new test images for CIFAR-10, which remains the source domain."""

    def __init__(self, data_dir: Path) -> None:
        super().__init__(CIFAR10, data_dir)
        self.metadata = replace(self.metadata, name="cifar10.1")

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        is_in_data_dir = (self.data_dir / CIFAR10_1_FILES[0].name).exists()
        root = self.data_dir if is_in_data_dir else find_directory(self.data_dir, "CIFAR-10.1", "cifar10.1")
        images_path, labels_path = ensure_downloaded({root / file.name: file for file in CIFAR10_1_FILES}, root)
        file = RecordFile.from_npy(images_path, IMAGE_SHAPE)
        labels = load_npy_labels(labels_path, file.count, len(self.metadata.classes))
        # Unlike CIFAR-10's, these files are sorted by class.
        return ArrayImages([file], labels, select_indices(file.count, limit, self.metadata.name, shuffle=True))


class CifarC(ReleasedDataset):
    """CIFAR-10-C or CIFAR-100-C: one array per corruption, with the five severities concatenated."""

    def __init__(self, edition: CifarEdition, data_dir: Path) -> None:
        super().__init__(Cifar(edition, data_dir), f"{edition.name}-c")
        self.archive, self.data_dir = edition.corrupted_archive, data_dir

    def corrupted_images(self, corruption: str, severity: int, limit: int | None) -> Images:
        directory = self.data_dir / self.archive.name.removesuffix(".tar")
        images_path, labels_path = directory / f"{corruption}.npy", directory / "labels.npy"
        ensure_downloaded({images_path: self.archive, labels_path: self.archive}, self.data_dir)
        file = RecordFile.from_npy(images_path, IMAGE_SHAPE)
        count, remainder = divmod(file.count, RELEASED_SEVERITY_COUNT)
        if remainder or not count:
            reason = f"its {file.count:,} images do not divide into {RELEASED_SEVERITY_COUNT} severities"
            raise make_damaged_file_error(images_path, reason)
        start = (severity - 1) * count
        labels = load_npy_labels(labels_path, file.count, len(self.metadata.classes))[start : start + count]
        file = replace(file, count=count, offset=file.offset + start * math.prod(IMAGE_SHAPE))
        return ArrayImages([file], labels, select_indices(count, limit, f"each severity of {self.metadata.name}"))
