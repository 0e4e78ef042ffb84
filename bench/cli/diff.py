"""The `bench diff` command."""

from typing import Any

import click

from bench.cli.report import add_filter_flags


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--results", default="results", metavar="DIR", help="The store to search for keys. Default: results.")
@click.option("--metric", metavar="NAME", help="The metric to compare, as in `bench report`. Default: the dataset's.")
@add_filter_flags
def command(a: str, b: str, results: str, metric: str | None, **filters: Any) -> None:
    """Explain why two results differ.

    A and B can each be a store directory, a summary file, a cell's Parquet file or a cell's key.
    """
    from bench.report.difference import explain_difference, load_diff_operand
    from bench.store.filters import filter_results

    first, second = (filter_results(load_diff_operand(name, results), **filters) for name in (a, b))
    click.echo(explain_difference(first, second, metric).encode(), nl=False)
