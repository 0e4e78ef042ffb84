"""The `bench run` command, and the sweep options that it shares with `bench tune`."""

from functools import cache
from importlib import import_module
from typing import Any

import click

from bench.cli import flags
from bench.cli.flags import list_option, option
from bench.utils.garbage_collection import freeze_imports

_MODELS_HELP = (
    "Source models: architectures (see `bench list models`), checkpoint files, robustbench:NAME, timm:NAME or "
    "FILE.py:FUNCTION. Default: the dataset's model."
)
_CORRUPTIONS_HELP = "Names or groups (see `bench list corruptions`), or clean. Default: the dataset's standard set."
_STREAM_HELP = (
    "How the images arrive: reset, continual, gradual or mixed. Join further parts with +: an order (dirichlet[:ALPHA]"
    ", sorted or volumes), imbalanced[:RATIO], recurring[:VISITS], forgetting[:IMAGES], and an update policy (episodic"
    ", window[:IMAGES] or timed[:PASSES]). Default: reset, which restarts from the source model for each shift."
)
sweep_options = flags.combine_options(
    list_option("--methods NAME,...", "The methods; see `bench list methods`. Default: the demo's eight methods."),
    list_option("--datasets NAME,...", "The datasets; see `bench list datasets`. Default: mnist-demo."),
    list_option("--models MODEL,...", _MODELS_HELP),
    list_option("--corruptions NAME,...", _CORRUPTIONS_HELP),
    list_option("--severities N,...", "Severities or ranges, such as 1-5 or 3,5. Default: all."),
    list_option("--seeds N,...", "The seeds of the image order, the corruptions and the methods. Default: 0."),
    option("--limit N", "Score only the first N images of the dataset. Default: all images."),
    list_option("--batch-size N,...", "The number of images per batch. Default: the dataset's, for online methods."),
    list_option("--order NAME,...", "The image order: shuffled, or file for the dataset's order. Default: shuffled."),
    list_option("--stream SPEC,...", _STREAM_HELP),
    list_option("--protocol NAME,...", "one-pass, or multi-pass to adapt for --epochs first. Default: one-pass."),
    option("--epochs N", flags.EPOCHS_HELP),
    list_option("--precision NAME,...", "The floating-point precision: fp32 or bf16. Default: fp32."),
    list_option("--device NAME,...", f"cpu, cuda, mps, or GPUs such as cuda:0,cuda:1. {flags.DEVICE_DEFAULT}"),
    option("--executor NAME", "How to start workers: local, dask or slurm. Default: local."),
    option("--workers N", "The number of workers. Default: one per device or per Dask worker, or 8 SLURM jobs."),
    option("--scheduler ADDRESS", "A running Dask scheduler, such as tcp://head:8786. Default: a local cluster."),
    option("--slurm KEY=VALUE", "An sbatch option, such as partition=gpu. Repeatable. Default: none.", multiple=True),
    flags.data_dir,
    option("--class-map FILE", "A JSON map from classes to model outputs. Default: match by name, else by index."),
    option("--results DIR", "The result store, which is also the cache of finished cells. Default: results."),
    flags.plugin,
    option("--preset NAME|FILE.toml", "Read options from a preset; see `bench list presets`. Default: none."),
    option("--dry-run", "Validate the options and print the plan, without downloading, training or running anything."),
)


@cache
def _import_sweep_without_gc() -> None:
    """Import the harness, and exclude its permanent objects from garbage collection."""
    with freeze_imports():
        import_module("bench.sweep")


@click.command("run")
@sweep_options
@option("--set METHOD.NAME=A,B", "Set or sweep a hyperparameter. Repeatable. Default: by method.", multiple=True)
@option("--split NAME", "The images to score: test, training, or after:N to skip N test images. Default: test.")
@option(
    "--save-adapted",
    "Store the final weights of each online method's cells, under adapted/ in --results.",
    default=None,
)
@option("--fail-fast", "Stop at the first cell that fails.", default=None)
@option("--pdb", "Run in this process, and open the debugger in the method's frame when a cell fails.", default=None)
def command(dry_run: bool, **options: Any) -> None:
    """Evaluate methods on datasets, and print result tables.

    Options shown with ",..." accept comma-separated lists. Each combination of their values is one cell, and cells
    that are already stored are not recomputed. Options override those of --preset. Without options, the command runs
    a demo on bundled digits.
    """
    configs = flags.build_configs(**options)
    _import_sweep_without_gc()

    from bench.report.render import render_report
    from bench.sweep import raise_failures, run_experiment

    if results := run_experiment(configs, dry_run=dry_run):
        click.echo(render_report(results), nl=False)
        raise_failures(results)
