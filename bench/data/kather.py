"""Colorectal histology: Kather-19 to Kather-16, or some slides of Kather-16 to the others."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.data.base import DatasetMetadata, Images, Preprocess
from bench.data.directory_scan import assign_labels, descend_wrappers, find_class_images, find_directory
from bench.data.download import Archive, ensure_downloaded
from bench.data.file_dataset import FileDataset
from bench.data.image_files import ImageFiles
from bench.data.listing import FileListing
from bench.utils.errors import BenchError

TRAIN_FRACTION, TEST_FRACTION = 0.70, 0.15
SLIDES = range(1, 11)
DEFAULT_TARGET = "6+7+8+9+10"


@dataclass(frozen=True)
class _Release:
    archive: Archive
    short_name: str  # an alternative name of the unpacked directory
    class_directories: tuple[str, ...]  # the four tissues that both releases have, in label order

    def find_root(self, data_dir: Path) -> Path:
        return find_directory(data_dir, self.archive.name.removesuffix(".zip"), self.short_name)

    def list_tiles(self, data_dir: Path) -> FileListing:
        [root] = ensure_downloaded({self.find_root(data_dir): self.archive}, data_dir)
        classes = self.class_directories
        root = descend_wrappers(root, classes)
        class_images = find_class_images(root)
        if missing_names := [name for name in classes if name not in class_images]:
            raise BenchError(f"{root} has no directory {missing_names[0]}. Restore it from {self.archive.url}.")
        return assign_labels(root, {name: class_images[name] for name in classes}, classes)


KATHER_19 = _Release(
    Archive.from_zenodo(1214456, "NCT-CRC-HE-100K.zip", "md5:6fd702d11df6292bc054397ae038a464", 11_690_284_003),
    "kather19",
    ("TUM", "STR", "LYM", "NORM"),  # NORM is the mucosa; MUC is mucus
)
KATHER_16 = _Release(
    Archive.from_zenodo(
        53169, "Kather_texture_2016_image_tiles_5000.zip", "md5:0ddbebfc56344752028fda72602aaade", 258_098_431
    ),
    "kather16",
    ("01_TUMOR", "02_STROMA", "04_LYMPHO", "06_MUCOSA"),
)


class Kather(FileDataset):
    """The dataset `kather`: Kather-19 is the source domain, and Kather-16 the target."""

    metadata = DatasetMetadata(
        name="kather",
        family="kather",
        source="kather19",
        classes=("tumour", "stroma", "lymphocytes", "mucosa"),
        side=150,
        architecture="resnet18",
        note="Four tissues; the source is Kather-19 and the target Kather-16.",
    )

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir

    def open_files(self, files: FileListing, preprocess: Preprocess) -> Images:
        return ImageFiles(files, replace(preprocess, size=preprocess.size or 150, crop=1.0))

    def test_files(self) -> FileListing:
        return KATHER_16.list_tiles(self.data_dir)

    def train_files(self) -> FileListing:
        tiles = KATHER_19.list_tiles(self.data_dir).select(None)
        return tiles[: round(TRAIN_FRACTION * len(tiles))]

    def source_test_files(self) -> FileListing | None:
        if not KATHER_19.find_root(self.data_dir).is_dir():
            return None
        tiles = KATHER_19.list_tiles(self.data_dir).select(None)
        return tiles[int((1 - TEST_FRACTION) * len(tiles)) :]


class KatherSlides(Kather):
    """Kather-16 split by slide. Staining differs between slides, which is a natural distribution shift.

    Args:
        data_dir: The data directory.
        target: The target slides' numbers joined by "+". The other slides are the source domain.
    """

    def __init__(self, data_dir: Path, target: str | None = None) -> None:
        super().__init__(data_dir)
        tokens = (DEFAULT_TARGET if target is None else target).split("+")
        numbers = {int(token) if token.isdecimal() else 0 for token in tokens}
        if not numbers < set(SLIDES):
            raise BenchError(
                f"'{target}' does not name target slides. Join some of the numbers 1 to 10 with '+', "
                "as in kather-slides:9+10. The other slides are the source."
            )
        self.target_slides = sorted(numbers)
        slide_names = [str(number) for number in self.target_slides]
        self.metadata = replace(
            self.metadata,
            name="kather-slides" if target is None else f"kather-slides:{'+'.join(slide_names)}",
            source=f"kather16-without-{'-'.join(slide_names)}",
            note=f"Four tissues of Kather-16, split by slide (target: {', '.join(slide_names)}).",
        )

    def test_files(self) -> FileListing:
        return self._list_slide_tiles(self.target_slides)

    def train_files(self) -> FileListing:
        return self._list_slide_tiles([number for number in SLIDES if number not in self.target_slides])

    def source_test_files(self) -> FileListing | None:
        return None

    def _list_slide_tiles(self, slides: list[int]) -> FileListing:
        tiles = KATHER_16.list_tiles(self.data_dir)
        tiles = tiles[np.isin([_parse_slide_number(tiles.root, name) for name in tiles.names], slides)]
        if not len(tiles):
            raise BenchError(f"{tiles.root} has no tile of the slides {slides}. Choose other slides.")
        return tiles


def _parse_slide_number(root: Path, name: str) -> int:
    if not (match := re.search(r"(?:CRC-Prim-HE-|slide)(\d+)", name, re.IGNORECASE)):
        raise BenchError(
            f"The name of {root / name} has no slide number. "
            "Restore the released file names, which contain CRC-Prim-HE-01 to -10."
        )
    return int(match[1])
