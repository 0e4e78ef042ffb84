"""Load `robustbench:NAME`. The checkpoints that TENT and CoTTA use load without the robustbench package."""

from dataclasses import dataclass, replace
from pathlib import Path

from bench.data.base import DatasetMetadata
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.architectures.rotation import restore_network
from bench.models.catalog import ROBUSTBENCH_PREFIX
from bench.models.components import (
    CENTERED_NORMALIZATION,
    IDENTITY_NORMALIZATION,
    IMAGENET_NORMALIZATION,
    ModelComponents,
    Normalization,
)
from bench.models.downloads import check_drive_download
from bench.models.loaders.robustbench_package import INSTALL_COMMAND, ZooFile, is_package_installed, load_with_package
from bench.models.loaders.spec import ModelOptions
from bench.models.loaders.state_dicts import extract_normalization
from bench.models.loaders.timm_models import load_timm_model
from bench.models.loaders.untrained import build_untrained
from bench.models.weights import read_weights
from bench.utils.errors import BenchError, make_unknown_name_error

CLASS_COUNTS = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
DEFAULT_THREAT_MODEL = "corruptions"
THREAT_MODELS = (DEFAULT_THREAT_MODEL, "Linf", "L2")


@dataclass(frozen=True)
class BuiltinZooModel:
    """A RobustBench model with a built-in architecture. `drive_id` is its Google Drive ID, or None if timm has it."""

    architecture: str
    normalization: Normalization
    clean_accuracy: float
    drive_id: str | None


BUILTIN_MODELS = {
    ("cifar10", "Standard"): BuiltinZooModel(
        "wrn28-10", IDENTITY_NORMALIZATION, 94.78, "1t98aEuzeTL8P7Kpd5DIrCoCL21BNZUhC"
    ),
    ("cifar10", "Hendrycks2020AugMix_WRN"): BuiltinZooModel(
        "wrn40-2", CENTERED_NORMALIZATION, 95.08, "1wy7gSRsUZzCzj8QhmTbcnwmES_2kkNph"
    ),
    ("cifar100", "Hendrycks2020AugMix_ResNeXt"): BuiltinZooModel(
        "resnext29", CENTERED_NORMALIZATION, 78.90, "1ocnHbvDdOBLvgNr6K7vEYL08hUdkD1Rv"
    ),
    ("imagenet", "Standard_R50"): BuiltinZooModel("timm:resnet50.tv_in1k", IMAGENET_NORMALIZATION, 76.72, None),
    ("imagenet", "Hendrycks2020AugMix"): BuiltinZooModel(
        "resnet50", IMAGENET_NORMALIZATION, 77.34, "1xRMj1GlO93tLoCMm0e5wEvZwqhIjxhoJ"
    ),
}


def find_zoo_file(target: str, options: ModelOptions, metadata: DatasetMetadata, data_dir: Path) -> ZooFile:
    """Return the first existing checkpoint for `robustbench:NAME`, or else the location to download it to.

    Args:
        target: `robustbench:NAME`.
        options: The spec's `dir`, `dataset` and `threat` options.
        metadata: The metadata whose family is the default for the `dataset` option.
        data_dir: Without the `dir` option, the search order is `data_dir/models`, `models` (RobustBench's default)
            and `ckpt` (TENT's and CoTTA's).
    """
    dataset = options.get("dataset", metadata.family.removeprefix("tiny-"))
    threat_model = options.get("threat", DEFAULT_THREAT_MODEL)
    if dataset not in CLASS_COUNTS:
        raise BenchError(
            f"RobustBench has no models for {dataset}. Specify which of {', '.join(CLASS_COUNTS)} the model "
            f"was trained on, as in {target}:dataset=imagenet"
        )
    if threat_model not in THREAT_MODELS:
        raise make_unknown_name_error("threat model", threat_model, THREAT_MODELS)
    default_roots = [data_dir / "models", Path("models"), Path("ckpt")]
    roots = [Path(options["dir"]).expanduser()] if "dir" in options else default_roots
    candidates = [ZooFile(root, dataset, threat_model, target.removeprefix(ROBUSTBENCH_PREFIX)) for root in roots]
    return next((file for file in candidates if file.exists()), candidates[0])


def identify_zoo_file(path: Path) -> ZooFile | None:
    """Return the built-in model that `path` names in RobustBench's directory layout, or None."""
    directory = path.absolute().parent
    file = ZooFile(directory.parent.parent, directory.parent.name, directory.name, path.stem)
    builtin = _get_builtin_model(file)
    return file if builtin and builtin.drive_id and path.suffix == ".pt" and file.exists() else None


def _get_builtin_model(file: ZooFile) -> BuiltinZooModel | None:
    # RobustBench lists the same standard models under every threat model.
    threat_models = THREAT_MODELS if file.name.startswith("Standard") else (DEFAULT_THREAT_MODEL,)
    return BUILTIN_MODELS.get((file.dataset, file.name)) if file.threat_model in threat_models else None


def load_zoo_model(file: ZooFile, metadata: DatasetMetadata) -> ModelComponents:
    """Load a RobustBench model. Its clean accuracy applies only if `metadata` has the family that it was trained on."""
    if builtin := _get_builtin_model(file):
        components = _load_builtin_model(file, builtin)
        components.clean_accuracy = builtin.clean_accuracy if metadata.family == file.dataset else None
    elif is_package_installed():
        components = load_with_package(file)
    else:
        builtin_names = ", ".join(name for dataset, name in BUILTIN_MODELS if dataset == file.dataset)
        raise BenchError(
            f"{ROBUSTBENCH_PREFIX}{file.name} needs the robustbench package: {INSTALL_COMMAND}\n"
            f"Without it, these models load for {file.dataset}: {builtin_names}."
        )
    suffix = "" if file.threat_model == DEFAULT_THREAT_MODEL else f":{file.threat_model}"
    classes = get_wordnet_ids() if file.dataset == "imagenet" else None
    return replace(components, name=ROBUSTBENCH_PREFIX + file.name + suffix, family=file.dataset, classes=classes)


def _load_builtin_model(file: ZooFile, builtin: BuiltinZooModel) -> ModelComponents:
    if builtin.drive_id is None:
        return load_timm_model(builtin.architecture, pretrained=True)
    components = build_untrained(builtin.architecture, CLASS_COUNTS[file.dataset], channels=3, image_size=None)
    if not file.exists():
        check_drive_download(builtin.drive_id, file.path, components.network)
        if not is_package_installed():
            raise BenchError(
                f"There is no file {file.path}. Save https://drive.google.com/uc?id={builtin.drive_id} under "
                "that name, pass RobustBench's model directory with :dir=PATH, or let RobustBench download "
                f"it: {INSTALL_COMMAND}"
            )
        load_with_package(file)  # Downloads the checkpoint.
    state_dict, stored_normalization = extract_normalization(read_weights(file.path))
    components.normalization = stored_normalization or builtin.normalization
    return replace(components, network=restore_network(components, state_dict, file.path))
