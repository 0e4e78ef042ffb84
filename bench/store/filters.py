"""Select stored cells by the names of `bench run`'s axes."""

import re
from collections import defaultdict
from typing import Any

from bench.schema.axes import parse_integers, parse_list
from bench.schema.corruption_groups import GROUPS
from bench.schema.stream_spec import parse_stream
from bench.store.names import MODEL_OPTION_PATTERN
from bench.store.shift_results import split_by_shift
from bench.store.store import Result
from bench.utils.errors import BenchError, make_unknown_name_error

# Each filter, and the attribute of `Cell` that it tests.
FILTERS = {
    "methods": "method",
    "datasets": "dataset",
    "models": "model",
    "corruptions": "corruption",
    "severities": "severity",
    "seeds": "seed",
    "limit": "limit",
    "batch_size": "batch_size",
    "order": "order",
    "stream": "stream",
    "protocol": "protocol",
    "precision": "precision",
    "device": "device",
    "recipes": "recipe",
}
_NUMERIC_FILTERS = {"severities", "seeds", "limit", "batch_size"}


def filter_results(results: list[Result], **filters: Any) -> list[Result]:
    """Return the results that pass every filter, one per shift.

    Args:
        results: The results to select from.
        **filters: For each name in `FILTERS`, a value, a list, a comma-separated string, or None for all values.

    Raises:
        BenchError: No result has one of the values, or none passes all filters.
    """
    selected = results = split_by_shift(results)
    for name, raw_value in filters.items():
        if name not in FILTERS:
            raise make_unknown_name_error("filter", name, FILTERS)
        if raw_value is not None:
            accepted_values = _expand_filter(name, raw_value, results)
            selected = [result for result in selected if getattr(result.cell, FILTERS[name]) in accepted_values]
    if not selected:
        raise BenchError("No stored cell passes all of these filters together. Leave one out.")
    return selected


def _expand_filter(name: str, raw_value: Any, results: list[Result]) -> set[Any]:
    """Return the stored values that a filter accepts, with groups, ranges and aliases expanded."""
    values = parse_integers(name, raw_value) if name in _NUMERIC_FILTERS else list(map(str, parse_list(raw_value)))
    if name == "stream":
        values = [str(parse_stream(str(value))) for value in values]
    field_name = FILTERS[name]
    stored_values = {getattr(result.cell, field_name) for result in results}
    expansions: dict[Any, set[Any]] = defaultdict(set)
    if name == "corruptions":
        expansions |= {group: members for group in GROUPS if (members := stored_values & set(GROUPS[group]))}
    for result in results:
        aliases = [alias for alias_field, alias in result.aliases if alias_field == field_name]
        if name == "models":
            aliases += [re.sub(MODEL_OPTION_PATTERN, "", model) for model in (result.cell.model, *aliases)]
        for alias in aliases:
            expansions[alias].add(getattr(result.cell, field_name))
    expansions |= {value: {value} for value in sorted(stored_values)}
    for value in values:
        if value not in expansions:
            raise make_unknown_name_error(field_name.replace("_", " "), str(value), map(str, expansions))
    # As in a run, --severities does not exclude clean images, whose severity is 0.
    return {member for value in values for member in expansions[value]} | ({0} if name == "severities" else set())
