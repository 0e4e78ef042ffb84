"""The `bench` command. Each subcommand is one module, which defers slow imports until the subcommand runs."""

from importlib import import_module
from typing import Any

import click

from bench.utils.errors import BenchError, make_unknown_name_error

COMMANDS = ("run", "report", "diff", "tune", "train", "list", "check", "show", "inspect", "doctor")


class _LazyGroup(click.Group):
    """Import each subcommand on demand, and print a BenchError without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS]  # the submodule bench.cli.list shadows the builtin

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        if cmd_name not in COMMANDS:
            ctx.fail(str(make_unknown_name_error("command", cmd_name, COMMANDS)))
        return import_module(f"bench.cli.{cmd_name}").command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BenchError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="ttabench")
def main() -> None:
    """Benchmark test-time adaptation methods.

    Start with `bench run`, which runs a demo on bundled digits and needs no download. `bench COMMAND --help` lists
    the options of a command.
    """
