"""The [tuning] table of a preset, from which every report states how the hyperparameters were chosen."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, get_origin, get_type_hints

from bench.data.split import describe_split, overlaps_test_images
from bench.utils.console import format_count
from bench.utils.errors import BenchError


@dataclass(frozen=True, kw_only=True)
class TuningRecord:
    """The search that `bench tune` ran. The field names are the keys of the table."""

    budget: int
    metric: str
    dataset: str
    model: str
    stream: str
    corruptions: list[str]
    severities: list[int]
    split: str
    images: int
    seeds: list[int]
    oracle: bool
    methods: dict[str, dict[str, Any]]  # by method name: its `space`, its `trials` and the `chosen` values, as text

    @classmethod
    def from_table(cls, table: Any) -> Self:
        """Validate the parsed TOML `table`, and return it as a record."""
        expected_types = {name: get_origin(hint) or hint for name, hint in get_type_hints(cls).items()}
        is_complete = isinstance(table, dict) and {name: type(value) for name, value in table.items()} == expected_types
        if not is_complete or not all(
            isinstance(entry, dict) and isinstance(entry.get("chosen"), dict) and isinstance(entry.get("trials"), list)
            for entry in table["methods"].values()
        ):
            raise BenchError("The preset's [tuning] table has missing or invalid keys. Run `bench tune` again.")
        return cls(**table)

    def overlaps_run(self, corruptions: Iterable[str], limit: int | None) -> bool:
        """Return whether the search used data that a run on `corruptions` and `limit` test images reports."""
        shares_corruptions = not set(corruptions).isdisjoint(self.corruptions)
        return self.oracle or shares_corruptions or overlaps_test_images(self.split, limit)

    def format_caption(self, method: str, parameters: dict[str, str]) -> str:
        """Describe the search for `method`, or return an empty string if that method was not tuned.

        Args:
            method: The method's name.
            parameters: The hyperparameters that the method runs with, formatted as for --set.
        """
        if method not in self.methods or not (chosen := self.methods[method]["chosen"]):
            return ""
        trial_count = len(self.methods[method]["trials"])
        budget_note = f" (all there are; the budget was {self.budget})" * (trial_count < self.budget)
        severities = ", ".join(str(severity) for severity in self.severities if severity)
        changed_names = ", ".join(name for name, value in chosen.items() if parameters.get(name) != value)
        return (
            f"best {self.metric} of {format_count(trial_count, 'trial')}{budget_note} on {self.images:,} "
            f"{describe_split(self.split)} of {self.dataset} under {', '.join(self.corruptions)}"
            f"{f' at severity {severities}' * bool(severities)}, with {self.model} and the {self.stream} stream"
            f"{'s' * (' and ' in self.stream)}{f'; {changed_names} changed since' * bool(changed_names)}"
        )
