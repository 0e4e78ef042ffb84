"""Start instances of a method, for a cell or for `bench.adapt`."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from bench.api.stream import Stream
from bench.engine.driver import Driver
from bench.engine.logit_checks import LogitChecks
from bench.engine.setup_cache import SetupCache
from bench.engine.sharded_driver import ShardedDriver
from bench.engine.source_data import SourceData, SourceImages
from bench.engine.view_source import ViewSource, describe_image_tower
from bench.transforms.augment import Augmentation

if TYPE_CHECKING:
    from bench.api.method import Method
    from bench.models.model import Model


@dataclass(frozen=True, kw_only=True)
class MethodSetup:
    """Everything that a method can read, except its test images."""

    method: Method
    parameters: dict[str, Any]
    model: Model  # methods receive only copies
    source_images: SourceImages | None
    augmentation: Augmentation
    classes: int
    task: str
    precision: str
    batch_size: int
    epochs: int
    seed: int
    cache: SetupCache


class DriverFactory:
    """Start new instances of a method on one device.

    Args:
        setup: The method and its inputs.
        device: The device to compute on.
        shard_count: The number of instances that share each batch.
        max_source_images: A cap on every request for source images.
        caches_views: Whether the features of views are read from and written to the feature cache.
    """

    def __init__(
        self,
        setup: MethodSetup,
        device: torch.device,
        shard_count: int = 1,
        max_source_images: int | None = None,
        caches_views: bool = True,
    ) -> None:
        self._setup, self._device, self._shard_count, self._driver_count = setup, device, shard_count, 0
        self._checks = LogitChecks()
        self._source = SourceData(
            setup.source_images, self.copy_model, setup.model.preprocess, device, setup.batch_size, max_source_images
        )
        model_key = describe_image_tower(setup.model, setup.precision) if caches_views and self._has_text else None
        self.view_source = ViewSource(self.copy_model, model_key, setup.seed, setup.augmentation.flips)

    @property
    def _has_text(self) -> bool:
        return "text" in self._setup.method.needs

    def __call__(self, image_count: int | None, batch_count: int | None) -> Driver | ShardedDriver:
        """Return a driver for `image_count` images per epoch and `batch_count` batches in total. None is unknown."""
        drivers = [self._create_driver(image_count, batch_count) for _ in range(self._shard_count)]
        return ShardedDriver(drivers) if len(drivers) > 1 else drivers[0]

    def _create_driver(self, image_count: int | None, batch_count: int | None) -> Driver:
        setup, method = self._setup, self._setup.method
        method_config = method, setup.model, setup.source_images, setup.augmentation, setup.parameters, setup.classes
        settings = setup.precision, setup.epochs, image_count, batch_count, setup.batch_size, self._source.max_images
        stream = Stream(
            classes=setup.classes,
            task=setup.task,
            augmentation=setup.augmentation,
            size=image_count,
            batch_size=setup.batch_size,
            batches=batch_count,
            epochs=setup.epochs,
            seed=setup.seed,
            source_images=self._source.iterate_images if "source-images" in method.needs else None,
            source_statistics=self._source.get_statistics if "source-statistics" in method.needs else None,
            once=partial(setup.cache.get_or_compute, method_config, settings, setup.seed, self._device),
            views=self.view_source if self._has_text else None,
        )
        method.prepare_stream(stream, setup.parameters)
        adapt = partial(method.adapt, **deepcopy(setup.parameters))
        # The instances on one stream must not all make the same random draws.
        seed = setup.seed + (self._driver_count << 10)
        self._driver_count += 1
        return Driver(adapt, self.copy_model(), stream, seed, self._checks)

    def copy_model(self) -> Model:
        """Return a copy of the source model in eval mode, at the setup's precision."""
        # A method that does not declare the text tower gets none, so it can neither train it nor pay for its copies.
        replacements = {} if self._has_text else {id(self._setup.model.text_tower): None}
        with torch.inference_mode(False):
            model = deepcopy(self._setup.model, replacements).to(self._device).eval()
        model.precision = self._setup.precision
        model.network.requires_grad_(True)
        for module in (model.autoencoder, model.text_tower):
            if module is not None:
                module.requires_grad_(False)
        return model
