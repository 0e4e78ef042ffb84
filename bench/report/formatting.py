"""Format lists, ranges, shifts and settings as text."""

from collections.abc import Iterable, Mapping
from typing import Any

from bench.schema.corruption_groups import BENCHMARK
from bench.schema.domain_sequences import Shift as Shift
from bench.store.store import Result
from bench.utils.bulk import group_by as group_by

HASH_LENGTH = 8  # the number of characters of a hash that a report shows
RUN_SETTINGS = ("hardware", "versions")
HIDDEN_FIELDS = ("command", "class_names", "model_spec", "dataset_spec")


def format_ranges(numbers: Iterable[int]) -> str:
    """Format the distinct `numbers` as ranges, such as "1–3, 5"."""
    members = set(numbers)
    firsts = sorted(number for number in members if number - 1 not in members)
    lasts = sorted(number for number in members if number + 1 not in members)
    return ", ".join(
        f"{first}–{last}" if first < last else str(first) for first, last in zip(firsts, lasts, strict=True)
    )


def format_numbers(numbers: Iterable[int], singular: str = "seed", plural: str = "seeds") -> str:
    """Format the distinct `numbers` after a noun, such as "seed 0" or "seeds 0–2"."""
    distinct_numbers = set(numbers)
    return f"{singular if len(distinct_numbers) == 1 else plural} {format_ranges(distinct_numbers)}"


def join_names(names: Iterable[str]) -> str:
    """Join the distinct `names` with commas."""
    return ", ".join(dict.fromkeys(names))


def format_settings(settings: Mapping[str, Any]) -> str:
    """Format `settings` as sorted name=value pairs."""
    return " ".join(f"{name}={value}" for name, value in sorted(settings.items()))


def format_corruptions(names: list[str]) -> str:
    """List the corruption `names`, abbreviating the full benchmark."""
    return "the 15 benchmark corruptions" if set(names) == set(BENCHMARK) else join_names(names)


def format_shifts(shifts: Iterable[Shift]) -> str:
    """Format `shifts` as corruptions with their severities, such as "fog 1–5; snow, frost, each at 5"."""
    by_name = group_by(shifts, lambda shift: shift[0])
    by_ranges = group_by(by_name, lambda name: format_ranges(severity for _, severity in by_name[name] if severity))
    return "; ".join(
        f"{format_corruptions(names)}{', each at' * (len(names) > 1)} {ranges}" if ranges else join_names(names)
        for ranges, names in by_ranges.items()
    )


def sanitize_text(text: str) -> str:
    """Replace line breaks and control characters in `text`, which would end a table row or control a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def flatten_description(result: Result) -> dict[str, Any]:
    """Return every recorded setting of `result`, with dotted names for nested values."""
    description = result.cell.to_json() | {name: result.run.get(name, "") for name in RUN_SETTINGS}
    return dict(pair for name, value in description.items() for pair in flatten_setting(name, value))


def flatten_setting(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return the (name, value) pairs that show a field of `Cell` or one of `RUN_SETTINGS`."""
    if isinstance(value, dict):
        return [(f"{name}.{key}", item) for key, item in value.items()]
    if name == "shifts":
        return [(name, join_names(format_shifts([tuple(shift)]) for shift in value))]
    return [] if name in HIDDEN_FIELDS else [(name, " ".join(value) if name in ("notes", "needs") else value)]
