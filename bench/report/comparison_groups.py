"""Split results into groups that may share a table, and each group into one row per method configuration."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from bench.report.display import DisplayNames
from bench.report.formatting import HASH_LENGTH, Shift, format_settings, group_by, join_names
from bench.report.layouts import Shifts, select_overview_shifts
from bench.report.variants import (
    ORACLE,
    CellIndex,
    drop_duplicate_variants,
    get_index,
    get_tuning_suffix,
    get_variant_key,
    split_partial_variants,
)
from bench.schema.constants import CLEAN
from bench.schema.stream_spec import DEFAULT_STREAM
from bench.store.cell import Cell
from bench.store.shift_results import get_shift, split_by_shift
from bench.store.store import Result
from bench.utils.bulk import pause_garbage_collection
from bench.utils.errors import BenchError

REQUIREMENT_MARKERS = {
    "source-images": ("‡", "source images"),
    "source-statistics": ("‡", "source feature statistics"),
    "training": ("§", "special training of the source model"),
}
_CONDITION_FIELDS = (
    *("dataset", "dataset_identity", "model", "n", "order", "stream"),
    *("clean_images", "protocol", "precision", "device"),
)
_get_condition_fields = attrgetter(*_CONDITION_FIELDS)


@dataclass(eq=False)
class MethodResults:
    """The results of a method with one version and one choice of overrides, weights, batch size and epochs."""

    label: str
    cell: Cell  # the most recently requested cell, which represents the others
    results: dict[CellIndex, Result]
    default_label: str = ""  # the label before display names are applied

    @property
    def marked_label(self) -> str:
        """The label, with a marker for each requirement beyond an ordinary source model."""
        return " ".join([self.label, *list_requirement_markers(self.cell)])

    @cached_property
    def _not_applicable_result(self) -> Result | None:
        results = self.results.values()
        return next(iter(results)) if all(result.status == "n/a" for result in results) else None

    def get_result(self, index: CellIndex) -> Result | None:
        """Return the result at `index`. A method that cannot run on the model is n/a at every index."""
        return self.results.get(index) or self._not_applicable_result

    def get_status(self, index: CellIndex) -> tuple[str, str]:
        """Return the status of the result at `index`, and the reason for that status."""
        return (result.status, result.reason) if (result := self.get_result(index)) else ("missing", "not requested")


@dataclass(eq=False)
class ComparisonGroup:
    """Results that were measured under the same conditions, and may therefore share a table."""

    cell: Cell  # any cell of the group, which represents the conditions
    methods: list[MethodResults]
    display_names: DisplayNames
    varied_methods: list[str]  # not empty if the group holds the cells of an ablation of these methods
    header_axes: list[str] = field(default_factory=list)  # the axes that a column header names, and `name` omits

    @cached_property
    def results(self) -> list[Result]:
        """The results of all methods."""
        return [result for method in self.methods for result in method.results.values()]

    @cached_property
    def seeds(self) -> dict[Shift, set[int]]:
        """The seeds that every method must have for each shift."""
        by_shift = group_by(self.results, lambda result: get_shift(result.cell))
        return {shift: {result.cell.seed for result in results} for shift, results in by_shift.items()}

    @cached_property
    def overview_shifts(self) -> Shifts:
        """The shifts of the widest mean, which the figures and the HTML overview show."""
        return select_overview_shifts(tuple(self.seeds))

    @cached_property
    def hardware(self) -> list[str]:
        """The distinct hardware descriptions of the completed cells."""
        return sorted({result.run["hardware"] for result in self.results if result.status == "ok"})

    @cached_property
    def notes(self) -> list[str]:
        """The distinct caption sentences of the cells."""
        return list(dict.fromkeys(note for result in self.results for note in result.cell.notes))

    @cached_property
    def harness_hashes(self) -> set[str]:
        """The code hashes of the versions of the harness that computed the completed cells."""
        return {result.cell.harness_code for result in self.results if result.status == "ok"}

    @property
    def name(self) -> str:
        """The dataset and the model, with the stream and the protocol unless they are the defaults."""
        parts = {axis: self.get_axis_name(axis) for axis in ("dataset", "model")}
        if self.cell.stream != DEFAULT_STREAM:
            parts["stream"] = f"{self.get_axis_name('stream')} stream"
        if self.cell.protocol == "multi-pass":
            parts["protocol"] = self.get_axis_name("protocol")
        name = ", ".join(text for axis, text in parts.items() if axis not in self.header_axes) or "each dataset"
        varied = join_names(self.display_names.get_name("methods", method) for method in self.varied_methods)
        return name + f", with variants of {varied}" * bool(varied)

    def get_axis_name(self, axis: str) -> str:
        """Return the display name of the group's "dataset", "model", "stream" or "protocol"."""
        return self.display_names.get_name(f"{axis}s", getattr(self.cell, axis))

    def find_method(self, name: str) -> MethodResults | None:
        """Return the row with the label `name`, or else the only row of the method `name`, or None."""
        matches = [method for method in self.methods if name in (method.label, method.default_label)]
        matches = matches or [method for method in self.methods if method.cell.method == name]
        if len(matches) > 1:
            labels = ", ".join(f"'{method.label}'" for method in matches)
            raise BenchError(f"--baseline '{name}' matches {len(matches)} rows on {self.name}. Use one of: {labels}.")
        return matches[0] if matches else None

    def list_indices(self, shifts: Shifts) -> list[CellIndex]:
        """Return the cells that a mean over `shifts` requires, ordered by seed."""
        seeds = sorted({seed for shift in shifts for seed in self.seeds.get(shift, ())})
        return [(shift, seed) for seed in seeds for shift in shifts]


