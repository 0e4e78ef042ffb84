"""DomainNet-126 and Office-Home: the same classes in four visual domains, any of which is the source or the target."""

from abc import abstractmethod
from pathlib import Path

from bench.data.arrays import make_damaged_file_error
from bench.data.base import DatasetMetadata
from bench.data.directory_scan import find_directory, require_directories, scan_classes
from bench.data.download import Archive, ensure_downloaded
from bench.data.file_dataset import SquareCropDataset
from bench.data.listing import FileListing
from bench.data.text_list import LISTS_URL, read_rows
from bench.utils.errors import make_unknown_name_error

DOMAINNET_URL = "http://csr.bu.edu/ftp/visda/2019/multi-source"
DOMAINNET_FILES = {  # the images and the list of each domain
    "real": (
        Archive(
            f"{DOMAINNET_URL}/real.zip",
            "sha256:d7fe010b430c5b510f85d657d38c4a1924822695fabea4fef57bd00dba251d63",
            6_062_039_589,
        ),
        Archive(
            f"{LISTS_URL}/domainnet126_lists/real_list.txt",
            "sha256:97b35851b7a01899e4b733a0e37e2f6c8eb8dcab39ad9c25dbb8b64fdb56bda5",
            2_573_477,
        ),
    ),
    "clipart": (
        Archive(
            f"{DOMAINNET_URL}/groundtruth/clipart.zip",
            "sha256:f8f248a3e8bbc9868c523ae24e6601b4c2ad102afc60c0efeb4f3255df22354d",
            1_270_909_081,
        ),
        Archive(
            f"{LISTS_URL}/domainnet126_lists/clipart_list.txt",
            "sha256:39fae031d6f27ee93cb506ab4433da44d17bc1e1e449c471011c3f7b6e522d66",
            801_252,
        ),
    ),
    "painting": (
        Archive(
            f"{DOMAINNET_URL}/groundtruth/painting.zip",
            "sha256:fa47e6d405503ea0286cabd767f176bd30e988b63ddd7b9db16cf030c9770015",
            3_679_366_174,
        ),
        Archive(
            f"{LISTS_URL}/domainnet126_lists/painting_list.txt",
            "sha256:2d43a458723ca8d0b9cbc3d4c65355cfc51b0dc2c7ff6931ecef1e156205b9e7",
            1_342_584,
        ),
    ),
    "sketch": (
        Archive(
            f"{DOMAINNET_URL}/sketch.zip",
            "sha256:23a7dbae7016b343e934399beaa8a68728fb5e570ebe2c71df9b75cf91c499fc",
            2_633_992_926,
        ),
        Archive(
            f"{LISTS_URL}/domainnet126_lists/sketch_list.txt",
            "sha256:fd8be666b627d1e3519ce04d2b3d32998497f10ec53a0468db63d9bd59a5efbe",
            987_469,
        ),
    ),
}
DOMAINNET_CLASSES = """aircraft_carrier alarm_clock ant anvil asparagus axe banana basket bathtub bear bee bird
    blackberry blueberry bottlecap broccoli bus butterfly cactus cake calculator camel camera candle cannon canoe
    carrot castle cat ceiling_fan cello cell_phone chair chandelier coffee_cup compass computer cow crab crocodile
    cruise_ship dog dolphin dragon drums duck dumbbell elephant eyeglasses feather fence fish flamingo flower foot
    fork frog giraffe goatee grapes guitar hammer helicopter helmet horse kangaroo lantern laptop leaf lion lipstick
    lobster microphone monkey mosquito mouse mug mushroom onion panda peanut pear peas pencil penguin pig pillow
    pineapple potato power_outlet purse rabbit raccoon rhinoceros rifle saxophone screwdriver sea_turtle see_saw
    sheep shoe skateboard snake speedboat spider squirrel strawberry streetlight string_bean submarine swan table
    teapot teddy-bear television The_Eiffel_Tower The_Great_Wall_of_China tiger toe train truck umbrella vase
    watermelon whale zebra"""
