"""The `bench doctor` command."""

import click

from bench.cli import flags
from bench.utils.errors import BenchError

ROW_FORMAT = "{:<16} {:<31} {:<9} {}"


@click.command("doctor")
@flags.device
def command(device: str | None) -> None:
    """Check the installation and the device.

    Print versions and device support, and compare each fast path with plain PyTorch.
    """
    from bench.diagnostics.doctor import describe_environment, run_checks
    from bench.runtime.devices import choose_device

    selected_device, failure_count = choose_device(device), 0
    for name, value in describe_environment(selected_device).items():
        click.echo(f"{name:<16} {value}")
    click.echo("\n" + ROW_FORMAT.format("Fast path", "Check", "Status", "Detail"))
    for outcome in run_checks(selected_device):
        click.echo(ROW_FORMAT.format(outcome.check.path_name, outcome.check.title, outcome.status, outcome.detail))
        failure_count += outcome.status not in ("ok", "skipped")
    if failure_count:
        raise BenchError(
            f"{failure_count} of the checks failed on {selected_device}. Set BENCH_FAST_PATHS=0 to run on plain "
            "PyTorch only, and include this output in a bug report."
        )
