"""Build the job of a cell from its specification, in the planning process or in a worker."""

from functools import cache, cached_property
from typing import Any

import torch

from bench.config.overrides import format_parameter_value
from bench.config.sweep_config import SweepConfig
from bench.data.base import Images
from bench.data.catalog import open_dataset
from bench.data.split import TEST_SPLIT, TRAINING_SPLIT, describe_split
from bench.engine.cell_runner import CellRunner, Job
from bench.engine.frozen_outputs import FrozenOutputCache
from bench.engine.setup_cache import SetupCache
from bench.engine.source_data import get_source_limit
from bench.hashing.code import hash_code
from bench.models.model import Model
from bench.models.source import is_architecture
from bench.planning.cell_spec import CellSpec
from bench.planning.method_config import MethodConfig
from bench.planning.objects import get_object
from bench.planning.source_models import PLAIN_RECIPE, SourceModelRef
from bench.planning.spec_paths import normalize_dataset_spec
from bench.planning.stream_data import StreamData, StreamDataCache
from bench.plugins import find_method
from bench.schema.constants import CLEAN
from bench.schema.stream_spec import parse_stream
from bench.store.cell import MULTIPLE_CORRUPTIONS, Cell
from bench.streams.concat_images import get_image_sets
from bench.training.job import TrainingJob
from bench.training.recipes import find_recipe
from bench.transforms.augment import Augmentation
from bench.utils.files import hash_json


