"""Load a run's source model from a model spec."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch

from bench.data.base import DatasetMetadata
from bench.hashing.code import hash_code
from bench.models.catalog import check_task, is_architecture
from bench.models.class_mapping import describe_masking, get_output_indices
from bench.models.components import ModelComponents
from bench.models.downloads import intercept_downloads
from bench.models.loaders.dispatch import load_components, seed_global_rngs
from bench.models.loaders.spec import split_options
from bench.models.model import Model
from bench.models.probe import assemble_model
from bench.models.weights import hash_weights
from bench.utils.errors import BenchError

__all__ = ["SourceModel", "is_architecture", "load_source_model"]


@dataclass(frozen=True, kw_only=True)
class SourceModel:
    """A loaded model with the labels and hashes that its cells store."""

    name: str
    recipe: str
    weights: str  # hash of every tensor
    code: str  # hash of everything else that determines the logits
    model: Model
    clean_accuracy: float | None  # in percent, if one is declared for this dataset
    note: str


def load_source_model(
    spec: str,
    metadata: DatasetMetadata,
    *,
    class_map: Path | None = None,
    data_dir: Path | None = None,
    components: ModelComponents | None = None,
) -> SourceModel:
    """Load a model on the CPU in eval mode, with one logit per class of the dataset.

    Args:
        spec: A model spec in one of the `SPEC_FORMS`, with its options.
        metadata: The metadata of the dataset that the model is evaluated on.
        class_map: A JSON file that maps class names to output indices.
        data_dir: The directory in which RobustBench checkpoints are looked up first.
        components: The components of a module that the user passed from Python, which `spec` only names.
    """
    with seed_global_rngs(), intercept_downloads(spec):
        components = components or load_components(spec, metadata, data_dir)
        if components.architecture:
            check_task(components.architecture, metadata)
        model, output_count = assemble_model(components, metadata)
    model.requires_grad_()  # a factory may have frozen some layers
    weights = hash_weights(model)
    if model.text_tower is not None:
        if class_map:
            raise BenchError(
                f"{spec} classifies by the names of the classes. Remove --class-map, or rename the classes."
            )
        # The hash of the weights omits these values, because their rounding depends on the machine.
        model.text.class_features = model.text.encode_classes(model.text.templates)
        model.head.weight = model.text.logit_scale * model.text.class_features
    outputs = get_output_indices(components, output_count, metadata, class_map)
    if outputs is not None:
        model.outputs = torch.tensor(outputs)
    settings = astuple(components.preprocess), astuple(components.normalization), astuple(model.output_format)
    is_binary = model.output_format.is_binary
    binary_note = f"The model's single logit is read as that of '{metadata.classes[-1]}'." if is_binary else ""
    return SourceModel(
        name=components.name + _format_options(spec, class_map),
        recipe=components.recipe,
        weights=weights,
        code=hash_code((components.code, [*map(_describe_layer, model.modules())], *settings, outputs)),
        model=model,
        # Choosing among fewer classes is another task, with another accuracy.
        clean_accuracy=components.clean_accuracy if len(metadata.classes) == output_count else None,
        note=" ".join(filter(None, (components.note, binary_note, describe_masking(output_count, metadata)))),
    )


def _format_options(spec: str, class_map: Path | None) -> str:
    """Return the options that belong in the model's name, as in ":size=64"."""
    options = split_options(spec)[1] | ({"class-map": class_map.name} if class_map else {})
    # The loaders already put `autoencoder` and `threat` in the name, and `dir` is only a location.
    names = sorted(options.keys() - {"autoencoder", "threat", "dir"})
    return "".join(f":{name}={options[name]}" for name in names)


def _describe_layer(layer: torch.nn.Module) -> tuple[type, dict[str, Any]]:
    """Return the layer's class and its scalar settings, such as a stride, which its tensors do not show."""
    attributes = {key: value for key, value in vars(layer).items() if not key.startswith("_")}
    scalars = {key: value for key, value in attributes.items() if isinstance(value, int | float | str | tuple)}
    return type(layer), scalars
