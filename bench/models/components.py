"""The result of every loader: a network with its preprocessing and declared properties."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import nn

from bench.data.base import Preprocess
from bench.utils.errors import BenchError

if TYPE_CHECKING:
    from bench.models.clip.text_tower import TextTower

MAX_INPUT_SIZE = 4096


@dataclass(frozen=True)
class Normalization:
    """The mean and standard deviation for images in [0, 1]. Each has one value, or one per channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


IDENTITY_NORMALIZATION = Normalization((0.0,), (1.0,))
CENTERED_NORMALIZATION = Normalization((0.5,), (0.5,))
IMAGENET_NORMALIZATION = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


@dataclass(kw_only=True)
class ModelComponents:
    """The components from which `assemble_model` builds a `Model`.

    Attributes:
        name: The model's name in tables and messages.
        network: The module that maps normalized images to logits.
        preprocess: The input size, crop, interpolation and channel count that the network expects.
        normalization: The input normalization that the network was trained with.
        architecture: The name from which the network can be rebuilt, if there is one.
        autoencoder: The autoencoder for `Model.reconstruct`.
        projection: The projection head of a contrastive loss.
        text_tower: The text side of a CLIP model.
        recipe: The training recipe, or "pretrained" for weights that `bench train` did not produce.
        classes: The class name of each output.
        family: The family of the training dataset.
        clean_accuracy: The accuracy in percent, only if it was measured on the source domain of the run's dataset.
        note: Text for the caption of every table that uses this model.
        code: Everything besides the layers that determines the network's behavior. It is hashed into the cache key.
    """

    name: str
    network: nn.Module
    preprocess: Preprocess
    normalization: Normalization
    architecture: str | None = None
    autoencoder: nn.Module | None = None
    projection: nn.Module | None = None
    text_tower: TextTower | None = None
    recipe: str = "pretrained"
    classes: tuple[str, ...] | None = None
    family: str | None = None
    clean_accuracy: float | None = None
    note: str = ""
    code: Any = None


def with_input_size(preprocess: Preprocess, size: int | None) -> Preprocess:
    """Return `preprocess` for the input size `size`. A center crop is specific to its size, so a change removes it."""
    if size is None or size == preprocess.size:
        return preprocess
    if not 1 <= size <= MAX_INPUT_SIZE:
        raise BenchError(f"A model's input size must be 1 to {MAX_INPUT_SIZE} pixels, got {size}.")
    return replace(preprocess, size=size, crop=1.0)