class JobBuilder:
    """Build jobs for `device`. Each dataset and each model is loaded on first use, and shared between jobs."""

    def __init__(self, config: SweepConfig, device: torch.device) -> None:
        self.config, self.device = config, device
        self._methods = {name: find_method(name) for name in config.methods}
        # Hash now, so that the hashes do not depend on which models and cells this process has run.
        self._method_hashes = {name: method.compute_code_hash() for name, method in self._methods.items()}
        self._setup_cache, self._output_cache = SetupCache(), FrozenOutputCache()
        self._get_cached_model_ref = cache(self._create_model_ref)
        self.get_data = cache(self._open_data)
        self.get_source_images = cache(self._open_source_images)
        self._get_method_model_ref = cache(self._find_method_model_ref)
        self._get_method_fields = cache(self._build_method_fields)
        self._get_image_fields = cache(_build_image_fields)

    def _open_data(self, spec: str) -> StreamDataCache:
        config = self.config
        return StreamDataCache(get_object(config.objects, spec) or open_dataset(spec, config.data_dir), config)

    def find_model_ref(
        self, dataset_spec: str, model_spec: str, method_name: str, parameters: dict[str, Any]
    ) -> SourceModelRef:
        """Return the model that a method starts from. Hyperparameters that `parameters` omits have their defaults."""
        method = self._methods[method_name]
        defaults = {name: parameter.default for name, parameter in method.parameters.items()}
        find_recipe(recipe := method.get_recipe(defaults | parameters))
        if self.get_data(dataset_spec).dataset.metadata.task not in method.tasks:
            recipe = PLAIN_RECIPE  # the method is n/a, and its recipe may not support the task
        return self._get_cached_model_ref(dataset_spec, model_spec, recipe if is_architecture(model_spec) else None)

    def get_model_ref(self, spec: CellSpec) -> SourceModelRef:
        """Return the source model of the cell `spec`."""
        return self._get_method_model_ref(spec.dataset_spec, spec.model_spec, spec.method)

    def _find_method_model_ref(self, dataset_spec: str, model_spec: str, method_config: MethodConfig) -> SourceModelRef:
        return self.find_model_ref(dataset_spec, model_spec, method_config.name, method_config.parameters)

    def _open_source_images(self, dataset_spec: str, method_config: MethodConfig, model: Model) -> Images | None:
        """Return the source images that the method reads, or None if it needs none. May raise `MissingSourceData`."""
        limits = [
            get_source_limit(needs, parameters)
            for part, parameters in self._methods[method_config.name].split_parameters(method_config.parameters)
            if (needs := part.list_source_needs(parameters))
        ]
        if not limits:
            return None
        limit = None if None in limits else max(filter(None, limits))
        return self.get_data(dataset_spec).get_source_images(model.preprocess, limit)

    def _create_model_ref(self, dataset_spec: str, model_spec: str, recipe: str | None) -> SourceModelRef:
        dataset = self.get_data(dataset_spec).dataset
        training = None if recipe is None else TrainingJob(model_spec, recipe, dataset, self.device)
        return SourceModelRef(model_spec, dataset, self.config, training)

    @cached_property
    def _harness_hash(self) -> str:
        return hash_code(CellRunner)

    def build_job(self, spec: CellSpec) -> Job:
        """Return the job of `spec`. If its model is not trained yet, the cell's `weights` is empty."""
        config, method, model_ref = self.config, self._methods[spec.method.name], self.get_model_ref(spec)
        data, model, metadata = self.get_data(spec.dataset_spec), model_ref.model, model_ref.dataset.metadata
        source = model_ref.source if model_ref.is_trained else None
        stream_data = data.get_stream_data(spec.stream, spec.domain_sequence, spec.seed, model.preprocess)
        source_images = None if spec.skip_reason else self.get_source_images(spec.dataset_spec, spec.method, model)
        stream_spec = parse_stream(spec.stream)
        spans_shifts, is_corrupted = stream_spec.spans_shifts, any(name != CLEAN for name, _ in spec.domain_sequence)
        fields = {
            **self._get_method_fields(spec.dataset_spec, model_ref, spec.method, source is not None),
            **self._get_image_fields(data, stream_data, source_images),
            "corruption": MULTIPLE_CORRUPTIONS if spans_shifts else spec.domain_sequence[0][0],
            "severity": max(severity for _, severity in spec.domain_sequence),
            "shifts": [list(shift) for shift in spec.domain_sequence if spans_shifts],
            "generated": is_corrupted and (not metadata.released or config.split == TRAINING_SPLIT),
            "notes": [note for note in (metadata.note, source.note if source else "", stream_data.note) if note],
            "command": spec.build_command(config, self.device.type),
            **{
                name: getattr(spec, name) for name in ("stream", "batch_size", "seed", "order", "protocol", "precision")
            },
        }
        cell, images, clean_images = Cell.from_fields(fields), stream_data.images, stream_data.clean_images
        augmentation = Augmentation(metadata.padding, metadata.flips)
        # Any other cell ends with the source weights.
        saves_weights = config.save_adapted and method.state == "online" and "episodic" not in stream_spec
        return Job(
            cell,
            method,
            model,
            images,
            augmentation,
            source_images,
            clean_images,
            self._setup_cache,
            saves_weights,
            self._output_cache,
        )

    def _build_method_fields(
        self, dataset_spec: str, model_ref: SourceModelRef, method_config: MethodConfig, is_trained: bool
    ) -> dict[str, Any]:
        """Return the fields of `Cell` that are equal for all streams of one method configuration on one model."""
        config, method, metadata = self.config, self._methods[method_config.name], model_ref.dataset.metadata
        source, recipe = model_ref.source if is_trained else None, method.get_recipe(method_config.parameters)
        is_in_data_directory = metadata.identity and dataset_spec not in config.objects
        tuning, is_oracle = "", False
        if record := config.tuning:
            parameters = {name: format_parameter_value(value) for name, value in method_config.parameters.items()}
            tuning, shifts = record.format_caption(method.name, parameters), self.get_data(dataset_spec).shifts
            is_oracle = bool(tuning) and record.overlaps_run((name for name, _ in shifts), config.limit)
        return {
            "method": method.name,
            "parameters": method_config.parameters,
            "method_code": self._method_hashes[method.name],
            "model_code": source.code if source else "",
            "harness_code": self._harness_hash,
            "weights": source.weights if source else "",
            "epochs": method_config.epochs,
            "device": self.device.type,
            "dataset": metadata.name + f" ({describe_split(config.split)})" * (config.split != TEST_SPLIT),
            "model": source.name if source else model_ref.spec,
            "recipe": source.recipe if source else recipe,
            "classes": len(metadata.classes),
            "state": method.state,
            "task": metadata.task,
            "metric": metadata.metric,
            "class_names": list(metadata.classes) if metadata.task == "segmentation" else [],
            "dataset_identity": metadata.identity,
            "needs": method.list_source_needs(method_config.parameters) + ["training"] * (recipe != PLAIN_RECIPE),
            "tuning": tuning,
            "oracle": is_oracle,
            "overrides": method_config.overrides,
            "dataset_defaults": method_config.dataset_defaults,
            "model_spec": model_ref.normalized_spec,
            "dataset_spec": normalize_dataset_spec(
                dataset_spec, config.data_dir if is_in_data_directory else None, config.results
            ),
            "version": "",
        }


def _build_image_fields(data: StreamDataCache, stream_data: StreamData, source_images: Images | None) -> dict[str, Any]:
    """Return the fields of `Cell` that describe the images of a stream."""
    metadata, images, clean_images = data.dataset.metadata, stream_data.images, stream_data.clean_images
    other_fingerprints = [image_set and image_set.fingerprint for image_set in (source_images, clean_images)]
    fingerprint = images.fingerprint
    return {
        "data": hash_json([fingerprint, other_fingerprints, metadata.padding, metadata.flips, len(metadata.classes)]),
        "images": fingerprint,
        "n": stream_data.length,
        "images_per_shift": len(get_image_sets(images)[0]),
        "clean_images": len(clean_images or ()),
    }
