"""Load a bare state dict, which has no description of its model: the specs `FILE` and `ARCH@FILE`."""

from pathlib import Path

from bench.data.base import DatasetMetadata
from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT
from bench.models.architectures.rotation import restore_network, split_state_dict
from bench.models.catalog import SEGMENTERS, TIMM_PREFIX
from bench.models.components import CENTERED_NORMALIZATION, IDENTITY_NORMALIZATION, ModelComponents, Normalization
from bench.models.loaders.detect_architecture import detect_architecture, was_trained_on_raw_cifar
from bench.models.loaders.key_conversion import convert_keys, convert_ttt_keys, is_ttt_resnet
from bench.models.loaders.spec import ModelOptions, parse_input_size, parse_normalization
from bench.models.loaders.untrained import IMAGENET_PREPROCESS, build_untrained, get_default_preprocessing
from bench.models.weights import AVERAGED_KEY_PATTERN, StateDict, read_header, read_state_dicts, select_state_dict_key
from bench.utils.errors import BenchError

# RobustBench stores a model's mean and std in the state dict, under one of these pairs of keys.
NORMALIZATION_KEYS = (("mu", "sigma"), ("normalize.mean", "normalize.std"))
HEAD_LAYERS = ("fc", "classifier", "classifier.1", "head", "head.fc")
SEGMENTATION_HEAD_LAYERS = ("classifier", "classifier.4")
STEM_LAYERS = ("conv1", "stem", "conv_1_3x3", "features.0.0", "down.0.0")


def load_state_dict_file(
    path: Path, architecture: str | None, options: ModelOptions, metadata: DatasetMetadata
) -> ModelComponents:
    """Load a state dict. Raise `BenchError` if its input size or normalization would have to be guessed.

    Args:
        path: A PyTorch or safetensors file.
        architecture: The architecture, or None to detect it from the tensors.
        options: The spec's `mean`, `std`, `size` and `weights` options, which override whatever the file implies.
        metadata: The metadata of the dataset that the model will run on.
    """
    state_dicts = read_state_dicts(path)
    selected_key = select_state_dict_key(state_dicts, options.get("weights"), path)
    state_dict = state_dicts[selected_key]
    if "codebook" in state_dict:
        raise BenchError(f"{path} is an autoencoder, not a classifier. Attach it to one: MODEL:autoencoder={path}")
    # Only ttabench's ResNet-26 has the first key, and the TTT authors' training script saves theirs under `net`.
    is_centered = any(key.endswith("stage3.0.norm1.weight") for key in state_dict)
    if is_ttt_resnet(state_dict):
        is_centered = selected_key == "net"
        state_dict = convert_ttt_keys(state_dict, state_dicts.get("head", {}) if is_centered else {})
    state_dict, stored_normalization = extract_normalization(convert_keys(state_dict))
    unbranched_state, _ = split_state_dict(state_dict)
    architecture = architecture or detect_architecture(unbranched_state)
    if architecture is None:
        raise BenchError(
            f"Cannot detect the architecture of {path} from its tensors (the first key is {next(iter(state_dict))}). "
            "Pass it as ARCH@FILE or timm:NAME@FILE, or load it in a FILE.py:factory."
        )
    class_count = (
        _find_weight_size(unbranched_state, HEAD_LAYERS, ndim=2, axis=0)
        or _find_weight_size(unbranched_state, SEGMENTATION_HEAD_LAYERS, ndim=4, axis=0)
        or len(metadata.classes)
    )
    channels = _find_weight_size(unbranched_state, STEM_LAYERS, ndim=4, axis=1) or 3
    is_timm, image_size = architecture.startswith(TIMM_PREFIX), parse_input_size(options)
    if image_size is None and not is_timm and architecture not in SEGMENTERS:
        image_size = _infer_image_size(path, architecture, class_count, metadata)
    components = build_untrained(architecture, class_count, channels, image_size)
    components.name, components.network = path.stem, restore_network(components, state_dict, path)
    normalization = parse_normalization(options) or stored_normalization or parse_normalization(read_header(path))
    if normalization is None and (is_timm or is_centered):
        normalization = components.normalization if is_timm else CENTERED_NORMALIZATION
    if normalization is None and was_trained_on_raw_cifar(unbranched_state):
        normalization = IDENTITY_NORMALIZATION
    if normalization is None:
        raise BenchError(
            f"{path} does not record its input normalization, and a wrong guess would silently lower accuracy. "
            f"Add the values used in training, such as {path}:mean=0.485/0.456/0.406:std=0.229/0.224/0.225, "
            "or :mean=0:std=1 for none."
        )
    components.normalization = normalization
    if "weights" not in options and any(map(AVERAGED_KEY_PATTERN.search, state_dicts.keys() - {selected_key})):
        components.note = (
            f"{components.note} {path.name} also has averaged weights, which :weights=ema selects.".strip()
        )
    return components


def extract_normalization(state_dict: StateDict) -> tuple[StateDict, Normalization | None]:
    """Return the state dict without RobustBench's mean and std tensors, and their values if it had them."""
    for keys in NORMALIZATION_KEYS:
        if all(key in state_dict for key in keys):
            mean, std = (tuple(state_dict[key].flatten().tolist()) for key in keys)
            weights = {key.removeprefix("model."): tensor for key, tensor in state_dict.items() if key not in keys}
            return weights, Normalization(mean, std)
    return state_dict, None


def _find_weight_size(state_dict: StateDict, layer_names: tuple[str, ...], ndim: int, axis: int) -> int | None:
    """Return the size along `axis` of the first weight among `layer_names` that has `ndim` dimensions."""
    weights = (state_dict[key] for name in layer_names if (key := f"{name}.weight") in state_dict)
    return next((weight.shape[axis] for weight in weights if weight.ndim == ndim), None)


def _infer_image_size(path: Path, architecture: str, class_count: int, metadata: DatasetMetadata) -> int | None:
    """Return the input size, or None for the architecture's default."""
    if get_default_preprocessing(architecture)[0] != IMAGENET_PREPROCESS:
        return metadata.side
    if class_count == IMAGENET_CLASS_COUNT or metadata.side in (None, IMAGENET_PREPROCESS.size):
        return None
    raise BenchError(
        f"{path} does not record whether it was trained at the {metadata.side} pixels of {metadata.name} or at "
        f"the default {IMAGENET_PREPROCESS.size}. Add :size={metadata.side} or :size={IMAGENET_PREPROCESS.size}."
    )
