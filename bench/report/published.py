"""Add the values that papers report to a table."""

import csv
import re
from functools import cache, partial
from importlib.resources import files
from statistics import fmean

from bench.report.comparison_groups import ComparisonGroup
from bench.report.formatting import Shift, group_by, join_names
from bench.report.layouts import Shifts, TableLayout
from bench.report.table import Entry, Row
from bench.schema.constants import CLEAN
from bench.schema.corruption_groups import BENCHMARK
from bench.utils.errors import make_unknown_name_error

CITATIONS = {
    "farina2024": "Farina 2024",
    "huang2026": "Huang 2026",
    "liu2024-log": "ViDA log",
    "niu2024-readme": "FOA README",
    "niu2025-readme": "SPA README",
    "sarkar2022": "Sarkar 2022",
    "sun2020": "Sun 2020",
    "tomar2023": "Tomar 2023",
    "wang2021-readme": "TENT README",
    "yang2026": "Yang 2026",
    "zhang2026": "Zhang 2026",
}
NOT_PUBLISHED = Entry("published", "not reported", [])
_PROTOCOLS = dict.fromkeys(("N-O", "Y-O", "one-pass", "continual"), "one-pass")
_PROTOCOLS |= dict.fromkeys(("N-M", "Y-M"), "multi-pass")
_PUBLISHED_DATASETS = {"kather": "kather-16"}
_PUBLISHED_METRICS = {"class-error": "class_avg_error", "dice": "dice", "dice-std": "dice_std", "miou": "miou"}

type Record = dict[str, str]


@cache
def read_published_records() -> list[Record]:
    """Return the rows of published.csv."""
    return list(csv.DictReader(files("bench.report").joinpath("published.csv").read_text("utf-8").splitlines()))


def add_published_rows(
    group: ComparisonGroup, layout: TableLayout, rows: list[Row], metric: str, model: str
) -> tuple[list[Row], str]:
    """Insert after each method's row one row per paper that reports the method.

    Args:
        group: The methods and their conditions.
        layout: The columns of the table.
        rows: One measured row per method of `group`.
        metric: The name of the metric in `rows`.
        model: The model's name in published.csv, or "" to derive it from the group's model.

    Returns:
        All rows, and a footnote that explains the published ones or their absence.
    """
    known_models = dict.fromkeys(record["model"] for record in read_published_records())
    if model and model not in known_models:
        raise make_unknown_name_error("published model", model, known_models)
    by_model = group_by(_select_records(group, metric), lambda record: record["model"])
    matches = (name for name in by_model if _matches_model(name, group.cell.model))
    model = model or max(matches, key=len, default="")
    all_rows, has_unstated_severity = [], False
    for method, (label, entries) in zip(group.methods, rows, strict=True):
        all_rows.append((label, entries))
        method_records = (record for record in by_model.get(model, []) if record["method"] == method.cell.method)
        for source, records in group_by(method_records, lambda record: record["source"]).items():
            # If a paper prints one result in several tables, the first table takes precedence.
            values = {_parse_shifts(record): _parse_value(record, metric) for record in reversed(records)}
            row = list(map(partial(_build_entry, values), [column.shifts for column in layout.columns], entries))
            if any(entry.value is not None for entry in row):
                has_unstated_severity |= any(record["severity"] == "unstated" for record in records)
                all_rows.append((f"{method.label} † {CITATIONS[source]}", row))
    if len(all_rows) == len(rows):
        other_models = join_names(name for name in by_model if name != model)
        hint = f" For values of another model, use --published with one of: {other_models}." * bool(other_models)
        return rows, f"No published value matches this table.{hint}"
    dataset = by_model[model][0]["dataset"]
    is_in_header = "dataset" in group.header_axes and dataset == group.cell.dataset
    return all_rows, (
        f"† Published value for {model}{f' on {dataset}' * (not is_in_header)}, with the authors' weights and number "
        "of images. In parentheses: the measured value minus the published value."
        + " The corruptions here are generated, so the values are not strictly comparable." * group.cell.generated
        + " The paper states no severity, so its value is compared with the mean of all five." * has_unstated_severity
    )


def _matches_model(published_name: str, model: str) -> bool:
    """Return whether `published_name` is the spec `model`, or an architecture that starts it after any prefix."""
    if ":" in published_name:  # a spec, whose options such as `templates` change the result
        return published_name == model
    return bool(re.match(rf"(\w+:)?{re.escape(published_name)}(?![a-z0-9])", model))


def _select_records(group: ComparisonGroup, metric: str) -> list[Record]:
    """Return the records that match the dataset, methods, stream and protocol of `group`, and `metric`."""
    cell, dataset = group.cell, re.sub(r"-5k|:source=val", "", group.cell.dataset)
    # A continual result depends on all corruptions before it. Papers use the benchmark's order at severity 5.
    sequence = list(map(tuple, cell.domain_sequence))
    is_continual = cell.stream == "continual" and sequence == [(name, 5) for name in BENCHMARK[: len(sequence)]]
    if cell.dataset_identity or not (is_continual or cell.stream in ("reset", "volumes")):
        return []  # a user's dataset, which has an identity, can have any name
    metrics = ("accuracy", "error") if metric in ("accuracy", "error") else (_PUBLISHED_METRICS.get(metric),)
    methods = {method.cell.method for method in group.methods}
    return [
        record
        for record in read_published_records()
        if record["dataset"] in (dataset, f"{dataset}-c", _PUBLISHED_DATASETS.get(dataset))
        if record["method"] in methods and record["metric"] in metrics
        if _PROTOCOLS.get(record["protocol"], cell.protocol) == cell.protocol
        if (record["protocol"] == "continual") == is_continual
    ]


def _parse_shifts(record: Record) -> frozenset[Shift]:
    names = {"mean15": BENCHMARK, "none": (CLEAN,)}.get(record["corruption"], (record["corruption"],))
    severities = range(1, 6) if record["severity"] in ("mean", "unstated") else [int(record["severity"] or 0)]
    return frozenset((name, severity) for name in names for severity in severities)


def _parse_value(record: Record, metric: str) -> float:
    is_complement = {record["metric"], metric} == {"accuracy", "error"}
    return 100 - float(record["value"]) if is_complement else float(record["value"])


def _build_entry(values: dict[frozenset[Shift], float], shifts: Shifts, measured: Entry) -> Entry:
    """Return the published value for `shifts`, or else the mean of published values that cover exactly `shifts`."""
    for parts in [shifts], [[shift] for shift in shifts], group_by(shifts, lambda shift: shift[0]).values():
        if all(frozenset(part) in values for part in parts):
            return make_published_entry(fmean(values[frozenset(part)] for part in parts), measured)
    return NOT_PUBLISHED


def make_published_entry(value: float, measured: Entry) -> Entry:
    """Return the entry of a published `value`, with its difference from `measured` if that has a value."""
    difference = "" if measured.value is None else f" ({measured.value - value:+z.1f})"
    return Entry("published", f"{value:.1f}†{difference}", [], value)
