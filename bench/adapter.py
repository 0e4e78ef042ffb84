"""Run a method on the user's own module, one batch at a time, through the driver that a sweep uses."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.api.method import Method, resolve_function
from bench.api.prediction import Prediction
from bench.api.stream import Batch
from bench.config.sweep_config import build_sweep_config
from bench.data.base import DatasetMetadata, Preprocess
from bench.data.catalog import open_dataset
from bench.data.in_memory import describe_images
from bench.engine.driver import Driver
from bench.engine.driver_factory import DriverFactory, MethodSetup
from bench.engine.scheduler import count_shards, uses_single_thread
from bench.engine.setup_cache import SetupCache
from bench.engine.sharded_driver import ShardedDriver
from bench.hashing.code import get_dependencies
from bench.models.components import ModelComponents, Normalization
from bench.models.loaders.dispatch import seed_global_rngs
from bench.models.loaders.in_memory import copy_network
from bench.models.model import Model
from bench.models.probe import assemble_model
from bench.models.source import load_source_model
from bench.planning.method_config import expand_method_configs
from bench.planning.source_models import describe_unmet_requirement
from bench.plugins import find_method, import_installed_methods
from bench.runtime.thread_pool import use_single_thread
from bench.schema.constants import TASKS
from bench.streams.batch_loader import match_input_format
from bench.streams.source_batches import SourceBatches
from bench.transforms.augment import Augmentation
from bench.utils.errors import BenchError, make_unknown_name_error

PIXEL_RANGE_TOLERANCE = 0.01
_RANGE_INDEPENDENT_TRANSFORMS = {"bench.transforms.augment.resize_images", "bench.transforms.augment.F"}


def adapt(
    method: str | Callable[..., Any],
    model: nn.Module | str | Path,
    *,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    source_data: Any = None,
    stream_length: int | None = None,
    batch_size: int | None = None,
    dataset: str | None = None,
    task: str = "classification",
    flips: bool | None = None,
    autoencoder: nn.Module | None = None,
    projection: nn.Module | None = None,
    seed: int = 0,
    precision: str = "fp32",
    set: Mapping[str, Any] | None = None,
    **hyperparameters: Any,
) -> Adapter:
    """Return an adapter that runs `method` on a copy of `model`, under the one-pass protocol.

    Args:
        method: A method's name or function.
        model: A module that maps a batch of images to logits, or a model spec, which requires `dataset`.
        mean: The mean that was subtracted from the images: one value, or one per channel.
        std: The standard deviation by which they were divided.
        source_data: Training images in the format of the test images: a tensor, a dataset or an iterable of batches.
        stream_length: The total number of test images, for a method with a schedule.
        batch_size: The batch size on which some defaults depend. The default is the size of the first batch.
        dataset: The name of the dataset whose default hyperparameters, augmentation and task apply.
        task: "classification" or "segmentation".
        flips: Whether a horizontal flip preserves the label. The default is that of `dataset`, or True for RGB images.
        autoencoder: A module that reconstructs images in [0, 1], for the need `autoencoder`.
        projection: A module that maps features to a contrastive embedding, for the need `projection`.
        seed: The seed of the method's random draws.
        precision: "fp32" or "bf16".
        set: Hyperparameters whose names are also arguments of this function.
        **hyperparameters: The method's hyperparameters.
    """
    import_installed_methods()
    entry = resolve_function(method) if callable(method) else find_method(method)
    settings = {name: entry.parse_parameter(name, value) for name, value in {**(set or {}), **hyperparameters}.items()}
    for name, value, minimum in ("stream_length", stream_length, 1), ("batch_size", batch_size, 1), ("seed", seed, 0):
        if value is not None and not (isinstance(value, int | np.integer) and value >= minimum):
            raise BenchError(f"{name} must be an integer of at least {minimum}, but got {value!r}.")
    if task not in TASKS:
        raise make_unknown_name_error("task", task, TASKS)
    config = build_sweep_config(precision=precision)
    metadata = None if dataset is None else open_dataset(dataset, config.data_dir).metadata
    if source_data is None and entry.list_source_needs(
        entry.get_defaults([metadata.family] if metadata else []) | settings
    ):
        raise BenchError(f"{entry.name} needs source images. Pass training images to bench.adapt as source_data.")
    extras = {"autoencoder": autoencoder, "projection": projection}
    extras = {name: copy_network(module) for name, module in extras.items() if module is not None}
    if isinstance(model, nn.Module):
        template = Model(copy_network(model), preprocess=Preprocess(), **extras)  # type: ignore[arg-type]
        device = next((parameter.device for parameter in model.parameters()), None)
    elif isinstance(model, str | Path) and metadata is not None:
        template, device = load_source_model(str(model), metadata, data_dir=config.data_dir).model, None
        for name, module in extras.items():
            setattr(template, name, module)
    else:
        raise BenchError(
            f"model must be a torch.nn.Module, or a model spec together with dataset, but got {model!r:.60}."
        )
    options = _AdapterOptions(
        method=entry,
        settings=settings,
        template=template,
        is_module=isinstance(model, nn.Module),
        device=device,
        normalization=_parse_normalization(mean, std),
        stream_length=stream_length,
        batch_size=batch_size,
        metadata=metadata,
        task=metadata.task if metadata else task,
        flips=flips,
        seed=int(seed),
        precision=precision,
    )
    # Only a forward pass can find the head.
    options.check_requirements(template.get_capabilities() | {"features"}, batch_size or entry.min_batch_size)
    return Adapter(options, source_data)


def _parse_normalization(mean: Any, std: Any) -> Normalization | None:
    if mean is None and std is None:
        return None
    if mean is None or std is None:
        raise BenchError(f"Pass both mean and std, or neither, but got {mean=} and {std=}.")
    means, stds = (tuple(torch.as_tensor(values, dtype=torch.float64).flatten().tolist()) for values in (mean, std))
    if not all(map(math.isfinite, means + stds)) or min(stds) <= 0:
        raise BenchError(f"mean must be finite and std must be positive, but got {mean=} and {std=}.")
    return Normalization(means, stds)


@dataclass(frozen=True, kw_only=True)
class _AdapterOptions:
    """The validated arguments of `adapt`."""

    method: Method
    settings: dict[str, Any]
    template: Model  # on the CPU; a user's module is not probed yet
    is_module: bool  # False for a model spec
    device: torch.device | None  # None selects the device of the first batch
    normalization: Normalization | None
    stream_length: int | None
    batch_size: int | None
    metadata: DatasetMetadata | None
    task: str
    flips: bool | None
    seed: int
    precision: str

    def check_requirements(self, capabilities: set[str], batch_size: int) -> None:
        """Raise `BenchError` if the method cannot run on a model with `capabilities` at `batch_size`."""
        if reason := describe_unmet_requirement(self.method, capabilities, self.task, batch_size):
            raise BenchError(f"{self.method.name} {reason}.")

    @cached_property
    def _transforms_pixels(self) -> bool:
        """Whether the method augments or reconstructs images, which is right only for pixels in [0, 1]."""
        dependencies = get_dependencies(self.method.compute_code_hash())
        uses_library = bool(dependencies.user_libraries & {"torchvision", "kornia"})
        transforms = {name for name in dependencies.harness_names if name.startswith("bench.transforms.")}
        reconstructs = "autoencoder" in self.method.needs or self.method.input_transform is not None
        return reconstructs or uses_library or bool(transforms - _RANGE_INDEPENDENT_TRANSFORMS)

    @torch.inference_mode(False)
    def convert_images(self, images: Any) -> Tensor:
        """Validate a batch of the user's `images`, and return a copy without their normalization."""
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and len(images)):
            actual = f"{images.dtype} of shape {list(images.shape)}" if isinstance(images, Tensor) else type(images)
            raise BenchError(
                f"A batch must be a float tensor of shape (images, channels, height, width), but got {actual}."
            )
        # With one channel, the strides select a convolution kernel. These are those of a cell's batches.
        pixels = images.new_empty(images.movedim(1, -1).shape, dtype=torch.float32).movedim(-1, 1).contiguous()
        pixels.copy_(images.detach())
        if normalization := self.normalization:
            if {len(normalization.mean), len(normalization.std)} - {1, pixels.shape[1]}:
                raise BenchError(f"mean and std need 1 or {pixels.shape[1]} values each, but got {normalization}.")
            mean, std = (pixels.new_tensor(values).view(-1, 1, 1) for values in (normalization.mean, normalization.std))
            pixels = pixels * std + mean
        elif not self.is_module or self._transforms_pixels:
            low, high = map(float, pixels.aminmax())
            if low < -PIXEL_RANGE_TOLERANCE or high > 1 + PIXEL_RANGE_TOLERANCE:
                subject = f"{self.method.name} transforms images" if self.is_module else "A model spec takes images"
                raise BenchError(
                    f"{subject} in [0, 1], but this batch has values from {low:.3g} to {high:.3g}. "
                    "Pass the mean and std of its normalization to bench.adapt."
                )
        return pixels if self.is_module else match_input_format(pixels, self.template.preprocess)

    def build_setup(self, images: Tensor, source_images: SourceBatches | None) -> MethodSetup:
        """Probe the model with the shape of the first batch, `images`, and resolve the method's defaults."""
        batch_size, (channels, height, width) = self.batch_size or len(images), images.shape[1:]
        # With two classes, a single logit is read as the log-odds of the second.
        metadata = self.metadata or describe_images("", ("0", "1"), (channels, height, width), task=self.task)
        model, class_count, image_size = self.template, len(metadata.classes), max(height, width)
        if self.is_module:
            declared_size = getattr(model.network, "input_size", None)
            components = ModelComponents(
                name=type(model.network).__name__,
                network=model.network,
                preprocess=Preprocess(height if height == width == declared_size else None, channels=channels),
                normalization=self.normalization or Normalization((0.0,), (1.0,)),
                autoencoder=model.autoencoder,
                projection=model.projection,
            )
            with seed_global_rngs():
                model, class_count = assemble_model(components, metadata, (height, width))
        self.check_requirements(model.get_capabilities(), batch_size)
        config = build_sweep_config(batch_size=batch_size)
        (method_config,) = expand_method_configs(
            self.method, self.settings, config, metadata, model.network, image_size, "one-pass", "reset"
        )
        return MethodSetup(
            method=self.method,
            parameters=method_config.parameters,
            model=model,
            source_images=source_images,
            augmentation=Augmentation(metadata.padding, metadata.flips if self.flips is None else self.flips),
            classes=class_count,
            task=self.task,
            precision=self.precision,
            batch_size=batch_size,
            epochs=0,
            seed=self.seed,
            cache=SetupCache(),
        )


