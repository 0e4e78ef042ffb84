"""Create a training job from the options of `bench train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from bench.config.training_config import TrainingConfig
from bench.data.catalog import open_dataset
from bench.models.catalog import is_architecture
from bench.training.recipes import TrainingSettings, find_recipe
from bench.utils.errors import BenchError

if TYPE_CHECKING:
    from bench.training.job import TrainingJob


def prepare_training_job(config: TrainingConfig, device_name: str | None, data_directory: Path) -> TrainingJob:
    """Validate `config`, configure the device, and return the job. No images or weights are loaded."""
    find_recipe(config.recipe)  # validates the name before the dataset is opened
    TrainingSettings().apply_overrides(config.set)
    if config.out and (out := Path(config.out)).suffix != ".safetensors":
        raise BenchError(f"--out must be a .safetensors file, such as {out / 'model.safetensors'}; got {out}.")
    dataset = open_dataset(config.dataset, data_directory)
    architecture = config.model or dataset.metadata.architecture
    if config.model is None and not is_architecture(architecture):
        raise BenchError(
            f"The default model of {dataset.metadata.name}, {architecture}, is pretrained. Set --model to an "
            f"architecture, such as resnet50, to train from scratch, or to {architecture} to start from its weights."
        )

    # These import torch, which takes seconds, so invalid options are reported first.
    from bench.runtime.devices import choose_device, configure_device, warn_about_precision
    from bench.training.job import TrainingJob

    configure_device(device := choose_device(device_name))
    warn_about_precision([config.precision], device)
    names = "seed", "limit", "precision", "size", "init", "teacher", "autoencoder"
    options = {name: getattr(config, name) for name in names}
    return TrainingJob(architecture, config.recipe, dataset, device, overrides=config.set, **options)
