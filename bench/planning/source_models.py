"""Load or train the source model of a cell, and check it against a method's needs."""

import shlex
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from bench.api.method import MODEL_NEEDS, Method
from bench.config.sweep_config import SweepConfig
from bench.data.base import Dataset
from bench.data.in_memory import MemoryDataset
from bench.models.components import IDENTITY_NORMALIZATION, Normalization
from bench.models.loaders.in_memory import load_module_components
from bench.models.model import Model
from bench.models.source import SourceModel, load_source_model
from bench.planning.method_config import MethodConfig
from bench.planning.objects import MODULE_PREFIX, get_object
from bench.planning.spec_paths import normalize_model_spec
from bench.training.job import TrainingJob
from bench.training.recipes import is_recipe_compatible
from bench.utils.console import format_duration, print_status
from bench.utils.errors import BenchError
from bench.utils.files import get_data_directory

MAX_TRAINING_SECONDS = 300
PLAIN_RECIPE = "natural"


@dataclass(frozen=True, eq=False)
class SourceModelRef:
    """A model spec on one dataset. The model is loaded on first use."""

    spec: str
    dataset: Dataset
    config: SweepConfig
    training: TrainingJob | None  # None unless `spec` is an architecture

    @property
    def is_trained(self) -> bool:
        """Whether the weights exist."""
        return self.training is None or "source" in vars(self) or self.training.find_checkpoint() is not None

    @cached_property
    def normalized_spec(self) -> str:
        """The value of `Cell.model_spec`."""
        config = self.config
        return self.spec if self.training else normalize_model_spec(self.spec, config.class_map, config.results)

    @cached_property
    def source(self) -> SourceModel:
        """The trained model with its name and hashes."""
        metadata = self.dataset.metadata
        if (network := get_object(self.config.objects, self.spec)) is not None:
            # The module takes images as the dataset's transform returns them.
            constants = self.dataset.normalization if isinstance(self.dataset, MemoryDataset) else None
            normalization = Normalization(*constants) if constants else IDENTITY_NORMALIZATION
            components = load_module_components(network, self.spec.removeprefix(MODULE_PREFIX), metadata, normalization)
            return load_source_model(self.spec, metadata, class_map=self.config.class_map, components=components)
        if self.training is None:
            return load_source_model(
                self.spec, metadata, class_map=self.config.class_map, data_dir=self.config.data_dir
            )
        path = self.training.find_checkpoint()
        try:
            return replace(load_source_model(str(path), metadata), name=self.spec)
        except BenchError as error:
            is_cached = path == self.training.cached_path
            remedy = "Delete that file to train the model again." if is_cached else "Install ttabench again."
            raise BenchError(f"{error} {remedy}") from error

    @property
    def model(self) -> Model:
        """The trained model, or the untrained one while the weights are missing, which has the same layers."""
        return self.training.initial_model if self.training and not self.is_trained else self.source.model

    @cached_property
    def _capabilities(self) -> set[str]:
        return self.model.get_capabilities()

    def get_skip_reason(self, method: Method, method_config: MethodConfig) -> str:
        """Return why `method` cannot run on this model with `method_config`, or an empty string if it can."""
        task, recipe = self.dataset.metadata.task, method.get_recipe(method_config.parameters)
        if reason := describe_unmet_requirement(method, self._capabilities, task, method_config.batch_size):
            return reason
        if self.training is None and not is_recipe_compatible(self.source.recipe, recipe):
            return f"needs a model trained by the recipe {recipe}, not {self.source.recipe}"
        # A sweep on shipped weights starts at once, so it never waits for the training of another recipe.
        if self.training and self.training.shipped_paths and not self.is_trained:
            command = format_command(self.training, self.dataset.metadata.source)
            return f'needs weights that are not shipped, so run "{command}" first'
        return ""


def describe_unmet_requirement(method: Method, capabilities: set[str], task: str, batch_size: int) -> str:
    """Return why `method` cannot run on a model with `capabilities`, or an empty string if it can."""
    if task not in method.tasks:
        return f"does not support {task}"
    if descriptions := [MODEL_NEEDS[need] for need in method.needs if need in MODEL_NEEDS.keys() - capabilities]:
        return f"needs {' and '.join(descriptions)}, which this model lacks"
    if batch_size < method.min_batch_size:
        return f"needs batches of at least {method.min_batch_size} images"
    return ""


def format_command(training: TrainingJob, dataset_spec: str, *flags: str) -> str:
    """Return the shell command that runs `training` on `dataset_spec`, followed by `flags`."""
    arguments = "--model", training.architecture, "--recipe", training.recipe, "--dataset", dataset_spec
    return f"bench train {shlex.join([*arguments, *flags])}"


def train_models(trainings: list[tuple[TrainingJob, str]], data_directory: Path) -> None:
    """Run all `trainings`, or raise an error that lists their commands if they exceed `MAX_TRAINING_SECONDS`.

    Args:
        trainings: Each training job with the spec of its dataset.
        data_directory: The value of --data-dir in those commands.
    """
    estimates = [training.estimate_seconds() for training, _ in trainings]
    duration = format_duration(sum(estimates))
    if sum(estimates) > MAX_TRAINING_SECONDS:
        flags = [] if data_directory == get_data_directory() else ["--data-dir", str(data_directory)]
        message = (
            f"The source models are not trained yet, and training takes about {duration} on {trainings[0][0].device}. "
            "Pass a checkpoint to --models, or train them first:"
        )
        for (training, dataset_spec), seconds in zip(trainings, estimates, strict=True):
            message += f"\n  {format_command(training, dataset_spec, *flags)}  # about {format_duration(seconds)}"
        raise BenchError(message)
    print_status(f"Training takes about {duration}, and is done once.")
    for training, _ in trainings:
        if not training.cached_path.exists():  # an earlier job may have trained this model as its teacher
            training.run()
