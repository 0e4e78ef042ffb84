"""VisDA: classification from rendered objects to photographs, and segmentation from GTA5 to Cityscapes."""

from pathlib import Path

from bench.data.base import DatasetMetadata, Images, Preprocess
from bench.data.directory_scan import descend_wrappers, find_directory, require_directories, scan_classes
from bench.data.file_dataset import SquareCropDataset
from bench.data.listing import FileListing
from bench.data.masks import ImageMaskPairs, MaskedFiles, make_class_table
from bench.data.shifts import CleanDataset
from bench.utils.errors import make_unknown_name_error

OBJECT_CLASSES = "aeroplane bicycle bus car horse knife motorcycle person plant skateboard train truck"
SCENE_CLASSES = """road sidewalk building wall fence pole light sign vegetation terrain sky person rider car truck bus
    train motorcycle bicycle"""
CLASS_TABLE = make_class_table([7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33])
SCENE_SIZE = (256, 512)  # height, width
CITYSCAPES_SPLITS = ("train", "val")


class VisdaC(SquareCropDataset):
    """The dataset `visda-c`. Its train split is the source domain, and its validation split the target."""

    metadata = DatasetMetadata(
        name="visda-c",
        family="visda",
        source="visda-c",
        classes=tuple(OBJECT_CLASSES.split()),
        side=224,
        architecture="resnet50",
        note="VisDA-C's classes differ in size; papers report the mean over classes.",
    )

    def __init__(self, data_dir: Path) -> None:
        self.data_dir = data_dir

    def test_files(self) -> FileListing:
        return self._list_split("validation")

    def train_files(self) -> FileListing:
        return self._list_split("train")

    def _list_split(self, split: str) -> FileListing:
        root = find_directory(self.data_dir, "visda-c", "visda-2017", "visda2017", "visda")
        require_directories(
            [root / split],
            "Accept VisDA's terms at https://github.com/VisionLearningGroup/taskcv-2017-public, download "
            f"http://csr.bu.edu/ftp/visda17/clf/{split}.tar into {root}, and run `tar xf {split}.tar` there.",
        )
        return scan_classes(descend_wrappers(root / split), self.metadata.classes)


class VisdaS(CleanDataset):
    """The dataset `visda-s`. The test images are Cityscapes' `split`: by default "train", as in TeSLA."""

    def __init__(self, data_dir: Path, split: str = "train") -> None:
        if split not in CITYSCAPES_SPLITS:
            raise make_unknown_name_error("Cityscapes split", split, CITYSCAPES_SPLITS)
        self.data_dir, self.split = data_dir, split
        self.metadata = DatasetMetadata(
            name="visda-s" if split == "train" else f"visda-s:{split}",
            family="visda-s",
            source="gta5",
            task="segmentation",
            metric="miou",
            classes=tuple(SCENE_CLASSES.split()),
            side=None,
            architecture="deeplabv3-resnet50",
            batch_size=8,  # as in Tomar et al. 2023
            note=f"The source is GTA5, and the target Cityscapes' {split} split.",
        )

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        root = find_directory(self.data_dir, "cityscapes")
        image_root, mask_root = root / "leftImg8bit" / self.split, root / "gtFine" / self.split
        require_directories(
            [image_root, mask_root],
            "Register at https://www.cityscapes-dataset.com, and unpack leftImg8bit_trainvaltest.zip and "
            f"gtFine_trainvaltest.zip in {root}.",
        )
        pairs = ImageMaskPairs.from_directories(image_root, mask_root, "_leftImg8bit", "_gtFine_labelIds")
        return MaskedFiles(pairs.select(limit), CLASS_TABLE, preprocess, SCENE_SIZE)

    def train_images(self, preprocess: Preprocess) -> Images:
        root = find_directory(self.data_dir, "gta5", "gtav", "gta")
        require_directories(
            [root / "images", root / "labels"],
            "Follow the segmentation track of https://github.com/VisionLearningGroup/taskcv-2017-public, "
            f"and unpack GTA5's images and labels in {root}.",
        )
        pairs = ImageMaskPairs.from_directories(root / "images", root / "labels")
        return MaskedFiles(pairs.select(None), CLASS_TABLE, preprocess, SCENE_SIZE)
