"""The `bench train` command."""

from pathlib import Path
from typing import Any

import click
from click import Choice, IntRange

from bench.cli import flags
from bench.cli.flags import option
from bench.utils.files import get_data_directory


@click.command("train")
@option("--model ARCH", "A name from `bench list models`, or timm:NAME. Default: by dataset.", "--arch", "architecture")
@option("--recipe NAME", "The training procedure; see `bench list recipes`.", default="natural")
@option("--dataset NAME", "Train on this dataset's source domain; see `bench list datasets`.", default="mnist-demo")
@flags.path_option("--out FILE", "The .safetensors file to write. Default: the cache that `bench run` searches.")
@option("--overwrite", "Replace a different model in the output file.")
@option("--epochs N", "The number of epochs of every stage. Default: depends on the architecture, recipe and dataset.")
@option("--lr RATE", "The classifier's learning rate. Default: depends on the architecture, recipe and dataset.")
@option("--batch-size N", "The number of images per batch. Default: depends on the architecture, recipe and dataset.")
@option("--set NAME=VALUE", "Another setting, such as optimizer=adam. Repeatable. Default: none.", multiple=True)
@option("--limit N", "Train on only the first N images. Default: all images.", type=IntRange(2))
@option("--size PIXELS", "The model's input size. Default: by architecture and dataset.", type=IntRange(16, 2048))
@option("--seed N", "The seed of the weights, order and augmentation.", type=IntRange(0, 2**63 - 1), default=0)
@option("--init MODEL", "Start from this model's weights. Default: random weights, or timm's pretrained weights.")
@option("--teacher MODEL", "The distillation teacher: a model, or an architecture to train. Default: by dataset.")
@option("--autoencoder FILE", "Use the autoencoder in this file. Default: train one if the recipe needs it.")
@option("--precision NAME", "The precision: fp32 or bf16.", type=Choice(["fp32", "bf16"]), default="fp32")
@flags.device
@flags.data_dir
def command(
    architecture: str | None, out: Path | None, device: str | None, data_dir: str | None, **options: Any
) -> None:
    """Train a source model, and print its checkpoint's path.

    To resume an interrupted training, repeat the command.
    """
    from bench.config.training_config import SETTING_FLAGS, TrainingConfig
    from bench.training.configured_job import prepare_training_job

    settings = {name: value for name in SETTING_FLAGS if (value := options.pop(name)) is not None}
    settings |= {name: value for name, _, value in (setting.partition("=") for setting in options.pop("set"))}
    config = TrainingConfig(model=architecture, out=str(out) if out else None, set=settings, **options)
    click.echo(prepare_training_job(config, device, get_data_directory(data_dir)).run(out, overwrite=config.overwrite))
