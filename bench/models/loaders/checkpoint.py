"""Write and read checkpoints: safetensors files whose header has a JSON description of the model."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save

from bench.data.base import DatasetMetadata, Preprocess
from bench.models.architectures.autoencoder import restore_autoencoder
from bench.models.architectures.classifiers import make_projection_head
from bench.models.architectures.rotation import restore_network
from bench.models.components import ModelComponents, Normalization
from bench.models.loaders.untrained import build_untrained
from bench.models.model import Model
from bench.models.weights import load_strictly, read_header, select_prefix
from bench.utils.errors import BenchError
from bench.utils.files import write_file

HEADER_KEY = "ttabench"
FORMAT_VERSION = 1


def save_checkpoint(
    path: str | Path,
    model: Model,
    *,
    architecture: str,
    recipe: str,
    metadata: DatasetMetadata,
    training: dict[str, Any],
    clean_accuracy: float | None,
    note: str = "",
    pretext_tasks: int = 1,
) -> None:
    """Write a checkpoint atomically.

    Args:
        path: The output file.
        model: The model whose network, autoencoder, projection head and preprocessing are saved.
        architecture: The name from which the network is rebuilt.
        recipe: The name of the training recipe.
        metadata: The metadata of the training dataset.
        training: Every input that determines the weights, as JSON-serializable values.
        clean_accuracy: The accuracy on held-out source images in percent, if it was measured.
        note: Text for the caption of every table that uses this model.
        pretext_tasks: The number of tasks of the rotation branch, if there is one.
    """
    description = {
        "format": FORMAT_VERSION,
        "architecture": architecture,
        "recipe": recipe,
        "facts": asdict(metadata),
        # Format 1 has no "stretch" unless it is set.
        "preprocess": {key: value for key, value in asdict(model.preprocess).items() if value is not False},
        "mean": model.mean.flatten().tolist(),
        "std": model.std.flatten().tolist(),
        "training": training,
        "clean_accuracy": clean_accuracy,
        "note": note,
        "pretext_tasks": pretext_tasks,
    }
    tensors = {
        key: tensor.to("cpu", copy=True).contiguous()
        for key, tensor in model.state_dict().items()
        if key.startswith(("network.", "autoencoder.", "projection."))
    }
    # Write from Python, so that a full disk raises the OSError that `write_file` explains.
    write_file(Path(path), save(tensors, {HEADER_KEY: json.dumps(description)}))


def is_checkpoint(path: Path) -> bool:
    """Return whether `path` was written by `save_checkpoint`."""
    return HEADER_KEY in read_header(path)


def read_description(path: Path) -> dict[str, Any]:
    """Return the JSON description that `save_checkpoint` stored, without reading any tensor."""
    try:
        description = json.loads(read_header(path)[HEADER_KEY])
        version = description["format"]
    except KeyError, TypeError, ValueError:
        raise BenchError(f"{path} has no valid '{HEADER_KEY}' header. Use a checkpoint from `bench train`.") from None
    if version != FORMAT_VERSION:
        raise BenchError(f"{path} has format {version}, but this version reads {FORMAT_VERSION}. Upgrade ttabench.")
    return description


def load_checkpoint(path: Path, metadata: DatasetMetadata) -> ModelComponents:
    """Load a checkpoint. Its clean accuracy applies only if `metadata` has the source domain that it was trained on."""
    description, state_dict = read_description(path), load_file(path)
    try:
        preprocess, classes = Preprocess(**description["preprocess"]), tuple(description["facts"]["classes"])
        components = replace(
            build_untrained(description["architecture"], len(classes), preprocess.channels, preprocess.size),
            name=path.stem,
            preprocess=preprocess,
            recipe=description["recipe"],
            classes=classes,
            clean_accuracy=description["clean_accuracy"] if description["facts"]["source"] == metadata.source else None,
            note=description["note"],
        )
        components.normalization = Normalization(tuple(description["mean"]), tuple(description["std"]))
    except (KeyError, TypeError) as error:
        raise BenchError(f"The description in {path} is damaged ({error!r}). Copy or train it again.") from error
    if projection_state := select_prefix("projection.", state_dict):
        components.projection = make_projection_head(components.network)
        load_strictly(components.projection, projection_state, f"The projection head in {path} does not match")
    network_state = select_prefix("network.", state_dict)
    components.network = restore_network(components, network_state, path, description.get("pretext_tasks", 1))
    if autoencoder_state := select_prefix("autoencoder.", state_dict):
        components.autoencoder = restore_autoencoder(autoencoder_state, path)
    return components
