"""Exceptions whose messages are shown to the user. Each message names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class BenchError(Exception):
    """Invalid input or a missing resource. The command line prints the message without a traceback."""


class CellsFailed(BenchError):
    """Some cells of a sweep failed. The successful cells are stored."""


class RunAborted(BenchError):
    """The user quit the debugger. No cell is recorded as failed for that."""


class MissingData(BenchError):
    """A dataset's files are not on disk, and cannot be downloaded automatically."""


class MissingSourceData(MissingData):
    """A dataset has no source images for a method. The message is the reason of the cell's `n/a` status."""


class ContractError(BenchError):
    """A method violated the contract of `adapt(model, stream)`."""


def make_unknown_name_error(kind: str, name: str, valid_names: Iterable[str]) -> BenchError:
    """Create the error for an unknown name, with the closest valid name as a suggestion.

    Args:
        kind: The category of the name, such as "dataset".
        name: The name that the user entered.
        valid_names: The accepted names. The message lists all of them.
    """
    choices = list(valid_names)
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(str(name).lower(), choices_by_lowercase, n=1, cutoff=0.5)
    suggestion = f" Did you mean '{choices_by_lowercase[matches[0]]}'?" if matches else ""
    return BenchError(f"Unknown {kind} '{name}'.{suggestion} Choose from: {', '.join(choices) or '(none)'}.")
