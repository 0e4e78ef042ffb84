"""Option declarations and parsing that several commands share."""

from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from bench.schema.axes import parse_list

if TYPE_CHECKING:
    from bench.config.sweep_config import SweepConfig

type Decorator = Callable[[Any], Any]


def option(usage: str, help_text: str, *other_names: str, **settings: Any) -> Decorator:
    """Declare a click option. A `default` in `settings` is appended to the help text.

    Args:
        usage: The flag and its metavariable, such as "--limit N". A flag without a metavariable is a switch.
        help_text: What the option does, its values and its default.
        *other_names: Aliases of the flag, or the name of the command's parameter.
        **settings: Further arguments of `click.option`.
    """
    flag, _, metavar = usage.partition(" ")
    if settings.get("default") is not None:
        help_text += f" Default: {settings['default']}."
    settings |= {"metavar": metavar} if metavar else {"is_flag": True}
    return click.option(flag, *other_names, help=help_text, **settings)


def _parse_comma_lists(_context: click.Context, flag: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    items = [item for value in values for item in parse_list(value)]
    if values and not items:
        raise click.BadParameter("the list is empty. Pass at least one value, or omit the option.", param=flag)
    return items or None


# A repeatable option whose value is a list of strings, or None if it is omitted.
list_option = partial(option, multiple=True, callback=_parse_comma_lists)
# An option whose value is a Path with `~` expanded, or None if it is omitted and has no default.
path_option = partial(option, callback=lambda _context, _flag, path: path and Path(path).expanduser())
FILE = click.Path(dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)


def combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that applies `options`, which the help then lists in this order."""
    return lambda function: reduce(lambda decorated, decorator: decorator(decorated), reversed(options), function)


def build_configs(**values: Any) -> list[SweepConfig]:
    """Build one SweepConfig per part that the preset runs. Omitted options leave the preset's values unchanged."""
    from bench.config.sweep_config import build_sweep_configs

    return build_sweep_configs(**{name: value for name, value in values.items() if value not in ((), None)})


DEVICE_DEFAULT = "Default: the first available of cuda, mps and cpu."
EPOCHS_HELP = "The number of unscored passes of the multi-pass protocol. Default: the method's value, or 5."

plugin = option(
    "--plugin FILE", "Load methods or corruptions from a .py file. Repeatable. Default: none.", "plugins", multiple=True
)
data_dir = option("--data-dir DIR", "The directory of datasets. Default: $BENCH_DATA, or the user's data directory.")
device = option("--device NAME", f"The device: cpu, cuda, cuda:N or mps. {DEVICE_DEFAULT}")
hyperparameter = option(
    "--set METHOD.NAME=VALUE", "Set a hyperparameter. Repeatable. Default: the method's value.", multiple=True
)
