"""Train one source model: its classifier, and the teacher and autoencoder that its recipe requires."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench.data.base import Dataset
from bench.models.accuracy_check import compute_accuracy
from bench.models.architectures.autoencoder import VQAutoencoder, load_autoencoder
from bench.models.build import build_model
from bench.models.catalog import TIMM_PREFIX, is_architecture
from bench.models.loaders.checkpoint import read_description, save_checkpoint
from bench.models.model import Model
from bench.models.shipped import find_shipped_checkpoints
from bench.models.source import load_source_model
from bench.models.weights import hash_weights
from bench.runtime.global_state import GlobalStateGuard
from bench.training.autoencoder import AutoencoderJob, build_autoencoder
from bench.training.fit_report import describe_fit
from bench.training.linear_probe import initialize_head
from bench.training.loop import TrainingLoop, get_resume_path
from bench.training.objectives import Objective, get_objective_class
from bench.training.recipes import Recipe, TrainingSettings, find_recipe, get_default_settings, get_default_teacher
from bench.training.segmentation import SegmentationObjective, get_segmentation_settings
from bench.training.training_set import TrainingSet, load_training_set
from bench.utils.console import format_count, print_status
from bench.utils.errors import BenchError
from bench.utils.fast_paths import run_with_fallback
from bench.utils.files import check_writable, get_cache_directory, hash_json, lock_file, slugify

CPU = torch.device("cpu")
MAX_HELD_OUT_IMAGES = 10_000  # The checkpoint's clean accuracy is measured on at most this many images.

# A module that is already trained, a job that produces one, or None if the recipe needs none.
type Dependency = nn.Module | TrainingJob | AutoencoderJob | None


@dataclass(frozen=True)
class TrainingJob:
    """The specification of one training run. Creating it loads nothing.

    Attributes:
        architecture: A built-in architecture name, or `timm:NAME`.
        recipe: A key of `RECIPES`.
        dataset: The dataset whose source domain is trained on.
        device: The device to train on.
        seed: The seed of the initial weights, the sample order and the augmentation.
        limit: The number of training images to use, or None for all.
        precision: "fp32" or "bf16".
        size: The model's input size in pixels, or None for the default.
        init: The model spec of the initial weights.
        teacher: The model spec of the teacher, or an architecture to train as the teacher.
        autoencoder: The file of a trained autoencoder to use instead of training one.
        overrides: Values that replace the default settings.
    """

    architecture: str
    recipe: str
    dataset: Dataset
    device: torch.device
    seed: int = 0
    limit: int | None = None
    precision: str = "fp32"
    size: int | None = None
    init: str | None = None
    teacher: str | None = None
    autoencoder: str | None = None
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def cached_path(self) -> Path:
        """The default output file, in which `bench run` looks first for this architecture and recipe."""
        filename = f"{slugify(self.architecture)}-{self.recipe}.safetensors"
        return get_cache_directory() / "models" / self.dataset.metadata.source / filename

    @cached_property
    def shipped_paths(self) -> dict[str, Path]:
        """The package's checkpoints of this architecture and source domain, by recipe."""
        return find_shipped_checkpoints(self.dataset.metadata.source, self.architecture)

    def find_checkpoint(self) -> Path | None:
        """Return the user's checkpoint of this architecture and recipe, or else the shipped one, or else None."""
        return self.cached_path if self.cached_path.exists() else self.shipped_paths.get(self.recipe)

    @property
    def dependency_path(self) -> Path:
        """The file that caches this job's result for other jobs. Only a default job may use `cached_path`."""
        is_default = self == TrainingJob(self.architecture, self.recipe, self.dataset, self.device)
        if is_default and (not self.cached_path.exists() or self._matches_checkpoint(self.cached_path)):
            return self.cached_path
        return get_cache_directory() / "models" / "parts" / f"classifier-{hash_json(self.description)}.safetensors"

    @cached_property
    def initial_model(self) -> Model:
        """The model before training. Building it reads no training images."""
        model, kind = self._classifier, self._recipe.autoencoder
        if kind is not None:
            with GlobalStateGuard(self.seed, CPU).activate():
                model.autoencoder = build_autoencoder(kind, model.preprocess.channels, self.settings)
        return model

    @cached_property
    def settings(self) -> TrainingSettings:
        """The default settings with the overrides applied."""
        metadata, image_size = self.dataset.metadata, self._classifier.preprocess.size or 0
        if self._is_segmentation:
            defaults = get_segmentation_settings(self.architecture, metadata, self._is_pretrained)
        else:
            defaults = get_default_settings(self.architecture, self._recipe, metadata, image_size, self._is_pretrained)
        # An `epochs` override applies to every stage, so that a short trial run is short overall.
        implied_overrides = {"autoencoder_epochs": self.overrides["epochs"]} if "epochs" in self.overrides else {}
        settings = defaults.apply_overrides(implied_overrides | self.overrides)
        if settings.batch_size == 1 and "batchnorm" in self._classifier.get_capabilities():
            raise BenchError(
                f"{self.architecture} has BatchNorm, which cannot train at batch size 1. Raise --batch-size."
            )
        return settings

    @cached_property
    def description(self) -> dict[str, Any]:
        """Every input that determines the weights. Checkpoints store it, and a job resumes only if it is unchanged."""
        settings = asdict(self.settings)
        if not (self.settings.probe_images and self.settings.epochs):
            del settings["probe_images"]  # Checkpoints from before this setting existed must still match.
        return {
            "architecture": self.architecture,
            "recipe": self.recipe,
            "start": hash_weights(self.initial_model),
            "data": self._training_set.description,
            "seed": self.seed,
            "precision": self.precision,
            "settings": settings,
            **{
                name: hash_weights(dependency) if isinstance(dependency, nn.Module) else dependency.description
                for name, dependency in self._dependencies.items()
                if dependency is not None
            },
        }

    def run(self, output_path: Path | None = None, *, overwrite: bool = False) -> Path:
        """Train the model, unless the output file already contains the result of an identical job.

        Args:
            output_path: The checkpoint to write. The default is `cached_path`.
            overwrite: Whether to train in any case and replace the file. Otherwise, a different file is an error.

        Returns:
            The path of the checkpoint.
        """
        output_path, resume_path = output_path or self.cached_path, get_resume_path(self.description)
        with lock_file(resume_path, f"another training of {self._title}"):
            if not overwrite and self._is_saved(output_path):
                return output_path
            check_writable(output_path)
            objective = run_with_fallback(lambda: self._train_objective(resume_path))
            # Another job may have written the file meanwhile. That error keeps the resume state for a rerun.
            if overwrite or not self._is_saved(output_path):
                self._save_model(objective.model.eval(), output_path)
            resume_path.unlink(missing_ok=True)
        return output_path

    def estimate_seconds(self) -> float:
        """Return the estimated time in seconds to train this model and its uncached dependencies on `device`."""
        with GlobalStateGuard(self.seed, self.device).activate():
            jobs = [job for job in self._dependencies.values() if isinstance(job, TrainingJob | AutoencoderJob)]
            dependency_seconds = sum(job.estimate_seconds() for job in jobs if not job.dependency_path.exists())
            teacher = self._teacher.initial_model if isinstance(self._teacher, TrainingJob) else self._teacher
            objective = self._build_objective(teacher, self.initial_model.autoencoder, None)
            return dependency_seconds + run_with_fallback(lambda: self._build_loop(objective).estimate_seconds())

    def _train_objective(self, resume_path: Path) -> Objective:
        with GlobalStateGuard(self.seed, self.device).activate():
            objective = self._build_objective(*map(self._resolve_dependency, self._dependencies.values()))
            if self.settings.probe_images and self.settings.epochs and not self._is_segmentation:
                initialize_head(objective.model, self._training_set, self.settings, self.seed)
            self._build_loop(objective).run(resume_path)
        return objective

    def _matches_checkpoint(self, path: Path) -> bool:
        description = self.description
        try:
            return read_description(path)["training"] == description
        except BenchError:
            return False

    def _is_saved(self, path: Path) -> bool:
        """Return whether `path` contains this job's result. Raise `BenchError` if it contains anything else."""
        if path.exists() and not self._matches_checkpoint(path):
            raise BenchError(f"{path} exists and is not from this training. Choose another --out, or pass --overwrite.")
        return path.exists()

    @property
    def _recipe(self) -> Recipe:
        return find_recipe(self.recipe)

    @property
    def _is_pretrained(self) -> bool:
        return self.init is not None or self.architecture.startswith(TIMM_PREFIX)

    @property
    def _is_segmentation(self) -> bool:
        return self.dataset.metadata.task == "segmentation"

    @property
    def _title(self) -> str:
        return f"{self.architecture} ({self.recipe}) on {self.dataset.metadata.name}"

    @cached_property
    def _classifier(self) -> Model:
        recipe = self._recipe
        if self._is_segmentation and self.recipe != "natural":
            raise BenchError(f"The recipe {self.recipe} is for classification. Segmentation supports only natural.")
        with GlobalStateGuard(self.seed, CPU).activate():
            return build_model(
                self.architecture,
                self.dataset.metadata,
                pretext_task_count=len(recipe.pretext),
                steered=recipe.steered,
                projection=recipe.contrastive,
                init=self.init,
                image_size=self.size,
            )

    @cached_property
    def _training_set(self) -> TrainingSet:
        return load_training_set(self.dataset, self._classifier.preprocess, self.limit)

    @cached_property
    def _dependencies(self) -> dict[str, Dependency]:
        """The arguments of `_build_objective`, in order. `description` stores these keys."""
        needs_warm_start = self._recipe.contrastive and not self._is_pretrained
        warm_start = self._make_natural_job(self.architecture) if needs_warm_start else None
        return {"teacher": self._teacher, "autoencoder": self._autoencoder, "warm_start": warm_start}

    @cached_property
    def _teacher(self) -> Model | TrainingJob | None:
        if self.teacher and not self._recipe.distilled:
            raise BenchError(f"The recipe {self.recipe} has no teacher. Omit --teacher, or use ttcp++ or kd.")
        if not (self._recipe.distilled and self.settings.epochs and self.settings.kd_weight):
            return None
        spec = self.teacher or get_default_teacher(self.architecture, self.dataset.metadata)
        if is_architecture(spec) or (spec == self.architecture and not self.teacher):
            return self._make_natural_job(spec)
        return load_source_model(spec, self.dataset.metadata).model

    @cached_property
    def _autoencoder(self) -> VQAutoencoder | AutoencoderJob | None:
        kind, channels = self._recipe.autoencoder, self._classifier.preprocess.channels
        if kind is None:
            if self.autoencoder is None:
                return None
            raise BenchError(f"The recipe {self.recipe} has no autoencoder. Omit --autoencoder, or use ttcp++ or vq.")
        if self.autoencoder is None:
            return AutoencoderJob(kind, self._training_set, self.settings, self.device, self.seed, self.precision)
        autoencoder = load_autoencoder(Path(self.autoencoder).expanduser())
        if autoencoder.channels != channels or bool(len(autoencoder.codebook)) != (kind == "vq"):
            raise BenchError(
                f"{self.autoencoder} is not a {kind} autoencoder for {format_count(channels, 'channel')}, which "
                f"{self._title} requires. Omit --autoencoder to train a matching one."
            )
        return autoencoder

    def _make_natural_job(self, architecture: str) -> TrainingJob:
        init = self.init if architecture == self.architecture else None
        overrides = {"epochs": self.settings.epochs} if "epochs" in self.overrides else {}
        inherited: dict[str, Any] = {"limit": self.limit, "precision": self.precision, "size": self.size}
        return TrainingJob(
            architecture, "natural", self.dataset, self.device, init=init, overrides=overrides, **inherited
        )

    def _resolve_dependency(self, dependency: Dependency) -> Any:
        """Return the trained module, and run its job first if it has one."""
        if isinstance(dependency, TrainingJob):
            return load_source_model(str(dependency.run(dependency.dependency_path)), self.dataset.metadata).model
        return dependency.run() if isinstance(dependency, AutoencoderJob) else dependency

    def _build_objective(
        self, teacher: Model | None, autoencoder: nn.Module | None, warm_start: Model | None
    ) -> Objective:
        model = deepcopy(self.initial_model).train()
        model.precision = self.precision
        if warm_start is not None:
            model.network.load_state_dict(warm_start.network.state_dict())
        if autoencoder is not None:
            model.autoencoder = deepcopy(autoencoder).eval().requires_grad_(False)
        if teacher is not None:
            teacher = deepcopy(teacher).eval().to(self.device)
            teacher.precision = self.precision
        objective_class = SegmentationObjective if self._is_segmentation else get_objective_class(self._recipe)
        return objective_class(model.to(self.device), teacher, self._recipe, self.settings, self._training_set)

    def _build_loop(self, objective: Objective) -> TrainingLoop:
        title, model, draw_count = f"Training {self._title}", objective.model, objective.draw_count
        return TrainingLoop(title, model, objective, draw_count, self._training_set, self.settings, self.seed)

    def _save_model(self, model: Model, output_path: Path) -> None:
        model.precision = "fp32"
        test_images = self.dataset.source_test_images(model.preprocess, MAX_HELD_OUT_IMAGES)
        clean_accuracy = None if test_images is None else compute_accuracy(model, test_images, self.device)
        save_checkpoint(
            output_path,
            model,
            architecture=self.architecture,
            recipe=self.recipe,
            metadata=self.dataset.metadata,
            training=self.description,
            clean_accuracy=clean_accuracy,
            note=" ".join(self._iterate_caption_notes()),
            pretext_tasks=len(self._recipe.pretext),
        )
        fit_text = describe_fit(model, self._training_set, self.settings.batch_size)
        held_out_text = "" if clean_accuracy is None else f"; {clean_accuracy:.1f}% on clean held-out images"
        print_status(f"Trained {self._title}: {fit_text}{held_out_text}.")

    def _iterate_caption_notes(self) -> Iterator[str]:
        """Yield one sentence for each property of this training that a reader of the results must know."""
        recipe, settings, name = self._recipe, self.settings, f"{self.architecture} ({self.recipe})"
        if self.init and not settings.epochs:
            yield f"{name} has the weights of {Path(self.init).stem}."
        else:
            if self.limit or "epochs" in self.overrides:
                image_count = self._training_set.image_count
                epochs = format_count(settings.epochs, "epoch")
                yield f"{name} was trained for {epochs} on {format_count(image_count, 'image')}."
            if self._is_pretrained:
                yield f"{name} started from pretrained weights."
        if recipe.augmentation == "patch-gaussian" or (recipe.autoencoder == "denoising" and settings.input_noise):
            yield f"The recipe {self.recipe} trains on Gaussian noise, which is thus not unseen."
        if recipe.steered:
            yield "ssdn is our approximation, not its authors' network."
        if "crop" in recipe.pretext:
            yield "The cropping task is our reading of the paper."
        if not self.dataset.metadata.held_out:
            yield f"The model was trained on the images of {self.dataset.metadata.name}, with none held out."
