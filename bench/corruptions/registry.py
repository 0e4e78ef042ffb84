"""The registry of corruptions and of their constants, which set the strength of each severity."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from bench.corruptions.bound_corruption import BoundCorruption, CorruptionFunction
from bench.schema.constants import CLEAN
from bench.schema.corruption_groups import BENCHMARK, EXTRA, GROUPS
from bench.utils.errors import BenchError, make_unknown_name_error

CONSTANT_SETS = ("mnist", "cifar", "tiny-imagenet", "imagenet")
MAX_SEVERITY_COUNT = 100


@dataclass(frozen=True)
class _Entry:
    function: CorruptionFunction
    severity_arguments: Sequence[Any]  # one argument, or one tuple of arguments, per severity
    is_builtin: bool
    load_files: Callable[[], tuple[bytes, ...]] = tuple
    is_geometric: bool = False


GEOMETRIC_BUILTINS = ("elastic_transform", "shear", "rotate", "scale", "translate")
_entries: dict[str, dict[str, _Entry]] = {}  # indexed by corruption name, then by constant set


def register_builtin(
    name: str | None = None, *, load_files: Callable[[], tuple[bytes, ...]] = tuple, **constant_sets: Sequence[Any]
) -> Callable[[CorruptionFunction], CorruptionFunction]:
    """Return a decorator that registers `function(image, *constants)`, with a last parameter `rng` if it is random.

    Args:
        name: The corruption's name. The default is the function's name.
        load_files: Returns the contents of external files. They are passed after the constants, and are hashed.
        **constant_sets: For each constant set, the constants of every severity. `mnist` defaults to `imagenet`,
            because MNIST-C reuses the constants of ImageNet-C. A later registration replaces an earlier one.
    """
    if "imagenet" in constant_sets:
        constant_sets.setdefault("mnist", constant_sets["imagenet"])

    def register(function: CorruptionFunction) -> CorruptionFunction:
        entries = _entries.setdefault(name or function.__name__, {})
        for set_name, arguments in constant_sets.items():
            is_geometric = (name or function.__name__) in GEOMETRIC_BUILTINS
            entries[set_name.replace("_", "-")] = _Entry(
                function, arguments, is_builtin=True, load_files=load_files, is_geometric=is_geometric
            )
        return function

    return register


def corruption[F: Callable[..., Any]](name: str, *, severities: int = 5, geometric: bool = False) -> Callable[[F], F]:
    """Return a decorator that registers `function(image, severity, rng)` as a corruption.

    The function receives a float HWC array in [0, 1] and returns one of the same shape. `severity` starts at 1.
    All random draws must come from `rng`, a `numpy.random.Generator`.

    Args:
        name: The name for `--corruptions`, without spaces or commas.
        severities: The number of severities.
        geometric: Whether the function only moves pixels. It is then applied to segmentation masks too.
    """
    if not isinstance(name, str) or not name.isprintable() or not name or {" ", ","} & set(name):
        raise BenchError(f'Expected a name without spaces or commas, as in @bench.corruption("haze"); got {name!r}.')
    if name == CLEAN or name in GROUPS:
        raise BenchError(f"'{name}' is a reserved value of --corruptions. Choose another name.")
    if not isinstance(severities, int) or not 1 <= severities <= MAX_SEVERITY_COUNT:
        raise BenchError(f"'{name}' must have from 1 to {MAX_SEVERITY_COUNT} severities, got {severities!r}.")

    def register(function: F) -> F:
        for entry in _entries.get(name, {}).values():
            if _get_module_name(entry.function) != _get_module_name(function):
                owner = "ttabench" if entry.is_builtin else "Another file"
                raise BenchError(f"{owner} already defines the corruption '{name}'. Choose another name.")
        entry = _Entry(function, range(1, severities + 1), is_builtin=False, is_geometric=geometric)
        _entries[name] = dict.fromkeys(CONSTANT_SETS, entry)
        return function

    return register


def unregister_corruptions(is_unloaded: Callable[[str], bool]) -> None:
    """Remove each user-defined corruption whose module name satisfies `is_unloaded`."""
    for name, entries in list(_entries.items()):
        if any(not entry.is_builtin and is_unloaded(_get_module_name(entry.function)) for entry in entries.values()):
            del _entries[name]


def _get_module_name(function: CorruptionFunction) -> str:
    return getattr(function, "__module__", None) or type(function).__module__


def select_constants(image_size: int) -> str:
    """Return the constant set whose image size (32, 64 or 224 pixels) is closest to `image_size` by ratio."""
    return "cifar" if image_size <= 45 else "tiny-imagenet" if image_size <= 119 else "imagenet"


def _list_entries() -> list[tuple[str, dict[str, _Entry]]]:
    """Return the names and entries in the benchmark's order, followed by the others, with MNIST-only ones last."""
    other_names = sorted(_entries, key=lambda name: -len(_entries[name]))
    return [(name, _entries[name]) for name in dict.fromkeys((*BENCHMARK, *EXTRA, *other_names))]


def get_severity_counts(constants: str) -> dict[str, int]:
    """Return the number of severities of each corruption that the constant set `constants` defines."""
    if constants not in CONSTANT_SETS:
        raise make_unknown_name_error("set of constants", constants, CONSTANT_SETS)
    return {name: len(entry.severity_arguments) for name, sets in _list_entries() if (entry := sets.get(constants))}


def bind_corruption(name: str, severity: int, constants: str) -> BoundCorruption:
    """Return the corruption `name` with the arguments of `severity` in the constant set `constants`.

    Raises:
        BenchError: The combination is not defined, or a file that the corruption needs is unreadable.
    """
    counts = get_severity_counts(constants)
    if name in _entries and name not in counts:
        set_names = " and ".join(_entries[name])
        raise BenchError(f"'{name}' has constants for {set_names} only, not {constants}. Choose another corruption.")
    if name not in counts:
        raise make_unknown_name_error("corruption", name, counts)
    count = counts[name]
    if not 1 <= severity <= count:
        valid_range = "only severity 1" if count == 1 else f"severities 1 to {count}"
        raise BenchError(f"'{name}' has {valid_range}, not {severity}. Change --severities.")
    entry = _entries[name][constants]
    value, files = entry.severity_arguments[severity - 1], entry.load_files()
    arguments = value if isinstance(value, tuple) else (value,)
    is_random = not entry.is_builtin or "rng" in inspect.signature(entry.function).parameters
    is_rounded = constants == "mnist" or not entry.is_builtin
    return BoundCorruption(
        name, entry.function, arguments, files, is_random, entry.is_builtin, is_rounded, count, entry.is_geometric
    )


def describe_corruptions() -> list[tuple[str, str]]:
    """Return the name and a one-line description of each corruption and each group."""
    rows = []
    for name, entries in _list_entries():
        entry, *_ = entries.values()
        notes = [f"group {group}" for group, members in GROUPS.items() if name in members and group != "all"]
        notes += ["MNIST only"] if list(entries) == ["mnist"] else []
        notes += ["1 severity" if (count := len(entry.severity_arguments)) == 1 else f"{count} severities"]
        summary = (entry.function.__doc__ or "").strip().partition("\n")[0].removesuffix(".")
        rows.append((name, f"{summary} ({', '.join(notes)})".strip()))
    return rows + [(group, f"Group of {', '.join(members)}") for group, members in GROUPS.items()]
