"""The `bench tune` command."""

import shlex
from pathlib import Path
from typing import Any

import click
from click import IntRange

from bench.cli import flags
from bench.cli.flags import list_option, option
from bench.cli.run import sweep_options
from bench.utils.errors import BenchError

_TUNING_OPTIONS = ("budget", "on", "split", "images", "metric", "oracle", "dry_run")


@click.command("tune")
@flags.path_option("--out FILE", "The preset to write, with the selected values.", default="tuned.toml")
@option("--budget N", "The number of trials per method.", type=IntRange(2, 1000), default=7)
@option("--set METHOD.NAME=A,B", "Values to try; one value is fixed. Default: the method's candidates.", multiple=True)
@list_option("--on NAME,...", "The corruptions to tune on. Default: those of the group `extra` that are not reported.")
@option("--split NAME", "after:N to skip N test images, or training. Default: after:LIMIT if possible, else training.")
@option("--images N", "The number of images per corruption and severity. Default: --limit, or 2000.", type=IntRange(1))
@option("--metric NAME", "The metric to optimize, such as accuracy, nll, ece or dice. Default: the dataset's metric.")
@option("--oracle", "Tune on the reported cells themselves. Reports mark such results and do not rank them.")
@sweep_options
def command(out: Path, **options: Any) -> None:
    """Search hyperparameters on held-out data, and write a preset.

    --methods and the options after it describe the run that you will report, as in `bench run`. The search uses other
    corruptions and other images than that run.
    """
    tuning_options = {name: options.pop(name) for name in _TUNING_OPTIONS}
    reported_config, *other_configs = flags.build_configs(**options)
    if other_configs or reported_config.train or reported_config.cache:
        raise BenchError(
            "bench tune does not accept a preset with run-parts, [[train]] or cache. Run the preset first, and then "
            "tune with --models set to one of its checkpoint files."
        )

    from bench.tuning.tune import tune_methods

    if record := tune_methods(reported_config, out, **tuning_options):
        for name, search in record.methods.items():
            click.echo(f"{name}: {record.format_caption(name, search['chosen'])}")
            for trial in search["trials"]:
                marker = "*" if trial["values"] == search["chosen"] else " "
                values = " ".join(f"{key}={value}" for key, value in trial["values"].items())
                click.echo(f"  {marker} {format(trial['score'], '7.3f') if 'score' in trial else ' failed'}  {values}")
        click.echo(f"To run with the selected values: bench run --preset {shlex.quote(str(out))}")
