"""Dispatch a model spec to its loader."""

import os
from contextlib import AbstractContextManager
from pathlib import Path

import torch

from bench.data.base import DatasetMetadata
from bench.models import catalog
from bench.models.architectures.autoencoder import load_autoencoder
from bench.models.clip.templates import DEFAULT_TEMPLATES
from bench.models.components import ModelComponents
from bench.models.loaders.checkpoint import is_checkpoint, load_checkpoint
from bench.models.loaders.clip_models import load_clip_model
from bench.models.loaders.factory import FACTORY_SPEC_PATTERN, load_factory_components
from bench.models.loaders.robustbench import find_zoo_file, identify_zoo_file, load_zoo_model
from bench.models.loaders.spec import ModelOptions, check_options, parse_input_size, parse_normalization, split_options
from bench.models.loaders.state_dicts import load_state_dict_file
from bench.models.loaders.timm_models import load_timm_model
from bench.models.loaders.torchvision_models import load_torchvision_model
from bench.models.loaders.transformers_models import load_transformers_model
from bench.runtime.global_state import GlobalStateGuard
from bench.utils import files
from bench.utils.errors import BenchError, make_unknown_name_error


def seed_global_rngs() -> AbstractContextManager[None]:
    """Return a context that seeds the global RNGs with 0, so that loading is deterministic, and then restores them."""
    return GlobalStateGuard(0, torch.device("cpu")).activate()


def load_components(spec: str, metadata: DatasetMetadata, data_dir: Path | None = None) -> ModelComponents:
    """Load the components of a model.

    Args:
        spec: A model spec in one of the `SPEC_FORMS`, followed by any `:key=value` options.
        metadata: The metadata of the dataset that the model will run on.
        data_dir: The data directory, which is searched for RobustBench checkpoints. None selects the default.
    """
    target, options = split_options(spec)
    autoencoder_file = options.pop("autoencoder", None)
    components = _load_classifier(target, options, metadata, data_dir)
    components.normalization = parse_normalization(options) or components.normalization
    if autoencoder_file is not None:
        path = Path(autoencoder_file).expanduser()
        components.autoencoder, components.clean_accuracy = load_autoencoder(path), None
        components.name += f"+{path.stem}"
    return components


def _load_classifier(
    target: str, options: ModelOptions, metadata: DatasetMetadata, data_dir: Path | None
) -> ModelComponents:
    if target.startswith(catalog.ROBUSTBENCH_PREFIX):
        check_options(target, options, ("dir", "dataset", "threat"))
        return load_zoo_model(find_zoo_file(target, options, metadata, files.get_data_directory(data_dir)), metadata)
    if target.startswith(catalog.CLIP_PREFIX):
        check_options(target, options, ("templates",))
        return load_clip_model(target, options.get("templates", DEFAULT_TEMPLATES), metadata)
    if match := FACTORY_SPEC_PATTERN.fullmatch(target):
        check_options(target, options, ())
        return load_factory_components(Path(match[1]).expanduser(), match[2], metadata)
    if target.startswith((catalog.TORCHVISION_PREFIX, catalog.TRANSFORMERS_PREFIX)):
        check_options(target, options, ("size",))
        load = load_torchvision_model if target.startswith(catalog.TORCHVISION_PREFIX) else load_transformers_model
        return load(target, parse_input_size(options))
    if target.startswith(catalog.TIMM_PREFIX) and "@" not in target:
        check_options(target, options, ("size",))
        return load_timm_model(target, pretrained=True, image_size=parse_input_size(options))
    architecture, path = _parse_file_target(target)
    if is_checkpoint(path):
        check_options(target, options, ())
        components = load_checkpoint(path, metadata)
        if architecture not in (None, components.architecture):
            raise BenchError(f"{path} contains a {components.architecture}, not a {architecture}. Pass only its path.")
        return components
    if architecture is None and not options and (zoo_file := identify_zoo_file(path)):
        return load_zoo_model(zoo_file, metadata)
    check_options(target, options, ("size", "weights"))
    return load_state_dict_file(path, architecture, options, metadata)


def _parse_file_target(target: str) -> tuple[str | None, Path]:
    """Split `FILE` or `ARCH@FILE` into the architecture, if there is one, and the path."""
    path = Path(target).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long before Python 3.14)
        return None, path
    architecture, separator, filename = target.partition("@")
    if separator and not {"/", "\\"} & set(architecture):
        catalog.check_architecture(architecture)
        return architecture, Path(filename).expanduser()
    if catalog.is_architecture(target):
        raise BenchError(f"{target} has no weights. Train it with `bench train`, or pass {target}@FILE.")
    if path.suffix == ".py":
        raise BenchError(f"The model spec {target} has no function name. Append it, as in {target}:factory")
    if path.suffix or len(path.parts) > 1:
        raise BenchError(f"There is no file {path}. Check the path, or see `bench list models`.")
    raise make_unknown_name_error("model", target, [*catalog.ARCHITECTURES, *catalog.SPEC_FORMS])
