"""Load any model of the RobustBench zoo through the optional robustbench package."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from torch import nn

from bench.data.base import Preprocess
from bench.models.components import IDENTITY_NORMALIZATION, ModelComponents
from bench.models.downloads import check_drive_download
from bench.utils.errors import BenchError, make_unknown_name_error

# --no-deps, because its release pins a timm version that can no longer load weights from Hugging Face.
INSTALL_COMMAND = "pip install gdown geotorch torchdiffeq && pip install --no-deps robustbench"
# The package imports these names for its attacks and its data loader. A current environment lacks both modules.
STUBBED_IMPORTS = {"pkg_resources": (), "autoattack": ("AutoAttack",), "autoattack.state": ("EvaluationState",)}


@dataclass(frozen=True)
class ZooFile:
    """The location of a checkpoint in RobustBench's layout: `directory/dataset/threat_model/name.pt`."""

    directory: Path
    dataset: str
    threat_model: str
    name: str

    @property
    def path(self) -> Path:
        return self.directory / self.dataset / self.threat_model / f"{self.name}.pt"

    def exists(self) -> bool:
        """Return whether the checkpoint exists, as one file or as the first member of an ensemble."""
        return self.path.is_file() or Path(f"{self.path}_m0.pt").is_file()


def is_package_installed() -> bool:
    """Return whether the robustbench package is installed, without importing it."""
    return find_spec("robustbench") is not None


def load_with_package(file: ZooFile) -> ModelComponents:
    """Load `file` with the robustbench package, which downloads it if it is missing."""
    package = _import_package()
    enums = package.model_zoo.enums
    dataset, threat_model = enums.BenchmarkDataset(file.dataset), enums.ThreatModel(file.threat_model)
    zoo_entries = package.model_zoo.model_dicts[dataset].get(threat_model, {})
    if file.name not in zoo_entries:
        raise make_unknown_name_error(
            f"RobustBench model for {file.dataset} ({file.threat_model})", file.name, zoo_entries
        )
    if not file.exists():
        check_drive_download(zoo_entries[file.name]["gdrive_id"], file.path)
    try:
        with redirect_stdout(sys.stderr):
            network = _load_network(package, file)
        transforms = package.data.get_preprocessing(dataset, threat_model, file.name, None).transforms
    except Exception as error:  # Raised by its downloader, torch.load or the network's code.
        raise BenchError(
            f"RobustBench cannot load {file.name}: {type(error).__name__}: {error}\nDownload the checkpoint "
            f"manually (Google Drive ID {zoo_entries[file.name]['gdrive_id']}) and save it as {file.path}."
        ) from error
    preprocess, note = _convert_transforms(transforms) if file.dataset == "imagenet" else (Preprocess(32), "")
    code = list(dict.fromkeys(type(layer).forward.__code__ for layer in network.modules()))
    return ModelComponents(
        name=file.name,
        network=network,
        preprocess=preprocess,
        normalization=IDENTITY_NORMALIZATION,
        note=note,
        code=code,
    )


def _import_package() -> Any:
    missing_modules = [name for name in STUBBED_IMPORTS if find_spec(name.partition(".")[0]) is None]
    for name in missing_modules:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(dict.fromkeys(STUBBED_IMPORTS[name]))
    try:
        return import_module("robustbench")
    except ImportError as error:
        raise BenchError(f"Cannot import the robustbench package ({error}). Run: {INSTALL_COMMAND}") from error
    finally:
        for name in missing_modules:
            del sys.modules[name]


def _load_network(package: Any, file: ZooFile) -> nn.Module:
    if file.exists():
        return package.load_model(file.name, file.directory, file.dataset, file.threat_model)
    # The package would keep a partial download or an error page as the checkpoint, so move only files that loaded.
    file.path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=file.path.parent) as download_directory:
        network = package.load_model(file.name, download_directory, file.dataset, file.threat_model)
        for download_path in list(Path(download_directory).rglob("*.pt")):
            download_path.replace(file.path.with_name(download_path.name))
    return network


def _convert_transforms(transforms: list[Any]) -> tuple[Preprocess, str]:
    """Convert a list of torchvision transforms to a `Preprocess`, with a caption note if the two differ."""
    transform_by_name = {type(transform).__name__: transform for transform in transforms}
    resize, crop = transform_by_name.get("Resize"), transform_by_name.get("CenterCrop")
    if resize and crop:
        return Preprocess(crop.size[0], crop.size[0] / resize.size, resize.interpolation.value), ""
    note = "Clean images are resized by their short side and center-cropped, unlike in RobustBench."
    return Preprocess(transforms[0].size[0]), note