class Adapter:
    """A method that adapts a copy of a model to each batch that it is called with. `bench.adapt` creates one."""

    def __init__(self, options: _AdapterOptions, source_data: Any) -> None:
        self._options, self._device = options, options.device
        with seed_global_rngs():  # a shuffling loader draws its order now
            self._source_images = None if source_data is None else SourceBatches(source_data, options.convert_images)
        self._setup: MethodSetup | None = None
        self._driver: Driver | ShardedDriver | None = None
        self._close_driver: Callable[[], Any] = lambda: None
        self._has_failed, self._image_count, self._batch_count = False, 0, 0

    def __call__(self, images: Tensor) -> Tensor:
        """Adapt to `images`, and return their logits, whose argmax is the method's predicted class."""
        prediction = self.predict(images)
        logits, labels = prediction.logits, prediction.chosen[:, None]
        # A method that votes can choose a class whose logit is not the largest.
        raised_logits = logits.scatter(1, labels, logits.amax(1, keepdim=True).nextafter(logits.new_tensor(math.inf)))
        return torch.where(logits.argmax(1, keepdim=True) == labels, logits, raised_logits)

    def predict(self, images: Tensor) -> Prediction:
        """Adapt to `images`, and return the method's logits, labels and notes, on the device of `images`."""
        if self._has_failed:
            raise BenchError("The method has stopped with an error. Call reset() to start again from the source model.")
        options, pixels = self._options, self._options.convert_images(images)
        start, stop = self._image_count, self._image_count + len(pixels)
        if options.stream_length is not None and stop > options.stream_length:
            raise BenchError(
                f"stream_length is {options.stream_length:,}, but this batch ends at image {stop:,}. "
                "Raise stream_length, or call reset() between streams."
            )
        device = self._device = self._device or pixels.device
        with torch.inference_mode(False):
            setup = self._setup = self._setup or options.build_setup(pixels, self._source_images)
            batch = Batch(pixels.to(device), np.arange(start, stop), 0, start, self._batch_count)
        is_single_threaded = uses_single_thread(setup.method, setup.model, device)
        shard_count = count_shards(setup.method) if is_single_threaded else 1
        with use_single_thread() if is_single_threaded else nullcontext():
            driver = self._driver or self._start_driver(setup, device, shard_count)
            self._has_failed = True  # an error or a KeyboardInterrupt ends the generator
            prediction = driver.step(batch)
        self._has_failed, self._image_count, self._batch_count = False, stop, self._batch_count + 1
        notes = {name: note.to(images.device) for name, note in prediction.notes.items()}
        return Prediction(prediction.logits.to(images.device), prediction.chosen.to(images.device), notes)

    @property
    def model(self) -> nn.Module:
        """The module with the adapted weights, which later batches keep updating."""
        with torch.inference_mode(False):
            model = self._driver.model if self._driver else deepcopy(self._options.template).to(self._device)
        return model.network if self._options.is_module else model

    def reset(self) -> None:
        """Discard all adaptation. The next batch starts a new stream, from the source weights and the same seed."""
        self._close_driver()
        self._driver, self._has_failed, self._image_count, self._batch_count = None, False, 0, 0

    def _start_driver(self, setup: MethodSetup, device: torch.device, shard_count: int) -> Driver | ShardedDriver:
        image_count = self._options.stream_length
        batch_count = image_count and math.ceil(image_count / setup.batch_size)
        self._driver = DriverFactory(setup, device, shard_count)(image_count, batch_count)
        # A generator that is garbage-collected would leave its `with torch.no_grad()` in the caller's global state.
        self._close_driver = weakref.finalize(self, self._driver.close)
        return self._driver
