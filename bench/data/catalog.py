"""Look up a dataset by name."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from bench.data.base import Dataset
from bench.data.cifar import CIFAR10, CIFAR100, Cifar, Cifar10Replica, CifarC
from bench.data.digit_masks import MnistMasks
from bench.data.download import Archive
from bench.data.fine_grained import EDITIONS, FineGrained
from bench.data.folder import FolderDataset
from bench.data.imagenet import ImageNet, ImageNetC, ImageNetC5k
from bench.data.imagenet_variants import IMAGENET_A, IMAGENET_R, IMAGENET_SKETCH, IMAGENET_V2, ImageNetVariant
from bench.data.kather import Kather, KatherSlides
from bench.data.mask_folder import MaskFolderDataset
from bench.data.mnist import Mnist, MnistC, MnistDemo
from bench.data.mri import Prostate, SpinalCord
from bench.data.multi_domain import DomainNet126, OfficeHome
from bench.data.tiny_imagenet import TinyImageNet, TinyImageNetC
from bench.data.visda import VisdaC, VisdaS
from bench.utils.errors import BenchError, make_unknown_name_error


class _Entry(NamedTuple):
    factory: Callable[..., Dataset]  # called with the data directory, and with ARGUMENT for NAME:ARGUMENT
    description: str
    accepts_argument: bool = False


def _describe_fine_grained(name: str) -> str:
    source = EDITIONS[name].image_source
    download = f"downloads {source.size_text}" if isinstance(source, Archive) else "needs a manual download"
    return f"fine-grained, with CoOp's split; {download}"


_DATASETS = {
    "mnist-demo": _Entry(
        lambda _: MnistDemo(), "5,000 real digits included in the installation; generated corruptions"
    ),
    "mnist": _Entry(Mnist, "generated corruptions; downloads 12 MB"),
    "mnist-c": _Entry(MnistC, "released files, 15 corruptions at one severity; downloads 247 MB"),
    "cifar10": _Entry(partial(Cifar, CIFAR10), "generated corruptions; downloads 170 MB"),
    "cifar10-c": _Entry(partial(CifarC, CIFAR10), "released files; downloads 2.9 GB"),
    "cifar10.1": _Entry(Cifar10Replica, "2,000 new test images for CIFAR-10; downloads 6 MB"),
    "cifar100": _Entry(partial(Cifar, CIFAR100), "generated corruptions; downloads 169 MB"),
    "cifar100-c": _Entry(partial(CifarC, CIFAR100), "released files; downloads 2.9 GB"),
    "tiny-imagenet": _Entry(TinyImageNet, "generated corruptions; downloads 248 MB"),
    "tiny-imagenet-c": _Entry(TinyImageNetC, "released files; downloads 1.8 GB"),
    "imagenet": _Entry(ImageNet, "generated corruptions; needs registration"),
    "imagenet-c": _Entry(ImageNetC, "released files, 50,000 images; downloads 7 to 23 GB per corruption group", True),
    "imagenet-c-5k": _Entry(ImageNetC5k, "RobustBench's 5,000 images of imagenet-c; needs RobustBench's list", True),
    "imagenet-a": _Entry(partial(ImageNetVariant, IMAGENET_A), "7,500 hard photographs; downloads 688 MB", True),
    "imagenet-r": _Entry(partial(ImageNetVariant, IMAGENET_R), "30,000 renditions; downloads 2.2 GB", True),
    "imagenet-v2": _Entry(partial(ImageNetVariant, IMAGENET_V2), "10,000 new photographs; downloads 1.3 GB", True),
    "imagenet-sketch": _Entry(partial(ImageNetVariant, IMAGENET_SKETCH), "50,889 sketches; downloads 7.6 GB", True),
    **{name: _Entry(partial(FineGrained, name), _describe_fine_grained(name)) for name in EDITIONS},
    "domainnet-126": _Entry(
        DomainNet126, "real to clipart, or domainnet-126:painting::sketch; downloads 1 to 6 GB per domain", True
    ),
    "office-home": _Entry(
        OfficeHome, "real-world to clipart, or office-home:art::product; needs a manual download", True
    ),
    "visda-c": _Entry(VisdaC, "renderings to photographs; needs a manual download"),
    "kather": _Entry(Kather, "histology, Kather-19 to Kather-16; downloads 258 MB, and 11.7 GB for training"),
    "kather-slides": _Entry(
        KatherSlides, "Kather-16, slides 1-5 to 6-10, or kather-slides:9+10; downloads 258 MB", True
    ),
    "mnist-masks": _Entry(lambda _: MnistMasks(), "segmentation: the demo's digits with their strokes as masks"),
    "spinal-cord": _Entry(SpinalCord, "segmentation: MRI, site 1 to 2-4, or spinal-cord:2; needs registration", True),
    "prostate": _Entry(Prostate, "segmentation: MRI, sites A-B to D-F, or prostate:D; needs a manual download", True),
    "visda-s": _Entry(VisdaS, "segmentation: GTA5 to Cityscapes (train), or visda-s:val; needs registration", True),
}
_USER_DATASETS = {
    "folder:PATH": "your images: class directories, Parquet files, or a CSV or text list of paths and labels",
    "folder:SOURCE::TARGET": "two such paths: models are trained on SOURCE and evaluated on TARGET",
    "masks:PATH": "segmentation: your images/ and masks/; add :ignore=VALUE for unlabeled pixels",
    "masks:SOURCE::TARGET": "segmentation: models are trained on SOURCE and evaluated on TARGET",
}


def open_dataset(spec: str, data_dir: Path) -> Dataset:
    """Open a dataset without downloading anything. A user's directory is scanned and validated.

    Args:
        spec: One value of --datasets, such as "cifar10-c", "prostate:D" or "folder:PATH".
        data_dir: The directory that contains the named datasets.
    """
    name, separator, argument = spec.partition(":")
    if name == "folder":
        return FolderDataset.from_spec(argument)
    if name == "masks":
        return MaskFolderDataset.from_spec(argument)
    if spec in _DATASETS:
        return _DATASETS[spec].factory(data_dir)
    if separator and name in _DATASETS and _DATASETS[name].accepts_argument:
        return _DATASETS[name].factory(data_dir, argument)
    error = make_unknown_name_error("dataset", spec, [*_DATASETS, *_USER_DATASETS])
    if os.path.isdir(spec):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        prefix = "masks" if Path(spec, "masks").is_dir() else "folder"
        raise BenchError(f"{error} For the images in that directory, write {prefix}:{spec}")
    raise error


def describe() -> list[tuple[str, str]]:
    """Return the (name, description) rows of `bench list datasets`."""
    return [*((name, entry.description) for name, entry in _DATASETS.items()), *_USER_DATASETS.items()]
