"""Build captions and footnotes from the cells' stored descriptions."""

from collections.abc import Callable, Iterator

from bench.report.comparison_groups import REQUIREMENT_MARKERS, ComparisonGroup, MethodResults
from bench.report.formatting import HASH_LENGTH, format_numbers, format_settings, format_shifts, group_by, join_names
from bench.report.layouts import Shifts, TableLayout
from bench.report.table import INCOMPLETE_STATUSES
from bench.report.variants import CellIndex
from bench.schema.constants import CLEAN
from bench.schema.corruption_groups import BENCHMARK
from bench.store.cell import Cell
from bench.store.metrics import NO_COLLAPSE
from bench.store.shift_results import get_shift
from bench.store.store import Result
from bench.utils.console import format_count

MAX_LISTED_ITEMS = 6  # cells, reasons or methods per footnote; the CSV format lists all of them
MAX_REASON_LENGTH = 300


def build_caption(group: ComparisonGroup, shifts: Shifts) -> list[str]:
    """Return the sentences that state the conditions, weights and hyperparameters of `group` under `shifts`."""
    images, conditions = _describe_conditions(group, tuple(shift for shift in shifts if shift in group.seeds))
    sentences = [f"{images}; {conditions}"]
    if "dataset" in group.header_axes:  # two sentences, so that the datasets of a table can share the first
        sentences = [conditions[0].upper() + conditions[1:], f"{images}."]
    if weights := _describe_per_method(group, _describe_weights, "; "):
        sentences.append(f"Weights: {weights}.")
    if defaults := _describe_per_method(group, lambda cell: format_settings(cell.dataset_defaults), "; ", labeled=True):
        sentences.append(f"Default hyperparameters for this dataset: {defaults}.")
    tuned_cells = [method.cell for method in group.methods if method.cell.tuning]
    for (tuning, is_oracle), cells in group_by(tuned_cells, lambda cell: (cell.tuning, cell.oracle)).items():
        heading = "Oracle, not ranked because it was tuned on the reported corruptions or images"
        values = "; ".join(f"{cell.method} {format_settings(cell.overrides) or 'at its defaults'}" for cell in cells)
        sentences.append(f"{heading if is_oracle else 'Tuned'} ({tuning}): {values}.")
    if len(group.harness_hashes) > 1:
        sentences.append("The results come from several versions of the harness.")
    if group.cell.metric == "dice":
        sentences.append("Dice is computed per volume over all classes except class 0, then averaged over volumes.")
    return sentences + group.notes


def _describe_conditions(group: ComparisonGroup, shifts: Shifts) -> tuple[str, str]:
    """Return a phrase that describes the images, and a sentence with the other conditions."""
    cell = group.cell
    images = f"n = {cell.n:,}" + f" in total, from {cell.limit:,} images per shift" * (cell.limit != cell.n)
    origin = "generated corruptions" if cell.generated else "released corruptions"
    images += ", no corruption" if all(name == CLEAN for name, _ in shifts) else f", {origin}"
    images += f" (dataset hash {cell.dataset_identity[:HASH_LENGTH]})" * bool(cell.dataset_identity)
    by_seeds = group_by(shifts, lambda shift: format_numbers(group.seeds[shift]))
    seeds = " and ".join(text + f" ({format_shifts(by_seeds[text])})" * (len(by_seeds) > 1) for text in by_seeds)
    seeds += " (mean ± standard deviation)" * any(len(group.seeds[shift]) > 1 for shift in shifts)
    names = tuple(dict.fromkeys(name for name, _ in cell.domain_sequence))
    sequence = " through " + ("the 15 benchmark corruptions" if names == BENCHMARK else join_names(names))
    protocol = cell.protocol
    if any(method.cell.epochs for method in group.methods):
        protocol += f" with unscored passes: {_describe_per_method(group, lambda cell: str(cell.epochs))}"
    is_in_labels = all(f"(batch size {method.cell.batch_size})" in method.label for method in group.methods)
    batch_size = "as in each label" if is_in_labels else _describe_per_method(group, lambda cell: str(cell.batch_size))
    return images, (
        f"{seeds}; {cell.order} order; {cell.stream} stream{sequence * bool(cell.shifts)}; {protocol}; "
        f"batch size {batch_size}; {cell.precision} on {cell.device}."
    )


