"""Load a pretrained torchvision classifier with the preprocessing of its weights."""

from pathlib import Path
from typing import Any

import torch

from bench.data.base import Preprocess
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.catalog import TORCHVISION_PREFIX
from bench.models.components import ModelComponents, Normalization, with_input_size
from bench.models.downloads import check_download
from bench.models.torch_file import read_torch_file
from bench.utils.errors import BenchError, make_unknown_name_error


def load_torchvision_model(spec: str, image_size: int | None) -> ModelComponents:
    """Create a torchvision classifier with its pretrained weights, which are downloaded on first use.

    Args:
        spec: `torchvision:NAME` for the default weights, or `torchvision:NAME.WEIGHTS`.
        image_size: The input size in pixels, or None for that of the weights.
    """
    from unittest.mock import patch

    import torchvision
    from torchvision import models

    name, _, weights_name = spec.removeprefix(TORCHVISION_PREFIX).partition(".")
    if name not in (classifier_names := models.list_models(models)):
        raise make_unknown_name_error("torchvision classifier", name, classifier_names)
    weights_by_name = models.get_model_weights(name).__members__
    if (weights := weights_by_name.get(weights_name.upper() or "DEFAULT")) is None:
        raise make_unknown_name_error(f"weights of {name}", weights_name, weights_by_name)
    state_dict = read_torch_file(_download_weights(weights))
    # The builder configures the network for these weights, but it would read their file with an unrestricted unpickler.
    with patch.object(weights, "get_state_dict", return_value=state_dict):
        network = models.get_model(name, weights=weights)
    transform = weights.transforms()
    (size,), (resized_edge,) = transform.crop_size, transform.resize_size
    return ModelComponents(
        name=f"{TORCHVISION_PREFIX}{name}.{weights.name}",
        network=network,
        preprocess=with_input_size(Preprocess(size, size / resized_edge, transform.interpolation.value), image_size),
        normalization=Normalization(tuple(transform.mean), tuple(transform.std)),
        classes=get_wordnet_ids(),
        code=torchvision.__version__,
    )


def _download_weights(weights: Any) -> Path:
    """Return the file of `weights` in torchvision's own cache, and download it if it is missing."""
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    if not path.is_file():
        check_download(weights.url, round(weights.meta["_file_size"] * 2**20), path.parent)
        hash_match = torch.hub.HASH_REGEX.search(path.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(weights.url, str(path), hash_match[1] if hash_match else None)
        except (OSError, RuntimeError) as error:
            raise BenchError(
                f"Cannot download {weights.url}: {error}\nWithout network access, copy that file to {path}."
            ) from error
    return path
