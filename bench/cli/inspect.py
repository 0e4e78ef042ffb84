"""The `bench inspect` command."""

from pathlib import Path
from typing import Any

import click

from bench.cli import flags
from bench.cli.flags import option
from bench.utils.console import print_status
from bench.utils.files import check_writable


@click.command("inspect")
@click.argument("method", default="tesla")
@option("--dataset NAME", "A classification dataset; see `bench list datasets`. Default: mnist-demo.", "datasets")
@option("--model MODEL", "The source model, as in `bench run`. Default: the dataset's model.", "models")
@option("--corruption NAME", "One corruption, or clean. Default: the dataset's first corruption.", "corruptions")
@option("--severity N", "The severity, starting at 1. Default: the highest.", "severities")
@option("--seed N", "The seed of the image order, the corruption and the method. Default: 0.", "seeds")
@flags.hyperparameter
@option("--limit N", "Adapt to only the first N images, at least 10. Default: all images.")
@option("--batch-size N", "The number of images per batch. Default: as in `bench run`.")
@option("--protocol NAME", "The protocol: one-pass or multi-pass. Default: one-pass.")
@option("--epochs N", flags.EPOCHS_HELP)
@flags.path_option("--out DIR", "The directory for the figures.", type=flags.DIRECTORY, default="figures")
@flags.device
@flags.data_dir
@flags.plugin
def command(method: str, out: Path, **options: Any) -> None:
    """Plot the feature space before and after adaptation.

    METHOD defaults to tesla, for which the learned augmentations are plotted too. No results are stored.
    """
    [config] = flags.build_configs(methods=[method], **options)
    check_writable(out / "features.png")

    from bench.diagnostics.inspection import inspect_cell
    from bench.report.inspection import write_inspection

    for path in write_inspection(inspect_cell(config), out):
        print_status(f"Wrote {path}.")
