"""Assemble a `Model`, and run forward passes to validate the network and to find its logits and its head."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.data.base import DatasetMetadata
from bench.models.components import ModelComponents
from bench.models.model import Model
from bench.models.outputs import OUTPUT_HINT, OutputFormat, OutputPath, list_output_tensors
from bench.utils.errors import BenchError

PROBE_BATCH_SIZE = 2
DEFAULT_IMAGE_SIZES = {"classification": 224, "segmentation": 64}
LOGIT_KEYS = ("logits", "logit", "out")


class LayerCall(NamedTuple):
    """One call of a linear layer or a convolution."""

    name: str
    is_linear: bool
    input: Tensor
    output: Tensor


def assemble_model(
    components: ModelComponents, metadata: DatasetMetadata, image_size: int | tuple[int, int] | None = None
) -> tuple[Model, int]:
    """Build a `Model` and check that it returns finite logits of the right shape.

    Args:
        components: The result of a loader.
        metadata: The metadata of the dataset, whose task determines the expected shape of the logits.
        image_size: The edge length, or the height and width, of the probe images, if the model declares no input size.
            The default is the dataset's.

    Returns:
        The model in eval mode, and its number of outputs.
    """
    name, preprocess, channels = components.name, components.preprocess, components.preprocess.channels
    mean, std = components.normalization.mean, components.normalization.std
    if {len(mean), len(std)} - {1, channels}:
        raise BenchError(f"{name} takes {channels} channel(s), got {mean=} and {std=}. Use 1 value or 1 per channel.")
    modules = {name: getattr(components, name) for name in ("autoencoder", "projection", "text_tower")}
    model = Model(components.network, preprocess=preprocess, mean=mean, std=std, **modules).eval()
    size = preprocess.size or image_size or metadata.side or DEFAULT_IMAGE_SIZES[metadata.task]
    shape = (size, size) if isinstance(size, int) else size
    images = torch.rand(PROBE_BATCH_SIZE, channels, *shape, generator=torch.Generator().manual_seed(0))
    try:
        try:
            output, calls = _trace_forward(model, images)
        except RuntimeError:  # `.view` on activations requires the default memory format.
            model.channels_last = False
            output, calls = _trace_forward(model, images)
        if model.autoencoder is not None:
            model.reconstruct(images)
    except Exception as error:  # A user's network can raise any exception.
        raise BenchError(
            f"{name} fails on a batch of shape {list(images.shape)}: {type(error).__name__}: {error}\n"
            "If it takes other images, declare its size and channels."
        ) from error
    class_count, is_dense = len(metadata.classes), metadata.task == "segmentation"
    eval_path, raw_logits = _find_logits(output, calls, class_count, name)
    output_format = OutputFormat(eval_path, is_dense=is_dense)
    logits = output_format.convert_logits(raw_logits, images.shape[2:])
    spatial_shape, unit = (shape, "pixel") if is_dense else ((), "image")
    if logits.ndim < 2 or (len(logits), *logits.shape[2:]) != (len(images), *spatial_shape):
        raise BenchError(
            f"{name} returns {list(raw_logits.shape)} for {list(images.shape)}, not logits for each {unit}."
        )
    if not logits.isfinite().all():
        raise BenchError(f"{name} returns NaN or infinite logits. Check its weights and normalization.")
    if _is_probability(raw_logits, calls):
        raise BenchError(f"{name} returns probabilities. Methods need logits: remove its softmax or sigmoid.")
    model.head_name = _find_head(raw_logits, calls, is_dense)
    output_format = replace(output_format, is_binary=(logits.shape[1], class_count) == (1, 2))
    if components.architecture is None:  # The known architectures need neither of these passes.
        output_format = replace(
            output_format,
            train_path=_find_train_path(model, images, raw_logits, class_count),
            needs_two_images=not _supports_single_image(model, images[:1], eval_path, raw_logits),
        )
    model.output_format = output_format
    return model, 2 if output_format.is_binary else logits.shape[1]


@torch.no_grad()
def _trace_forward(model: Model, images: Tensor) -> tuple[Any, list[LayerCall]]:
    """Return the network's unprocessed output, and the calls of its linear layers and convolutions in order."""
    # Both memory formats are identical for single-channel images, so only channels-last weights expose a `.view`.
    tensors = {
        name: weight.to(memory_format=torch.channels_last)
        for name, weight in model.network.named_parameters()
        if model.channels_last and weight.ndim == 4
    }
    if model.network.training:
        tensors |= {name: buffer.clone() for name, buffer in model.network.named_buffers()}
    calls: list[LayerCall] = []

    def record_call(name: str, layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if calls and not calls[-1].is_linear:  # Only the last convolution is used, and activations are large.
            calls.pop()
        calls.append(LayerCall(name, isinstance(layer, nn.Linear), arguments[0], output))

    with ExitStack() as hooks:
        for name, layer in model.network.named_modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_hook(partial(record_call, name)))
        return torch.func.functional_call(model.network, tensors, (model.normalize(images),)), calls