OFFICE_HOME_DIRECTORY = "OfficeHomeDataset_10072016"
OFFICE_HOME_CLASSES = """Alarm_Clock Backpack Batteries Bed Bike Bottle Bucket Calculator Calendar Candles Chair
    Clipboards Computer Couch Curtains Desk_Lamp Drill Eraser Exit_Sign Fan File_Cabinet Flipflops Flowers Folder
    Fork Glasses Hammer Helmet Kettle Keyboard Knives Lamp_Shade Laptop Marker Monitor Mop Mouse Mug Notebook Oven
    Pan Paper_Clip Pen Pencil Postit_Notes Printer Push_Pin Radio Refrigerator Ruler Scissors Screwdriver Shelf Sink
    Sneakers Soda Speaker Spoon Table Telephone ToothBrush Toys Trash_Can TV Webcam"""


class MultiDomainDataset(SquareCropDataset):
    """A source domain and a target domain of one collection.

    Args:
        data_dir: The data directory.
        selection: "TARGET" or "SOURCE::TARGET". By default they are the first two of `domains`.
    """

    name: str
    domains: tuple[str, ...]  # the default source, the default target, and the others
    classes: str  # separated by whitespace

    def __init__(self, data_dir: Path, selection: str | None = None) -> None:
        source, separator, target = (self.domains[1] if selection is None else selection).rpartition("::")
        self.data_dir, self.source, self.target = data_dir, source if separator else self.domains[0], target
        for domain in self.source, self.target:
            if domain not in self.domains:
                raise make_unknown_name_error(f"domain of {self.name}", domain, self.domains)
        self.source_is_test_set = self.source == self.target
        warning = " A model that was trained on it has no held-out score here." * self.source_is_test_set
        self.metadata = DatasetMetadata(
            name=self.name if selection is None else f"{self.name}:{selection}",
            family=self.name,
            source=f"{self.name}-{self.source}",
            classes=tuple(self.classes.split()),
            side=224,
            architecture="resnet50",
            held_out=not self.source_is_test_set,
            note=f"The source domain is {self.source}, and the target domain {self.target}.{warning}",
        )

    @abstractmethod
    def list_domain(self, domain: str) -> FileListing:
        """List all files of `domain`."""

    def test_files(self) -> FileListing:
        return self.list_domain(self.target)

    def train_files(self) -> FileListing:
        return self.list_domain(self.source)


class DomainNet126(MultiDomainDataset):
    """The subset of DomainNet that Saito et al. 2019 define by one list of paths and labels per domain."""

    name, domains, classes = "domainnet-126", tuple(DOMAINNET_FILES), DOMAINNET_CLASSES

    def list_domain(self, domain: str) -> FileListing:
        root = find_directory(self.data_dir, "DomainNet-126", "domainnet126", "domainnet", "domain_net")
        image_archive, list_file = DOMAINNET_FILES[domain]
        path, _ = ensure_downloaded({root / list_file.name: list_file, root / domain: image_archive}, root)
        directories = {str(label): f"{domain}/{name}/" for label, name in enumerate(self.metadata.classes)}
        rows = read_rows(path)
        for row in rows:
            if len(row) != 2 or row[1] not in directories or not row[0].startswith(directories[row[1]]):
                reason = f"the line {' '.join(row)[:80]!r} is not {domain}/CLASS/FILE with the label of that class"
                raise make_damaged_file_error(path, reason)
        return FileListing.from_list(root, [(name, int(label)) for name, label in rows])


class OfficeHome(MultiDomainDataset):
    """Office-Home. Its labels follow the class names in case-insensitive order."""

    name, domains, classes = "office-home", ("real-world", "clipart", "art", "product"), OFFICE_HOME_CLASSES

    def list_domain(self, domain: str) -> FileListing:
        root = find_directory(self.data_dir, OFFICE_HOME_DIRECTORY, "office-home", "office_home", "officehome")
        root = root / OFFICE_HOME_DIRECTORY if (root / OFFICE_HOME_DIRECTORY).is_dir() else root
        directory = find_directory(root, *(domain.title().replace("-", separator) for separator in (" ", "", "_", "-")))
        require_directories(
            [directory],
            f"Download {OFFICE_HOME_DIRECTORY}.zip from https://www.hemanthdv.org/officeHomeDataset.html, and "
            f"unpack it in {self.data_dir}.",
        )
        return scan_classes(directory, self.metadata.classes)
