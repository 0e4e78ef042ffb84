"""Networks with a second branch that predicts rotations, or another pretext task."""

from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.models.architectures.blocks import find_last_layer, make_sequential
from bench.models.components import ModelComponents
from bench.models.weights import StateDict, load_strictly, select_prefix
from bench.transforms.pretext import CLASSES_PER_TASK
from bench.utils.errors import BenchError

# The branch starts at the first of these layers that a network has: its last stage, or LeNet's linear layers.
BRANCH_START_LAYERS = ("layer4", "layer3", "stage3", "stage_3", "block3", "flatten")
STEERING_KERNEL_COUNT = 4


class BranchedNetwork(nn.Module):
    """A shared trunk followed by a classifier branch and a rotation branch. `forward` runs only the classifier."""

    def __init__(self, trunk: nn.Module, classifier: nn.Module, rotation: nn.Module) -> None:
        super().__init__()
        self.trunk, self.classifier, self.rotation = trunk, classifier, rotation

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.trunk(images))


class SteeringLayer(nn.Module):
    """An approximation of SSDN: a residual 3×3 convolution whose kernel the rotation branch mixes for each image."""

    def __init__(self, trunk: nn.Module, rotation: nn.Sequential) -> None:
        super().__init__()
        channels = find_last_layer(trunk, nn.Conv2d)[1].out_channels
        self.candidates = nn.Conv2d(channels, STEERING_KERNEL_COUNT * channels, 3, padding=1, bias=False)
        self.gate = nn.Linear(find_last_layer(rotation, nn.Linear)[1].in_features, STEERING_KERNEL_COUNT)
        self._rotation_layers = list(rotation)[:-1]  # A plain list keeps these weights from being saved twice.

    def forward(self, encoded: Tensor) -> Tensor:
        features = encoded
        for layer in self._rotation_layers:
            features = layer(features)
        # Mixing the outputs of the candidate kernels equals convolving with their mixture.
        outputs = self.candidates(encoded).unflatten(1, (STEERING_KERNEL_COUNT, -1))
        return encoded + torch.einsum("nk,nkchw->nchw", self.gate(features).softmax(1), outputs)


def add_rotation_branch(network: nn.Module, architecture: str, task_count: int, *, steered: bool) -> BranchedNetwork:
    """Split a network into a trunk and a classifier, and add a copy of the classifier with a new last layer.

    Args:
        network: An `nn.Sequential` that has one of the `BRANCH_START_LAYERS`. The result shares its layers.
        architecture: The network's name, for error messages.
        task_count: The number of pretext tasks. The new layer has four outputs per task.
        steered: Whether to prepend a `SteeringLayer` to the classifier.
    """
    names = [name for name, _ in network.named_children()]
    split_index = next((names.index(name) for name in BRANCH_START_LAYERS if name in names), None)
    if not isinstance(network, nn.Sequential) or split_index is None:
        raise BenchError(
            f"{architecture} does not support a rotation branch. Use a ResNet (built-in or timm's), WRN, "
            "ResNeXt or LeNet, or a factory whose network has `trunk`, `classifier` and `rotation` modules."
        )
    trunk, classifier = network[:split_index], network[split_index:]
    rotation = deepcopy(classifier)
    rotation[-1] = nn.Linear(find_last_layer(rotation, nn.Linear)[1].in_features, CLASSES_PER_TASK * task_count)
    if steered:
        classifier = make_sequential(steering=SteeringLayer(trunk, rotation), **dict(classifier.named_children()))
    return BranchedNetwork(trunk, classifier, rotation)


def split_state_dict(state_dict: StateDict) -> tuple[StateDict, StateDict]:
    """Return the state dict of the unbranched network, and that of the rotation branch (empty if there is none)."""
    if not any(key.startswith("trunk.") for key in state_dict):
        return state_dict, {}
    unbranched_state = {
        key.partition(".")[2] if key.startswith(("trunk.", "classifier.")) else key: tensor
        for key, tensor in state_dict.items()
        if not key.startswith("rotation.")
    }
    return unbranched_state, select_prefix("rotation.", state_dict)


def restore_network(components: ModelComponents, state_dict: StateDict, path: Path, task_count: int = 1) -> nn.Module:
    """Load weights into `components.network`, and return it, with a rotation branch if the weights include one.

    Args:
        components: The components of an untrained, unbranched network.
        state_dict: The weights to load.
        path: The file that the weights came from, for error messages.
        task_count: The number of pretext tasks of the rotation branch.
    """
    unbranched_state, rotation_state = split_state_dict(state_dict)
    steering_state = select_prefix("steering.", unbranched_state)
    unbranched_state = {key: tensor for key, tensor in unbranched_state.items() if not key.startswith("steering.")}
    error_prefix = f"{path} does not match {components.architecture}"
    load_strictly(components.network, unbranched_state, error_prefix)
    if not rotation_state:
        return components.network
    branched = add_rotation_branch(
        components.network, str(components.architecture), task_count, steered=bool(steering_state)
    )
    if steering_state:
        load_strictly(branched.classifier.get_submodule("steering"), steering_state, error_prefix)
    load_strictly(branched.rotation, rotation_state, f"The rotation branch in {error_prefix}")
    return branched