def _have_equal_values(first: Tensor, second: Tensor) -> bool:
    return first.numel() == second.numel() and torch.allclose(first.flatten(), second.flatten(), equal_nan=True)


def _is_probability(tensor: Tensor, calls: list[LayerCall]) -> bool:
    """Return whether `tensor` sums to 1 over the classes, or is the sigmoid of the last layer's output."""
    if tensor.ndim > 1 and tensor.min() >= 0 and torch.allclose(tensor.sum(1), torch.ones(())):
        return True
    return bool(calls) and _have_equal_values(tensor, calls[-1].output.sigmoid())


def _find_logits(
    output: Any, calls: list[LayerCall], class_count: int, name: str, expected: Sequence[Tensor] = ()
) -> tuple[OutputPath, Tensor]:
    """Return the path and the value of the logits in `output`. Raise `BenchError` if that would be a guess.

    Args:
        output: The network's output.
        calls: The layer calls that produced it.
        class_count: The number of classes of the dataset.
        name: The model's name, for error messages.
        expected: Tensors that are known to be the logits, such as those of another pass.
    """
    tensors = {path: tensor for path, tensor in list_output_tensors(output) if tensor.ndim or not path}
    criteria: list[Callable[[OutputPath, Tensor], bool]] = [
        lambda _, tensor: any(_have_equal_values(tensor, value) for value in expected),
        lambda path, _: any(key in LOGIT_KEYS for key in path[-1:]),
        lambda _, tensor: not _is_probability(tensor, calls),
        lambda _, tensor: not any(_have_equal_values(tensor, call.input) for call in calls),  # These are features.
        lambda _, tensor: tensor.shape[1:2] == (class_count,),
        lambda _, tensor: tensor.ndim <= 2,
    ]
    for criterion in criteria:
        tensors = {path: tensor for path, tensor in tensors.items() if criterion(path, tensor)} or tensors
    first_match = next(iter(tensors.items()), None)
    if first_match is None or not all(_have_equal_values(first_match[1], tensor) for tensor in tensors.values()):
        shapes = [list(tensor.shape) for tensor in tensors.values()]
        raise BenchError(
            f"{name} returns a {type(output).__name__} in which {len(tensors)} tensors could be the logits "
            f"(shapes: {shapes}). {OUTPUT_HINT}"
        )
    return first_match


def _find_head(logits: Tensor, calls: list[LayerCall], is_dense: bool) -> str | None:
    """Return the name of the head, or None if there is no head.

    In classification, the head is the linear layer that returns the logits, or else the last linear layer to run,
    provided that its output has their size. In segmentation, it is the last convolution to run, or the outermost
    module named `classifier` that contains it.
    """
    if is_dense:
        return re.sub(r"\bclassifier\..*", "classifier", calls[-1].name) if calls else None
    linear_calls = [call for call in calls if call.is_linear]
    for call in ([call for call in linear_calls if _have_equal_values(call.output, logits)] or linear_calls)[-1:]:
        if call.input.ndim == 2 and (len(call.output), call.output.numel()) == (len(logits), logits.numel()):
            return call.name
    return None


def _find_train_path(model: Model, images: Tensor, eval_logits: Tensor, class_count: int) -> OutputPath | None:
    """Return the path of the logits in train mode, or None. A failure here affects only methods that use that mode."""
    with suppress(Exception), _use_train_control_flow(model.network):
        output, calls = _trace_forward(model, images)
        head_outputs = [call.output for call in calls if call.name == model.head_name]
        return _find_logits(output, calls, class_count, "", [eval_logits, *head_outputs])[0]
    return None


@contextmanager
def _use_train_control_flow(network: nn.Module) -> Iterator[None]:
    """Put `network` in train mode, except for leaf layers such as BatchNorm and dropout."""
    for module in network.modules():
        module.training = any(True for _ in module.children())
    try:
        yield
    finally:
        network.eval()


def _supports_single_image(model: Model, image: Tensor, path: OutputPath, batch_logits: Tensor) -> bool:
    """Return whether the logits and the features of one image have a batch dimension."""
    with suppress(Exception):  # A layer after a `squeeze` can raise any exception.
        output, calls = _trace_forward(model, image)
        has_batch_dimension = dict(list_output_tensors(output))[path].shape == batch_logits[:1].shape
        return has_batch_dimension and all(call.input.ndim > 1 for call in calls)
    return False
