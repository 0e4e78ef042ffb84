"""The rule that decides which stored results are current, for reports and `bench.load` alike.

A result depends on components, such as the method's code or the checkpoint's weights. It is outdated if a later run
of the same store saw another value of one of them, in any table. Runs that were merged from another store outdate
only each other. If a method still has several versions after that, each gets a name, and they are never averaged.
"""

import json
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from bench.hashing.inputs import get_hash_scheme
from bench.store.cell import Cell
from bench.store.names import get_priority, has_fixed_weights, merge_equal_models, separate_equal_names
from bench.store.result import Result
from bench.utils.bulk import group_by, pause_garbage_collection
from bench.utils.files import hash_json

VERSION_LENGTH = 8
_ENTRY_FIELDS = ("settings", "dataset_identity", "model", "weights", "n", "version")
INPUT_DESCRIPTIONS = {
    "files": "the file {}",
    "modules": "the module {}",
    "listings": "the list of {}",
    "packages": "the package {}",
    "libraries": "the version of {}",
    "environment": "the environment variable {}",
}


class Component(NamedTuple):
    """One thing that a result depends on."""

    description: str
    scope: Hashable  # results with one description and scope have one value, unless something was edited
    value: str | None
    comparable_within: Hashable  # values from different stores or hash schemes do not outdate each other
    # An edit that shows within `scope` also affects this wider scope, whose values cannot be compared.
    affected_scope: Hashable = None
    is_version: bool = True  # False for data, which belongs to a table and not to one of its rows

    @property
    def comparison_key(self) -> Hashable:
        return self.description, self.scope, self.comparable_within


@pause_garbage_collection()
def resolve_versions(history: list[Result], *, all_versions: bool = False) -> list[Result]:
    """Mark the outdated results, and name the versions, models and datasets that must be told apart.

    Args:
        history: Every version of every requested cell, in request order.
        all_versions: Whether to keep results that a later run replaced in their slot. They are marked as outdated.

    Returns:
        One result per table entry and version, in request order.
    """
    results = _mark_outdated(merge_equal_models(history))
    latest: dict[Hashable, Result] = {}
    for result in results:
        slot = result.owner, result.cell.slot
        if (previous := latest.setdefault(slot, result)) is not result:
            newest = max(previous, result, key=lambda candidate: candidate.requested_at)
            latest[slot] = replace(newest, aliases=previous.aliases | result.aliases)
    selected = _remove_duplicates(separate_equal_names(_name_versions(list(latest.values()))))
    if not all_versions:
        return selected
    selected_keys = {result.cell.key for result in selected}
    replaced = {result.cell.key: result for result in results if result.cell.key not in selected_keys}
    return selected + [
        result if result.status == "outdated" else result.mark_outdated("a later run replaced this cell")
        for result in replaced.values()
    ]


def describe_changes(previous: Cell, requested: Cell) -> list[str]:
    """Describe why `requested` has another key than `previous`, an earlier cell in the same slot."""
    if get_hash_scheme(previous.method_code) != get_hash_scheme(requested.method_code):
        return ["the stored code hash is of another scheme, and cannot be compared"]
    descriptions = {
        "method_code": "the method's code",
        "parameters": "the method's parameters",
        "weights": "the model's weights",
        "model_code": "the model's code",
        "harness_code": "ttabench's code",
        "data": "the images" if previous.images != requested.images else "the source data",
    }
    return [
        f"{text} changed" for name, text in descriptions.items() if getattr(previous, name) != getattr(requested, name)
    ]


_get_version_fields = attrgetter(
    *("status", "owner", "is_local", "requested_at", "cell.method", "cell.method_code", "cell.protocol", "cell.task"),
    *("cell.model_id", "cell.model_code", "cell.weights", "cell.recipe"),
    *("cell.dataset", "cell.dataset_id", "cell.dataset_identity"),
)


def _get_version_key(result: Result) -> Hashable:
    """Return a key under which results have the same status, priority and `_list_shared_components`."""
    cell, run = result.cell, result.run
    # The cells of one method configuration share these objects, so their content need not be hashed.
    identities = id(cell.parameters), id(cell.overrides), id(run.get("inputs"))
    return _get_version_fields(result), identities, run.get("origin")


def _list_shared_components(result: Result) -> Iterator[Component]:
    """Yield the components that do not depend on the shift and the seed."""
    if result.status == "n/a":
        return
    cell, owner = result.cell, result.owner
    scheme = get_hash_scheme(cell.method_code)
    dataset = cell.dataset, cell.dataset_id, cell.dataset_identity
    yield Component("the method's code", cell.method, cell.method_code, (owner, scheme))
    variant = cell.method, cell.overrides_json, cell.protocol, cell.model_id, dataset
    yield Component("the method's parameters", variant, json.dumps(cell.parameters, sort_keys=True), owner)
    for kind, description in INPUT_DESCRIPTIONS.items():
        for name, value in result.run.get("inputs", {}).get(kind, {}).items():
            # A merge can overwrite a local file with one that has the same key and other inputs.
            yield Component(description.format(name), cell.method, value, (owner, result.run.get("origin")))
    training = cell.task if has_fixed_weights(cell) else (cell.dataset_id, cell.recipe)
    yield Component("the model's weights", (cell.model_id, training), cell.weights, owner)
    model = cell.model_id, cell.weights, dataset
    yield Component("the model's code", model, cell.model_code, (owner, scheme), affected_scope=cell.model_id)
    yield Component("the dataset's files", cell.dataset_id, cell.dataset_identity, (owner, scheme), is_version=False)


