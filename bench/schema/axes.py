"""Parse the values of a sweep axis from the command line, TOML or Python."""

import os
import re
from collections.abc import Iterable
from typing import Any

from bench.utils.errors import BenchError

MAX_RANGE_LENGTH = 10_000


def parse_list(raw_value: Any) -> list[Any]:
    """Convert a comma-separated string, an iterable or a single value to a list without duplicates.

    A string that names an existing path is not split, even if it contains a comma.
    """
    if isinstance(raw_value, str) and "," in raw_value and os.path.exists(re.sub("^(folder|masks):", "", raw_value)):  # noqa: PTH110
        return [raw_value]
    if isinstance(raw_value, str):
        raw_value = [item.strip() for item in raw_value.split(",") if item.strip()]
    elif isinstance(raw_value, os.PathLike) or not isinstance(raw_value, Iterable):
        return [raw_value]
    unique_items: list[Any] = []  # not a dict, because items may be unhashable
    for item in raw_value:
        if item not in unique_items:
            unique_items.append(item)
    return unique_items


def parse_integers(axis: str, raw_value: Any) -> list[int]:
    """Parse non-negative integers and inclusive ranges, such as "1,3-5".

    Args:
        axis: The option's name, for the error message.
        raw_value: Any value that `parse_list` accepts.

    Returns:
        The distinct integers, in order of first occurrence.
    """
    integers: list[int] = []
    for item in parse_list(raw_value):
        match = re.fullmatch(r"(\d{1,18})(?:[-–](\d{1,18}))?", str(item))
        item_range = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(item_range) <= MAX_RANGE_LENGTH:
            raise BenchError(
                f"{axis} accepts non-negative integers and ascending ranges of at most {MAX_RANGE_LENGTH:,} values, "
                f"such as 1,3-5; got '{item}'."
            )
        integers += item_range
    return list(dict.fromkeys(integers))
