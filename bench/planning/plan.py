"""The planning stages of a sweep. `expand_cells` validates all input before any long computation starts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from bench.config.sweep_config import SweepConfig
from bench.engine.cell_runner import Job
from bench.models.accuracy_check import check_clean_accuracy
from bench.planning.cell_spec import CellSpec
from bench.planning.job_builder import JobBuilder
from bench.planning.method_config import build_parameter_grids, expand_method_configs
from bench.planning.source_models import train_models
from bench.schema.domain_sequences import build_domain_sequences
from bench.schema.stream_spec import parse_stream
from bench.store.cell import Cell
from bench.store.store import Result, Store
from bench.training.job import TrainingJob
from bench.utils.bulk import pause_garbage_collection
from bench.utils.errors import BenchError, MissingSourceData

MAX_CELLS = 200_000
STREAM_TASKS = dict.fromkeys(("imbalanced", "dirichlet", "sorted"), "classification") | {"volumes": "segmentation"}


@dataclass(frozen=True)
class SweepPlan:
    """The cells of a sweep, and the builder that has loaded their datasets and models."""

    cell_specs: tuple[CellSpec, ...]
    builder: JobBuilder

    def build_job(self, spec: CellSpec) -> Job:
        """Return the job of one of `cell_specs`."""
        return self.builder.build_job(spec)

    def find_missing_models(self) -> list[tuple[TrainingJob, str]]:
        """Return the training job and the dataset spec of each untrained model that an applicable cell needs."""
        refs = {self.builder.get_model_ref(spec): spec.dataset_spec for spec in self.cell_specs if not spec.skip_reason}
        trainings = {ref.training.cached_path: (ref.training, spec) for ref, spec in refs.items() if ref.training}
        return [(training, spec) for training, spec in trainings.values() if not training.find_checkpoint()]


@dataclass(frozen=True)
class SweepJobs:
    """The cells of a sweep after the cache lookup."""

    requests: tuple[tuple[Cell, str], ...]  # every cell, with the reason why it is n/a or an empty string
    pending: tuple[tuple[CellSpec, Job], ...]  # the cells to compute, with distinct keys
    cached_keys: set[str]
    cached_count: int
    history: list[Result]  # the earlier requests of the store; empty if no cell is pending


@pause_garbage_collection()
def expand_cells(config: SweepConfig, device: torch.device) -> SweepPlan:
    """Return a cell specification for each combination of the axes of `config`. Load the plugins first."""
    builder = JobBuilder(config, device)
    return SweepPlan(tuple(spec for name in config.datasets for spec in _expand_dataset(builder, name)), builder)


def _expand_dataset(builder: JobBuilder, dataset_spec: str) -> Iterator[CellSpec]:
    config, grids, data = builder.config, build_parameter_grids(builder.config), builder.get_data(dataset_spec)
    metadata = data.dataset.metadata
    for stream, (component, task) in product(config.stream, STREAM_TASKS.items()):
        if component in parse_stream(stream) and task != metadata.task:
            raise BenchError(
                f"The stream {component} is for {task}, but {metadata.name} is a {metadata.task} dataset. "
                "Remove it from --stream."
            )
    model_specs = config.models or [metadata.architecture]
    sequences = {stream: build_domain_sequences(parse_stream(stream), data.shifts) for stream in config.stream}
    axes = (
        model_specs,
        config.datasets,
        config.protocol,
        config.batch_size,
        config.seeds,
        config.order,
        config.precision,
    )
    cell_count = math.prod(len(axis) for axis in axes if axis)
    cell_count *= sum(map(len, sequences.values())) * sum(len(grid) for _, grid in grids)
    if cell_count > MAX_CELLS:
        raise BenchError(f"The sweep has {cell_count:,} cells, but the maximum is {MAX_CELLS:,}. Split it into runs.")

    variants = [(method, settings) for method, grid in grids for settings in grid]
    for model_spec, protocol, stream, (method, settings) in product(model_specs, config.protocol, sequences, variants):
        model = builder.find_model_ref(dataset_spec, model_spec, method.name, settings).model
        image_size = data.get_image_size(model.preprocess)
        for method_config in expand_method_configs(
            method, settings, config, metadata, model.network, image_size, protocol, stream
        ):
            model_ref = builder.find_model_ref(dataset_spec, model_spec, method.name, method_config.parameters)
            model, skip_reason = model_ref.model, model_ref.get_skip_reason(method, method_config)
            try:
                if not skip_reason:
                    builder.get_source_images(dataset_spec, method_config, model)
            except MissingSourceData as error:
                skip_reason = str(error)
            for shifts, seed, order, precision in product(
                sequences[stream], config.seeds, config.order, config.precision
            ):
                images = data.get_stream_data(stream, shifts, seed, model.preprocess).images
                if not skip_reason:
                    data.check_image_sizes(images, method_config.batch_size)
                yield CellSpec(
                    method=method_config,
                    dataset_spec=dataset_spec,
                    model_spec=model_spec,
                    stream=stream,
                    domain_sequence=shifts,
                    seed=seed,
                    order=order,
                    protocol=protocol,
                    precision=precision,
                    skip_reason=skip_reason,
                )


def train_missing_models(plan: SweepPlan, device: torch.device) -> None:
    """Train on `device` the source models of `plan` that are not in the cache directory."""
    if trainings := [(replace(training, device=device), spec) for training, spec in plan.find_missing_models()]:
        train_models(trainings, plan.builder.config.data_dir)


@pause_garbage_collection()
def build_jobs(plan: SweepPlan, store: Store) -> SweepJobs:
    """Build the job of every cell of `plan`, and select those that are applicable and not cached in `store`."""
    jobs = [(spec, plan.build_job(spec)) for spec in plan.cell_specs]
    requests = {job.cell.slot: (job.cell, spec.skip_reason) for spec, job in jobs}
    applicable = {job.cell.key: (spec, job) for spec, job in jobs if not spec.skip_reason}
    cached_keys = store.find_cached_keys(job.cell for _, job in applicable.values() if _has_saved_weights(job, store))
    pending = tuple(pair for key, pair in applicable.items() if key not in cached_keys)
    cached_count = sum(not skip_reason and cell.key in cached_keys for cell, skip_reason in requests.values())
    history = store.read_history() if pending else []
    return SweepJobs(tuple(requests.values()), pending, cached_keys, cached_count, history)


def is_job_cached(job: Job, store: Store) -> bool:
    """Return whether `store` has the job's current rows, and its adapted weights if the job saves them."""
    return store.is_cached(job.cell) and _has_saved_weights(job, store)


def _has_saved_weights(job: Job, store: Store) -> bool:
    return not job.saves_weights or store.get_weights_path(job.cell).exists()


def check_source_models(plan: SweepPlan, jobs: SweepJobs, device: torch.device) -> None:
    """Verify on `device` that the model of each pending job reaches the clean accuracy that it declares."""
    for model_ref in dict.fromkeys(plan.builder.get_model_ref(spec) for spec, _ in jobs.pending):
        check_clean_accuracy(model_ref.source, model_ref.dataset, device)