def _describe_weights(cell: Cell) -> str:
    return f"training recipe {cell.recipe}, hash {cell.weights[:HASH_LENGTH]}" if cell.weights else ""


def _describe_per_method(
    group: ComparisonGroup, describe: Callable[[Cell], str], separator: str = ", ", *, labeled: bool = False
) -> str:
    """List each result of `describe` with its methods. Omit the methods if all agree, unless `labeled` is set."""
    by_text = group_by(group.methods, lambda method: describe(method.cell))
    most_common = max(by_text, key=lambda text: len(by_text[text]))
    if len(by_text) == 1 and not labeled:
        return most_common
    labels = {text: join_names(method.label for method in methods) for text, methods in by_text.items() if text}
    if len(by_text[most_common]) > MAX_LISTED_ITEMS and len(labels) == len(by_text) > 1:
        del labels[most_common]  # moves the key to the end
        labels[most_common] = "all other methods"
    return separator.join(f"{text} ({names})" for text, names in labels.items())


def build_footnotes(group: ComparisonGroup, layout: TableLayout) -> Iterator[str]:
    """Yield the reason for each entry of `layout` that has no value, then the meaning of each requirement marker."""
    indices = dict.fromkeys(index for column in layout.columns for index in group.list_indices(column.shifts))
    causes: dict[str, dict[str, list[str]]] = {status: {} for status in INCOMPLETE_STATUSES}
    for method in group.methods:
        if all((result := method.results.get(index)) and result.status == "ok" for index in indices):
            continue
        for (status, reason), affected in group_by(indices, method.get_status).items():
            if status != "ok":
                scope = "" if len(affected) == len(indices) else f" at {_format_indices(group, affected)}"
                reason_text = reason[:MAX_REASON_LENGTH].rstrip(". \n") + " ..." * (len(reason) > MAX_REASON_LENGTH)
                causes[status].setdefault(f"{scope}: {reason_text}.", []).append(method.label)
    for status, labels in causes.items():
        yield from [f"{status}: {join_names(labels[cause])}{cause}" for cause in labels][:MAX_LISTED_ITEMS]
        if len(labels) > MAX_LISTED_ITEMS:
            yield f"{status}: {len(labels) - MAX_LISTED_ITEMS} more; use --format csv to list all reasons."
    for need, (marker, description) in REQUIREMENT_MARKERS.items():
        if names := join_names(method.label for method in group.methods if need in method.cell.needs):
            yield f"{marker} Needs {description}: {names}."


def _format_indices(group: ComparisonGroup, indices: list[CellIndex]) -> str:
    by_shift = group_by(indices, lambda index: index[0])
    if len(set().union(*group.seeds.values())) == 1:
        return format_shifts(by_shift)
    by_seeds = group_by(by_shift, lambda shift: format_numbers(seed for _, seed in by_shift[shift]))
    return " and ".join(f"{format_shifts(shifts)} ({seeds})" for seeds, shifts in by_seeds.items())


def get_collapse_step(result: Result) -> int | None:
    """Return the step from which an online method predicted a single class, or None."""
    step = result.get_metric("collapse") if result.cell.state == "online" else NO_COLLAPSE
    return None if step == NO_COLLAPSE else int(step)


def describe_collapses(method: MethodResults, shifts: Shifts) -> list[str]:
    """Return a footnote that lists where `method` collapsed under `shifts`, or an empty list."""
    selected_shifts = set(shifts)
    events = {
        result.cell.key: f"step {step} of {_describe_stream(result.cell)} (seed {seed})"
        for (shift, seed), result in method.results.items()
        if shift in selected_shifts and result.status == "ok" and (step := get_collapse_step(result)) is not None
    }
    listed_events = join_names(list(events.values())[:MAX_LISTED_ITEMS])
    if len(events) > MAX_LISTED_ITEMS:
        listed_events += f", and in {format_count(len(events) - MAX_LISTED_ITEMS, 'more cell')}"
    return [f"{method.label} collapsed to one class at {listed_events}."] if events else []


def _describe_stream(cell: Cell) -> str:
    severities = [severity for _, severity in cell.domain_sequence if severity]
    suffix = f" at {format_numbers(severities, 'severity', 'severities')}" if severities else ""
    return f"the stream{suffix}" if cell.shifts else format_shifts([get_shift(cell)])
