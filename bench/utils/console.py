"""Print status messages and progress bars to standard error, so that standard output contains only results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

LOG_INTERVAL_SECONDS = 15
ESTIMATE_INTERVAL_SECONDS = 0.5


@cache
def _get_console() -> Console:
    from rich.console import Console

    return Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_status(message: str) -> None:
    """Print `message` verbatim to standard error, above any active progress bar."""
    _get_console().print(message)


def format_duration(seconds: float) -> str:
    """Format `seconds` as H:MM:SS."""
    return str(timedelta(seconds=round(seconds)))


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, such as "1 cell" or "1,200 cells"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def track_progress(
    title: str, total: float, initial: int = 0, format_remaining: Callable[[], str] | None = None
) -> Iterator[Callable[[float], None]]:
    """Show a progress bar on a terminal, or else print a line every `LOG_INTERVAL_SECONDS`.

    Args:
        title: The description of the task.
        total: The amount of work at completion.
        initial: The amount of work that was completed earlier, for a resumed task.
        format_remaining: Returns the remaining time as text, or "" if it is unknown. By default, it is extrapolated.

    Yields:
        A function `advance(amount)` that records completed work.
    """
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = _get_console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(
        *columns,
        TextColumn("{task.fields[remaining]}") if format_remaining else TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),  # a method's output appears above the bar, unless stdout is a pipe
        speed_estimate_period=3600,
        disable=not console.is_terminal,
    )
    task_id = bar.add_task(title, total=total, completed=initial, remaining="")
    start_time = last_output_time = time.monotonic()

    def extrapolate_remaining() -> str:
        completed = bar.tasks[0].completed
        return f"about {format_duration((time.monotonic() - start_time) * (total - completed) / (completed - initial))}"

    def advance(amount: float) -> None:
        nonlocal last_output_time
        bar.advance(task_id, amount)
        now, completed = time.monotonic(), bar.tasks[0].completed
        interval = LOG_INTERVAL_SECONDS if bar.disable else ESTIMATE_INTERVAL_SECONDS
        if now - last_output_time > interval and initial < completed < total:
            last_output_time, remaining = now, (format_remaining or extrapolate_remaining)()
            bar.update(task_id, remaining=remaining and f"{remaining} left")
            if bar.disable:
                print_status(f"{title}: {completed / total:.0%}" + f", {remaining} left" * bool(remaining))

    with bar:
        yield advance
