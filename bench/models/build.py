"""Build the initial model for a training job."""

from dataclasses import replace

from torch import nn

from bench.data.base import DatasetMetadata
from bench.models.architectures.blocks import find_last_layer
from bench.models.architectures.classifiers import make_projection_head
from bench.models.architectures.rotation import add_rotation_branch, split_state_dict
from bench.models.catalog import DEEPLAB, SEGMENTERS, TIMM_PREFIX, check_architecture, check_task
from bench.models.components import ModelComponents, with_input_size
from bench.models.loaders.dispatch import load_components, seed_global_rngs
from bench.models.loaders.timm_models import load_timm_model
from bench.models.loaders.untrained import build_untrained
from bench.models.model import Model
from bench.models.probe import assemble_model
from bench.models.weights import StateDict, load_strictly


def build_model(
    architecture: str,
    metadata: DatasetMetadata,
    *,
    pretext_task_count: int = 0,
    steered: bool = False,
    projection: bool = False,
    init: str | None = None,
    image_size: int | None = None,
) -> Model:
    """Build a model in train mode, with one output per class.

    Args:
        architecture: A built-in architecture name, or `timm:NAME`, which starts from its pretrained weights.
        metadata: The metadata of the dataset to train on.
        pretext_task_count: The number of tasks that the rotation branch learns. With 0, there is no such branch.
        steered: Whether to add SSDN's steering layer to the classifier branch.
        projection: Whether to add a projection head.
        init: The model spec of the initial weights. Weights that it lacks are drawn from torch's global RNG.
        image_size: The input size in pixels. The default is the dataset's, or else the architecture's.
    """
    check_architecture(architecture)
    check_task(architecture, metadata)
    class_count = len(metadata.classes)
    if image_size is None and architecture not in SEGMENTERS:  # Segmentation networks accept any image size.
        image_size = metadata.side
    rotation_state: StateDict = {}
    if init is not None:
        components, rotation_state = _load_initial_weights(init, architecture, metadata, image_size)
    elif architecture.startswith(TIMM_PREFIX):
        components = load_timm_model(architecture, pretrained=True, class_count=class_count, image_size=image_size)
    else:
        components = build_untrained(architecture, class_count, metadata.channels, image_size)
    if projection:
        components.projection = make_projection_head(components.network)
    if pretext_task_count:
        components.network = branched = add_rotation_branch(
            components.network, architecture, pretext_task_count, steered=steered
        )
        if rotation_state:
            load_strictly(branched.rotation, rotation_state, f"The rotation branch of {init} does not match the recipe")
    return assemble_model(components, metadata, image_size)[0].train()


def _load_initial_weights(
    init: str, architecture: str, metadata: DatasetMetadata, size: int | None
) -> tuple[ModelComponents, StateDict]:
    """Return the unbranched network with the weights of `init`, and the state dict of its rotation branch."""
    with seed_global_rngs():
        pretrained = load_components(init, metadata)
    state_dict, rotation_state = split_state_dict(pretrained.network.state_dict())
    is_backbone = architecture == DEEPLAB and "fc.weight" in state_dict
    size = size if is_backbone else size or pretrained.preprocess.size
    components = build_untrained(architecture, len(metadata.classes), pretrained.preprocess.channels, size)
    components.normalization = pretrained.normalization
    if is_backbone:
        state_dict = {key: tensor for key, tensor in state_dict.items() if not key.startswith("fc.")}
        load_strictly(components.network.get_submodule("backbone"), state_dict, f"{init} is not a ResNet-50")
        return components, {}
    head_name, head = find_last_layer(components.network, nn.Conv2d if architecture in SEGMENTERS else nn.Linear)
    # A head that was trained on other classes keeps its random initialization.
    weight = state_dict.get(f"{head_name}.weight")
    has_other_classes = pretrained.classes not in (None, metadata.classes)
    if weight is not None and (len(weight) != len(metadata.classes) or has_other_classes):
        state_dict = state_dict | head.state_dict(prefix=f"{head_name}.")
    load_strictly(components.network, state_dict, f"{init} does not match {architecture}")
    preprocess = with_input_size(pretrained.preprocess, components.preprocess.size)
    return replace(components, preprocess=preprocess), rotation_state
