"""The training recipes and their default settings. This module must not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal, Self

from bench.api.parameters import Count, NonNegative, Parameter, Range, Whole
from bench.data.base import LARGE_IMAGE_SIZE, DatasetMetadata
from bench.utils.errors import make_unknown_name_error


@dataclass(frozen=True)
class Recipe:
    """The components and losses of a training procedure.

    Attributes:
        summary: The description in `bench list recipes`.
        pretext: The pretext tasks of the rotation branch. If empty, there is no such branch.
        rotated_classes: Whether the classification loss includes the rotated images.
        steered: Whether the rotation branch mixes kernels of the classifier branch, as in SSDN.
        distilled: Whether the model is distilled from a teacher.
        autoencoder: The kind of autoencoder. With "vq", the classifier is trained on its reconstructions.
        augmentation: The augmentation that is added to the dataset's own.
        contrastive: Whether a natural model is trained further, with a projection head and SimCLR's loss.
    """

    summary: str
    pretext: tuple[str, ...] = ()
    rotated_classes: bool = False
    steered: bool = False
    distilled: bool = False
    autoencoder: Literal["vq", "denoising"] | None = None
    augmentation: Literal["autoaugment", "patch-gaussian", "augmix"] | None = None
    contrastive: bool = False


_JT = Recipe("joint training with a rotation branch", ("rotation",))
_TTCP = replace(_JT, summary="a VQ autoencoder, a teacher, then a jt student", distilled=True, autoencoder="vq")
RECIPES = {
    "natural": Recipe("cross-entropy only"),
    "jt": _JT,
    "jt-rotated": replace(_JT, summary="jt, with the class loss also on rotated images", rotated_classes=True),
    "ttcp++": _TTCP,
    "ttcp++-rotated": replace(
        _TTCP, summary="ttcp++, with the class loss also on rotated images", rotated_classes=True
    ),
    "ttcp++-crop": replace(_TTCP, summary="ttcp++, predicting corner crops instead of rotations", pretext=("crop",)),
    "ttcp++-rot+crop": replace(_TTCP, summary="ttcp++, predicting crops and rotations", pretext=("crop", "rotation")),
    "kd": Recipe("knowledge distillation from a teacher", distilled=True),
    "vq": Recipe("a VQ autoencoder, then a classifier of its reconstructions", autoencoder="vq"),
    "vq+kd": Recipe("vq, with knowledge distillation from a teacher", distilled=True, autoencoder="vq"),
    "dae": Recipe("natural, preceded by a denoising autoencoder", autoencoder="denoising"),
    "ssdn": replace(_JT, summary="jt, with kernels that the rotation branch mixes (our approximation)", steered=True),
    "autoaugment": Recipe("with AutoAugment's policy", augmentation="autoaugment"),
    "patch-gaussian": Recipe("with a patch of Gaussian noise", augmentation="patch-gaussian"),
    "augmix": Recipe("with AugMix and its consistency loss", augmentation="augmix"),
    "contrastive": Recipe("natural, continued with SimCLR's loss and a projection head", contrastive=True),
}


def find_recipe(name: str) -> Recipe:
    """Return the recipe called `name`, or raise `BenchError`."""
    if name not in RECIPES:
        raise make_unknown_name_error("recipe", name, RECIPES)
    return RECIPES[name]


def is_recipe_compatible(trained_recipe: str, required_recipe: str) -> bool:
    """Return whether a model trained with `trained_recipe` has every feature that `required_recipe` adds to natural.

    The training of external weights, whose recipe is "pretrained", is unknown, so they are always accepted.
    """
    if trained_recipe not in RECIPES:
        return True
    default, actual, required = map(vars, (RECIPES["natural"], RECIPES[trained_recipe], find_recipe(required_recipe)))
    return all(required[name] in (default[name], actual[name]) for name in default if name != "summary")


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The training hyperparameters. Checkpoints store these field names, and `bench train --set` accepts them."""

    epochs: Whole = 150
    batch_size: Count = 128
    optimizer: Literal["sgd", "nesterov", "adam"] = "sgd"
    lr: NonNegative = 0.1
    weight_decay: NonNegative = 5e-4
    schedule: Literal["ttt", "thirds", "wide", "cosine", "constant"] = "ttt"
    # The input of the pretext loss: all four rotations, one rotation of a second crop, or one of the same crop.
    rotations: Literal["all", "one", "same"] = "all"
    probe_images: Whole = 0  # The maximum number of images to which an untrained head is fitted before training.
    kd_weight: NonNegative = 1.0
    autoencoder_epochs: Whole = 100
    autoencoder_lr: NonNegative = 1e-3
    width: Annotated[int, Range(1, 2048)] = 128
    codes: Annotated[int, Range(1, 65536)] = 512
    code_size: Annotated[int, Range(1, 2048)] = 512
    downsamples: Annotated[int, Range(1, 6)] = 2
    commitment: NonNegative = 0.25
    reconstruction_weight: NonNegative = 16.0
    input_noise: NonNegative = 0.1  # The standard deviation of the noise that the denoising autoencoder removes.

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Return a copy with `overrides`, whose values may be text. Raise `BenchError` for an invalid name or value."""
        parameters = {field.name: Parameter(field.name, field.default, field.type) for field in fields(self)}
        if unknown_names := [name for name in overrides if name not in parameters]:
            raise make_unknown_name_error("training setting", unknown_names[0], parameters)
        return replace(self, **{name: parameters[name].parse(value) for name, value in overrides.items()})


# The milestones, as fractions of the total step count, and the factor by which the learning rate decays at each.
STEP_SCHEDULES = {"ttt": ((1 / 2, 5 / 6), 0.1), "thirds": ((1 / 3, 2 / 3), 0.1), "wide": ((0.3, 0.6, 0.8), 0.2)}


def get_default_settings(
    architecture: str, recipe: Recipe, metadata: DatasetMetadata, image_size: int, is_pretrained: bool
) -> TrainingSettings:
    """Return the default settings for training a classifier, which follow the papers where they give any.

    Args:
        architecture: The architecture name.
        recipe: The recipe to train with.
        metadata: The metadata of the training dataset.
        image_size: The model's input size in pixels.
        is_pretrained: Whether training starts from pretrained weights.
    """
    settings = TrainingSettings()
    if architecture.startswith("lenet"):
        settings = TrainingSettings(epochs=20, optimizer="adam", lr=1e-3, weight_decay=0.0, schedule="constant")
    elif metadata.family == "mnist":  # For example the teacher. MNIST needs far fewer than CIFAR's 150 epochs.
        settings = TrainingSettings(epochs=10, schedule="cosine")
    elif image_size > LARGE_IMAGE_SIZE:
        batch_size = 256 if metadata.family == "imagenet" else 64
        settings = TrainingSettings(
            epochs=90, batch_size=batch_size, weight_decay=1e-4, schedule="thirds", rotations="one"
        )
    elif architecture.startswith("wrn28-10"):
        settings = TrainingSettings(epochs=200, optimizer="nesterov", schedule="wide")
    elif architecture.startswith("wrn"):
        settings = TrainingSettings(epochs=100, optimizer="nesterov", schedule="cosine")
    elif architecture == "resnet26-bn":
        settings = TrainingSettings(epochs=75)
    if recipe.contrastive:
        settings = replace(settings, schedule="cosine")
        if architecture == "resnet50-cifar":
            settings = replace(settings, epochs=500, batch_size=256, lr=1.0, weight_decay=1e-4)
    if is_pretrained and settings.optimizer != "adam":
        settings = replace(settings, epochs=10, lr=1e-3, schedule="cosine", probe_images=5000)
    if metadata.family in ("mnist", "mnist-demo"):
        settings = replace(settings, autoencoder_epochs=10, autoencoder_lr=5e-3, width=16, codes=128, code_size=8)
    if metadata.family == "mnist-demo" and architecture.startswith("lenet"):
        settings = _apply_demo_settings(settings, recipe)
    return settings


def _apply_demo_settings(settings: TrainingSettings, recipe: Recipe) -> TrainingSettings:
    """Tune for a short first run on the demo's 4,000 images, which give few steps per epoch."""
    settings = replace(settings, epochs=5, batch_size=64, lr=6e-3, schedule="cosine", rotations="same")
    settings = replace(settings, kd_weight=0.1, autoencoder_epochs=5, autoencoder_lr=1e-2)
    if recipe.autoencoder == "vq":
        return replace(settings, lr=8e-3)
    if recipe.pretext:
        return replace(settings, epochs=8, lr=8e-3)
    return replace(settings, epochs=4, lr=3e-3) if recipe.contrastive else settings


def get_default_teacher(architecture: str, metadata: DatasetMetadata) -> str:
    """Return the model spec of the teacher for the dataset's family, or else the student's own `architecture`."""
    teachers = {"mnist": "resnet18", "imagenet": "timm:resnet152.tv_in1k"}
    teachers |= dict.fromkeys(("cifar10", "cifar100", "tiny-imagenet"), "wrn28-10")
    return teachers.get(metadata.family, architecture)


def describe() -> list[tuple[str, str]]:
    """Return the (name, description) rows of `bench list recipes`."""
    return [(name, recipe.summary) for name, recipe in RECIPES.items()]
