"""Decide which variants of a method share a table. A variant is one choice of the method's settings."""

from collections.abc import Hashable, Iterator

from bench.report.formatting import Shift, format_settings, group_by
from bench.store.cell import Cell
from bench.store.shift_results import get_shift
from bench.store.store import Result

TUNED, ORACLE = "(tuned)", "(oracle)"

type CellIndex = tuple[Shift, int]  # a shift and a seed


def get_index(result: Result) -> CellIndex:
    """Return the shift and the seed of `result`."""
    return get_shift(result.cell), result.cell.seed


def get_tuning_suffix(cell: Cell) -> str:
    """Return the label suffix that says how the hyperparameters of `cell` were selected."""
    return ORACLE if cell.oracle else TUNED if cell.tuning else ""


def get_variant_key(result: Result) -> Hashable:
    """Return the method and the settings that identify the variant of `result`."""
    cell = result.cell
    overrides = format_settings(cell.overrides) if cell.overrides else ""
    return cell.method, overrides, get_tuning_suffix(cell), cell.recipe, cell.batch_size, cell.epochs


def drop_duplicate_variants(results: list[Result]) -> list[Result]:
    """Show cells that were requested both with and without tuning once, as the variant that has more of them."""
    if not any(result.cell.tuning for result in results):
        return results
    variants = list(group_by(results, get_variant_key).values())
    variants.sort(key=lambda variant: not variant[0].cell.tuning)  # the tuned variant wins a tie
    duplicate_ids = set[int]()
    for method_variants in group_by(variants, lambda variant: variant[0].cell.method).values():
        if not method_variants[0][0].cell.tuning:
            continue
        seen_cells: list[set[Hashable]] = []
        for variant in sorted(method_variants, key=len, reverse=True):
            cells: set[Hashable] = {(result.cell.key, get_index(result), result.cell.oracle) for result in variant}
            if any(cells <= other_cells for other_cells in seen_cells):
                duplicate_ids.update(map(id, variant))
            seen_cells.append(cells)
    return [result for result in results if id(result) not in duplicate_ids]


def split_partial_variants(results: list[Result]) -> Iterator[tuple[list[Result], list[str]]]:
    """Move the variants that were requested on other cells than their method's widest variant to separate tables.

    Otherwise, an ablation on one corruption would add rows that are almost entirely `missing` to the main table.

    Yields:
        The results of the main table with an empty list. Then, for each set of cells on which variants were requested,
        every variant that has all of those cells, with the names of the methods that were varied.
    """
    variants = group_by(results, get_variant_key)
    indices = {key: frozenset(map(get_index, variant)) for key, variant in variants.items()}
    methods = {key: variant[0].cell.method for key, variant in variants.items()}
    widest = {
        method: max(keys, key=lambda key: (len(indices[key]), not variants[key][0].cell.overrides))
        for method, keys in group_by(variants, methods.__getitem__).items()
    }
    partial = [key for key in variants if indices[key] != indices[widest[methods[key]]]]
    if not partial:
        yield results, []
        return
    main_indices = {key: indices[key] for key in variants if key not in partial}
    varied_methods = {methods[key] for key in partial}
    if shared := frozenset().union(*(indices[key] for key in variants if methods[key] not in varied_methods)):
        # A sweep that includes the default value adds cells to the widest variant that no other method has.
        for key in list(partial):
            if indices[key] == shared:
                partial.remove(key)
                main_indices[key] = shared
                continue
            for other in main_indices:
                if methods[other] == methods[key] and indices[key] < indices[other]:
                    main_indices[other] -= indices[key] - shared
    yield [result for result in results if get_index(result) in main_indices.get(get_variant_key(result), ())], []
    for subset, keys in group_by(partial, indices.__getitem__).items():
        selected = {*keys, *(key for key in main_indices if subset <= indices[key])}
        members = [result for result in results if get_index(result) in subset and get_variant_key(result) in selected]
        yield members, list(dict.fromkeys(methods[key] for key in keys))
