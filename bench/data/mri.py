"""Multi-site MRI segmentation: spinal cord gray matter, and the prostate."""

import re
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

from bench.data.base import DatasetMetadata, Images, Preprocess
from bench.data.directory_scan import find_directory, list_directory
from bench.data.shifts import CleanDataset
from bench.data.volumes import Scan, VolumeSlices
from bench.utils.console import format_count, print_status
from bench.utils.errors import BenchError, MissingData, make_unknown_name_error

IMAGE_SIZE = 256
NIFTI_PATTERN = r"\.nii(\.gz)?$"
PROSTATE_DIRECTORIES = {"A": ("RUNMC", "ISBI"), "B": ("BMC", "ISBI_1.5"), "D": ("UCL",), "E": ("BIDMC",), "F": ("HK",)}


class _MultiSiteDataset(CleanDataset):
    """MRI volumes from several sites.

    Args:
        data_dir: The data directory.
        target: The target sites joined by "+". By default, all target sites form one stream.
    """

    source_sites: tuple[str, ...]
    target_sites: tuple[str, ...]
    url: str

    def __init__(self, data_dir: Path, target: str | None = None) -> None:
        self.data_dir, self._base_name = data_dir, self.metadata.name
        requested_sites = self.target_sites if target is None else target.upper().split("+")
        for site in requested_sites:
            if site not in self.target_sites:
                raise make_unknown_name_error(f"target site of {self._base_name}", site, self.target_sites)
        self.target_sites = tuple(site for site in self.target_sites if site in requested_sites)
        self.metadata = replace(
            self.metadata,
            name=self._base_name if target is None else f"{self._base_name}:{'+'.join(self.target_sites)}",
            note=f"Source sites: {', '.join(self.source_sites)}; target sites: {', '.join(self.target_sites)}.",
        )

    @abstractmethod
    def find_scans(self, root: Path, site: str) -> list[Scan]:
        """Return the labeled scans of `site` under the dataset's directory `root`."""

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return self._load_slices(self.target_sites, preprocess, limit)

    def train_images(self, preprocess: Preprocess) -> Images:
        return self._load_slices(self.source_sites, preprocess, None)

    def _load_slices(self, sites: tuple[str, ...], preprocess: Preprocess, limit: int | None) -> Images:
        root = find_directory(self.data_dir, *(self._base_name.replace("-", separator) for separator in ("-", "", "_")))
        scans: list[Scan] = []
        for site in sites:
            if not (site_scans := self.find_scans(root, site) if root.is_dir() else []):
                raise MissingData(
                    f"{root} has no labeled volume of site {site}. Download the data from {self.url}, and "
                    "unpack it there. If the data is in another directory, set --data-dir."
                )
            scans += site_scans
        scan_files = [scan.cache_slices(preprocess.size or IMAGE_SIZE) for scan in scans]
        return VolumeSlices(scan_files, limit, self.metadata.name)


def _make_metadata(name: str, *foreground_classes: str) -> DatasetMetadata:
    return DatasetMetadata(
        name=name,
        family="mri",
        source=name,
        task="segmentation",
        metric="dice",
        classes=("background", *foreground_classes),
        side=IMAGE_SIZE,
        channels=1,
        architecture="unet",
    )


class SpinalCord(_MultiSiteDataset):
    """The spinal cord gray matter challenge. Each volume has masks from four raters."""

    metadata = _make_metadata("spinal-cord", "grey matter", "white matter")
    source_sites, target_sites = ("1",), ("2", "3", "4")
    url = "http://niftyweb.cs.ucl.ac.uk/program.php?p=CHALLENGE"

    def find_scans(self, root: Path, site: str) -> list[Scan]:
        scans = []
        for path in sorted(root.rglob(f"site{site}-*-image.nii*"), key=lambda path: path.name):
            mask_paths = [path.with_name(path.name.replace("-image", f"-mask-r{rater}")) for rater in range(1, 5)]
            scans.append(Scan(path, tuple(mask_paths), class_count=3, crop_mm=50))
        # The challenge's test volumes have no masks.
        labeled_scans = [scan for scan in scans if any(path.exists() for path in scan.mask_paths)]
        if unlabeled_count := len(scans) - len(labeled_scans):
            print_status(f"Site {site}: skipped {format_count(unlabeled_count, 'volume')} without masks.")
        return labeled_scans


class Prostate(_MultiSiteDataset):
    """Multi-site prostate MRI, with all zones merged into one foreground class."""

    metadata = _make_metadata("prostate", "prostate")
    source_sites, target_sites = ("A", "B"), ("D", "E", "F")
    url = "https://liuquande.github.io/SAML/"

    def find_scans(self, root: Path, site: str) -> list[Scan]:
        if not (directory := find_directory(root, *PROSTATE_DIRECTORIES[site])).is_dir():
            return []
        names = [name for name in list_directory(directory).other_files if re.search(NIFTI_PATTERN, name)]
        mask_names = {re.sub(f"(?i)[_-]?segmentation{NIFTI_PATTERN}", "", name): name for name in names}
        scans = []
        for name in names:
            if "segmentation" not in name.lower():
                if (case := re.sub(NIFTI_PATTERN, "", name)) not in mask_names:
                    raise BenchError(f"{directory / name} has no mask. Restore {case}_segmentation.nii.gz beside it.")
                scans.append(Scan(directory / name, (directory / mask_names[case],), class_count=2))
        return scans