def _list_image_components(result: Result) -> Iterator[Component]:
    """Yield the components that are specific to the stream of `result`."""
    if result.status == "n/a":
        return
    cell, scheme = result.cell, get_hash_scheme(result.cell.method_code)
    dataset, shifts = (cell.dataset, cell.dataset_id, cell.dataset_identity), tuple(cell.domain_sequence)
    # The rows of a table must share their images, so these are compared across stores, and local images win.
    images = cell.model_id, cell.weights, dataset, cell.model_code, shifts, cell.stream, cell.seed, cell.limit
    corruptions = dataset, *(name for name, _ in shifts)
    yield Component("the images", images, cell.images, scheme, corruptions, is_version=False)
    # These hyperparameters limit the source images that are hashed.
    source_counts = [str(value) for name, value in cell.parameters.items() if name.endswith("source_images")]
    source_data = images, cell.images, cell.method, cell.method_code, *source_counts
    yield Component("the source data", source_data, cell.data, scheme, is_version=False)


def _mark_outdated(results: list[Result]) -> list[Result]:
    if len(set(map(get_priority, results))) < 2 and all(result.status != "outdated" for result in results):
        return results
    groups = [(members, _list_shared_components) for members in group_by(results, _get_version_key).values()]
    groups += (([result], _list_image_components) for result in results)
    pairs = [(members[0], list(list_components(members[0]))) for members, list_components in groups]
    # Results of one run never outdate each other, so a component can have several current values.
    priorities: dict[Hashable, dict[str | None, tuple[bool, str]]] = defaultdict(dict)
    for result, result_components in sorted(pairs, key=lambda pair: get_priority(pair[0])):
        if result.status != "outdated":
            for component in result_components:
                priorities[component.comparison_key][component.value] = get_priority(result)

    def is_replaced(component: Component) -> bool:
        by_value = priorities[component.comparison_key]
        return bool(by_value) and by_value.get(component.value) != max(by_value.values())

    edit_times: dict[Hashable, str] = defaultdict(str)  # the last request that is known to precede an edit
    for result, result_components in pairs:
        for component in result_components:
            if component.affected_scope and is_replaced(component):
                key = result.owner, component.comparable_within, component.affected_scope
                edit_times[key] = max(edit_times[key], result.requested_at)

    def is_changed(result: Result, component: Component) -> bool:
        if is_replaced(component):
            return True
        edit_time = edit_times.get((result.owner, component.comparable_within, component.affected_scope))
        _, confirmed_at = priorities[component.comparison_key].get(component.value, (False, ""))
        return edit_time is not None and confirmed_at <= edit_time

    changes: dict[int, list[str]] = defaultdict(list)
    for (members, _), (result, result_components) in zip(groups, pairs, strict=True):
        for component in result_components if result.status != "outdated" else ():
            for member in members if is_changed(result, component) else ():
                changes[id(member)].append(component.description)
    return [
        result.mark_outdated(f"{' and '.join(changes[id(result)])} changed") if id(result) in changes else result
        for result in results
    ]


def _name_versions(all_results: list[Result]) -> list[Result]:
    """Set `Cell.version` on the results of each method whose current results differ in a component."""
    groups = list(group_by(range(len(all_results)), lambda index: _get_version_key(all_results[index])).values())
    results = [all_results[indices[0]] for indices in groups]
    values = [
        {(part.description, part.scope): part.value for part in _list_shared_components(result) if part.is_version}
        for result in results
    ]
    distinct_values: dict[str, dict[tuple[str, Hashable], set[str | None]]] = defaultdict(lambda: defaultdict(set))
    owner_values: dict[Hashable, dict[tuple[str, Hashable], str | None]] = defaultdict(dict)
    for result, result_values in sorted(zip(results, values, strict=True), key=lambda pair: get_priority(pair[0])):
        if result.status != "outdated":
            owner_values[result.owner, result.cell.method] |= result_values
            for key, value in result_values.items():
                distinct_values[result.cell.method][key].add(value)
    conflicts = {
        method: [key for key, key_values in by_key.items() if len(key_values) > 1]
        for method, by_key in distinct_values.items()
    }

    versions: dict[int, dict[str, str | None]] = {}
    for index, (result, result_values) in enumerate(zip(results, values, strict=True)):
        method = result.cell.method
        # An outdated result belongs in the row of its replacement, and so does one that lacks a recorded input.
        current_values = owner_values[result.owner, method] | ({} if result.status == "outdated" else result_values)
        keys = [key for key in conflicts.get(method, ()) if key in result_values or key[1] == method]
        if keys and result.status != "n/a":
            versions[index] = {key[0]: current_values.get(key) for key in keys}
    local_versions = {hash_json(version) for index, version in versions.items() if results[index].is_local}
    merged_methods = {results[index].cell.method for index in versions if not results[index].is_local}

    named = list(all_results)
    for index, version in versions.items():
        cell, name = results[index].cell, hash_json(version)[:VERSION_LENGTH]
        if local_versions and cell.method in merged_methods:
            name += ", local" if hash_json(version) in local_versions else ", merged"
        note = f"The store has several versions of {cell.method}, which may differ in {' and '.join(version)}."
        for member_index in groups[index]:
            cell = (result := all_results[member_index]).cell
            named[member_index] = replace(result, cell=cell.relabel(version=name, notes=[*cell.notes, note]))
    return named


def _remove_duplicates(results: list[Result]) -> list[Result]:
    """Keep one result per table entry and version: a finished one if possible, then by `get_priority`."""
    entries = group_by(results, attrgetter(*(f"cell.{name}" for name in _ENTRY_FIELDS)))
    return [max(members, key=_rank_duplicate) if members[1:] else members[0] for members in entries.values()]


def _rank_duplicate(result: Result) -> tuple[bool, bool, tuple[bool, str]]:
    return result.status == "ok", result.status != "outdated", get_priority(result)
