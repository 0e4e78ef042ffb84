"""The `bench check` command."""

from typing import Any

import click

from bench.cli import flags
from bench.cli.flags import option
from bench.utils.errors import BenchError


@click.command("check")
@click.argument("method")
@flags.plugin
@option("--datasets NAME", "The dataset. Default: mnist-demo, or mnist-masks for a segmentation-only method.")
@option("--models MODEL", "The source model, as in `bench run`. Default: the dataset's architecture.")
@flags.hyperparameter
@flags.data_dir
def command(method: str, **options: Any) -> None:
    """Test that a method follows the harness's contract.

    METHOD is the name of a built-in method or of one in --plugin. The tests run on 22 images on the CPU and store no
    results. Every built-in method passes them.
    """
    from bench.diagnostics.contract import check_method

    failure_count = 0
    for result in check_method(method, **options):
        click.echo(f"FAILED  {result.title}: {result.failure}" if result.failure else f"ok      {result.title}")
        failure_count += bool(result.failure)
    if failure_count:
        raise BenchError(f"{method} failed {failure_count} of the contract tests. See the lines marked FAILED.")