def list_requirement_markers(cell: Cell) -> list[str]:
    """Return a marker for each requirement of `cell` beyond an ordinary source model."""
    return list(dict.fromkeys(REQUIREMENT_MARKERS[need][0] for need in cell.needs))


def get_conditions(cell: Cell) -> dict[str, Hashable]:
    """Return the settings of `cell` that must be equal for all cells in a table."""
    return dict(zip((*_CONDITION_FIELDS, "sequence"), _get_condition_values(cell), strict=True))


def _get_condition_values(cell: Cell) -> tuple[Hashable, ...]:
    if not cell.shifts:
        return *_get_condition_fields(cell), ()
    # Streams through the same corruptions, each at one severity, share a table. Other streams would share a column.
    names, severities = zip(*cell.domain_sequence, strict=True)
    return *_get_condition_fields(cell), names if len(set(severities)) == 1 else tuple(cell.domain_sequence)


@pause_garbage_collection()
def build_comparison_groups(results: list[Result], display_names: DisplayNames | None = None) -> list[ComparisonGroup]:
    """Split `results` by their conditions, and by whether their corruptions are generated or released."""
    groups, names = list[ComparisonGroup](), display_names or DisplayNames()
    for members in group_by(split_by_shift(results), lambda result: _get_condition_values(result.cell)).values():
        # Clean images are neither generated nor released, so they join the first group.
        clean = [result for result in members if result.cell.corruption == CLEAN]
        corrupted = [result for result in members if result.cell.corruption != CLEAN]
        first, *others = list(group_by(corrupted, lambda result: result.cell.generated).values()) or [[]]
        for comparable in first + clean, *others:
            subsets = split_partial_variants(drop_duplicate_variants(comparable))
            groups += (_build_group(subset, names, varied_methods) for subset, varied_methods in subsets)
    axes = ("dataset", "model", "stream", "protocol")
    return sorted(groups, key=lambda group: [names.get_rank(f"{axis}s", getattr(group.cell, axis)) for axis in axes])


def _build_group(results: list[Result], display_names: DisplayNames, varied_methods: list[str]) -> ComparisonGroup:
    methods = []
    for method_results in group_by(results, lambda result: result.cell.method).values():
        for variant_results in group_by(method_results, get_variant_key).values():
            methods += _split_by_version(variant_results)
    label_rows([group := ComparisonGroup(results[0].cell, methods, display_names, varied_methods)])
    methods.sort(key=lambda method: display_names.get_rank("methods", method.default_label, method.cell.method))
    return group


def label_rows(groups: list[ComparisonGroup]) -> None:
    """Set the row labels of `groups`, which share a table, so that equal labels have equal meanings."""
    cells_by_group = [[method.cell for method in group.methods] for group in groups]
    for group, row_cells in zip(groups, cells_by_group, strict=True):
        for method in group.methods:
            name, suffix = method.cell.method, _build_label_suffix(method.cell, row_cells, cells_by_group)
            method.default_label, label = name + suffix, group.display_names.get_name("methods", name) + suffix
            method.label = group.display_names.get_name("methods", method.default_label, label)
            method.label += f" {ORACLE}" * (method.cell.oracle and ORACLE not in method.label)
        for label, rows in group_by(group.methods, lambda method: method.label).items():
            if len(default_labels := dict.fromkeys(row.default_label for row in rows)) > 1:
                names = " and ".join(default_labels)
                raise BenchError(f"[report.names] gives {names} the same name, '{label}'. Use different names.")


def _split_by_version(results: list[Result]) -> list[MethodResults]:
    """Return one row per version and set of weights among the results of one method and its settings."""
    # Later results take precedence within a row, and current ones over outdated ones.
    ordered = sorted(results, key=lambda result: (result.status != "outdated", result.requested_at))
    rows = []
    for version in dict.fromkeys(result.cell.version for result in results if result.status != "n/a") or [""]:
        members = [result for result in ordered if result.cell.version == version or result.status == "n/a"]
        # An outdated cell belongs in the row of its replacement. So does an n/a cell that never needed weights.
        current = [result for result in members if result.cell.weights and result.status != "outdated"]
        for weights, cell in {result.cell.weights: result.cell for result in current or members[-1:]}.items():
            row = [result for result in members if result.cell.weights in (weights, "") or result.status == "outdated"]
            by_index = {get_index(result): result for result in row}
            rows.append(MethodResults("", cell.relabel(version=version), by_index))
    return rows


def _build_label_suffix(cell: Cell, row_cells: list[Cell], cells_by_group: list[list[Cell]]) -> str:
    """Return the settings of `cell` that distinguish rows of its method. `row_cells` is one of `cells_by_group`."""
    suffix = get_tuning_suffix(cell)
    variants_by_group = [[other for other in cells if other.method == cell.method] for cells in cells_by_group]
    # Tuned values appear in the caption, and in the label only if they distinguish two rows.
    is_unique = all(
        len({format_settings(other.overrides) for other in variants if get_tuning_suffix(other) == suffix}) < 2
        for variants in variants_by_group
    )
    parts = ["" if cell.tuning and is_unique else format_settings(cell.overrides), suffix]
    for name in ("recipe", "batch_size", "epochs"):
        if any(len({getattr(other, name) for other in variants}) > 1 for variants in variants_by_group):
            parts.append(f"({name.replace('_', ' ')} {getattr(cell, name)})")
    if cell.version:
        parts.append(f"(version {cell.version})")
    elif cell.weights and {other.weights for other in row_cells if other.recipe == cell.recipe} - {cell.weights, ""}:
        parts.append(f"(weights {cell.weights[:HASH_LENGTH]})")
    return "".join(f" {part}" for part in parts if part)
