"""Convert the state-dict keys of other projects to those of the built-in architectures."""

import re

from bench.models.weights import StateDict

BACKBONE_PREFIX_PATTERN = re.compile(r"^(backbone|encoder|feature_extractor|model|net)\.(module\.)?")
TTT_LAYER_NAMES = {"conv1": "stem", "layer1": "stage1", "layer2": "stage2", "layer3": "stage3", "bn": "norm"}
TTT_HEAD_LAYER_NAMES = {"0": "stage3", "1": "norm", "5": "fc"}
TTT_TRUNK_LAYERS = ("stem", "stage1", "stage2")


def convert_keys(state_dict: StateDict) -> StateDict:
    """Return `state_dict` with the built-in key names, and without the heads that only training uses."""
    if "inc.double_conv.0.weight" in state_dict:
        return {_convert_unet_key(key): tensor for key, tensor in state_dict.items()}
    if {"backbone.conv1.weight", "classifier.0.project.0.weight"} <= state_dict.keys():  # DeepLabv3
        return {key: tensor for key, tensor in state_dict.items() if not key.startswith("aux_classifier.")}
    backbone_state = {
        BACKBONE_PREFIX_PATTERN.sub("", key).replace(".shortcut.", ".downsample."): tensor
        for key, tensor in state_dict.items()
        if BACKBONE_PREFIX_PATTERN.match(key)
    }
    head_state = {key: tensor for key, tensor in state_dict.items() if not BACKBONE_PREFIX_PATTERN.match(key)}
    if "fc.weight" in head_state and any(key.startswith("encoder.") for key in state_dict):
        # TeSLA and TTT++ store a contrastive `head` next to the classifier.
        head_state = {key: tensor for key, tensor in head_state.items() if not key.startswith("head.")}
    fc_state = {"fc." + key.rpartition(".")[2]: tensor for key, tensor in head_state.items()}
    is_one_layer = len(head_state) == 2 and fc_state.keys() == {"fc.weight", "fc.bias"}
    if is_one_layer and "conv1.weight" in backbone_state and "fc.weight" not in backbone_state:
        return backbone_state | fc_state
    return state_dict


def _convert_unet_key(key: str) -> str:
    """Convert a state-dict key of OptTTA's and TeSLA's U-Net."""
    key = re.sub(r"^down(\d)\.maxpool_conv\.1", r"down.\1", re.sub(r"^inc", "down.0", key))
    key = re.sub(r"^up(\d)\.conv", lambda match: f"up.{int(match[1]) - 1}", key)
    return key.replace(".double_conv", "").replace("outc.conv", "classifier")


def is_ttt_resnet(state_dict: StateDict) -> bool:
    """Return whether `state_dict` has the keys of the TTT authors' ResNet-26, which MEMO uses too."""
    return {"bn.weight", "layer3.3.bn1.weight"} <= state_dict.keys() and "layer4.0.conv1.weight" not in state_dict


def convert_ttt_keys(network_state: StateDict, head_state: StateDict) -> StateDict:
    """Return the TTT authors' ResNet-26 with the keys of `resnet26`.

    Args:
        network_state: The classifier's state dict.
        head_state: The rotation head's state dict. It is used only if it branches before stage 3, as in the paper.
            The authors' script also saves a single linear layer, untrained, for a network without the rotation task.
    """
    converted = _rename_ttt_layers(network_state, TTT_LAYER_NAMES)
    if "0.0.conv1.weight" not in head_state:
        return converted
    rotation_state = _rename_ttt_layers(head_state, TTT_HEAD_LAYER_NAMES)
    return {
        f"{'trunk' if key.startswith(TTT_TRUNK_LAYERS) else 'classifier'}.{key}": tensor
        for key, tensor in converted.items()
    } | {f"rotation.{key}": tensor for key, tensor in rotation_state.items()}


def _rename_ttt_layers(state_dict: StateDict, layer_names: dict[str, str]) -> StateDict:
    return {
        re.sub(r"^\w+", lambda match: layer_names.get(match[0], match[0]), key).replace(".bn", ".norm"): tensor
        for key, tensor in state_dict.items()
    }
