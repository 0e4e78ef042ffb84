"""Give equal models one name, and different models or datasets different names."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace
from operator import attrgetter

from bench.hashing.inputs import get_hash_scheme
from bench.store.cell import Cell
from bench.store.result import Result

MODEL_OPTION_PATTERN = r":[a-z_-]+=.*"


def has_fixed_weights(cell: Cell) -> bool:
    """Return whether the model is a file or a hub's model, whose weights depend on neither dataset nor recipe."""
    return "." in cell.model_id.partition("=")[0] or cell.model_id.startswith(("hf:", "torchvision:"))


def get_priority(result: Result) -> tuple[bool, str]:
    """Return a sort key by which local results rank above merged ones, and later requests above earlier ones."""
    return result.is_local, result.requested_at


def merge_equal_models(results: list[Result]) -> list[Result]:
    """Rename models with equal weights, options and code to one of their names.

    An architecture's name is preferred, because its table holds other recipes too. Next comes a file that has not
    been overwritten, and then the latest request.
    """

    def get_content(cell: Cell) -> Hashable:
        return cell.dataset, cell.weights, cell.model_code

    names = {(get_content(cell), cell.model, cell.model_id) for result in results if (cell := result.cell).weights}
    if len(names) == len({content for content, _, _ in names}):
        return results
    ordered = sorted((result for result in reversed(results) if result.cell.weights), key=get_priority)
    latest_contents = {(result.cell.dataset, result.cell.model_id): get_content(result.cell) for result in ordered}
    cells = sorted(
        (result.cell for result in ordered),
        key=lambda cell: (
            not has_fixed_weights(cell),
            latest_contents[cell.dataset, cell.model_id] == get_content(cell),
        ),
    )
    preferred_cells = {get_content(cell): cell for cell in cells}
    merged = []
    for result in results:
        preferred = preferred_cells.get(get_content(result.cell), result.cell)
        is_renamed = (preferred.model, preferred.model_id) != (result.cell.model, result.cell.model_id)
        merged.append(
            _rename(result, "model", preferred.model, model_spec=preferred.model_id) if is_renamed else result
        )
    return merged


def separate_equal_names(results: list[Result]) -> list[Result]:
    """Name different models, or different datasets, that have one name by their specs instead."""
    for field_name in "model", "dataset":
        names = set(map(attrgetter("cell.dataset", f"cell.{field_name}", f"cell.{field_name}_id"), results))
        if len(names) == len({name[:2] for name in names}):
            continue
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index, cell in enumerate(result.cell for result in results):
            if cell.command:
                # Equal contents cannot be recognized across hash schemes.
                groups[cell.dataset, getattr(cell, field_name), get_hash_scheme(cell.method_code)].append(index)
        results = list(results)
        for indices in groups.values():
            cells = {getattr(results[index].cell, f"{field_name}_id"): results[index].cell for index in indices}
            if len(cells) == 1 or (
                field_name == "dataset" and len({cell.dataset_identity for cell in cells.values()}) == 1
            ):
                continue
            specs = {identifier: cell.flags.get(f"--{field_name}s") for identifier, cell in cells.items()}
            are_specs_distinct = len(set(specs.values()) - {None}) == len(specs)
            for index in indices:
                cell = results[index].cell
                identifier = getattr(cell, f"{field_name}_id")
                spec = specs[identifier] if are_specs_distinct else identifier
                name = spec if field_name == "model" else f"{cell.dataset} ({spec})"
                results[index] = _rename(results[index], field_name, str(name))
    return results


def _rename(result: Result, field_name: str, name: str, **labels: str) -> Result:
    former_names = getattr(result.cell, field_name), getattr(result.cell, f"{field_name}_id")
    aliases = result.aliases | {(field_name, former_name) for former_name in former_names}
    return replace(result, cell=result.cell.relabel(**{field_name: name}, **labels), aliases=aliases)
