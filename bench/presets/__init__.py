"""Read presets: TOML files whose keys are the options of `bench run`, selected as NAME[:PART][:quick].

A preset may also contain `extends` (another preset), `[parts.PART]` and `[quick]` (options that override its own),
`run-parts` (the parts that run together), `summary` (for `bench list`) and `[report]` (options of `bench report`).
"""

import re
import tomllib
from pathlib import Path
from typing import Any

from bench.schema.axes import parse_list
from bench.utils.errors import BenchError, make_unknown_name_error

DEFAULT_PRESET = "demo"
QUICK = "quick"
RUN_PARTS = "run_parts"
type Table = dict[str, Any]


def list_builtin_presets() -> dict[str, Path]:
    """Return the file of each built-in preset by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def describe() -> list[tuple[str, str]]:
    """Return the name and the summary of each built-in preset and each of its parts, for `bench list`."""
    rows = []
    for name, path in list_builtin_presets().items():
        preset = _load_file(path, ())
        quick_hint = f" Add :{QUICK} for a small run." * (QUICK in preset)
        rows.append((name, path.read_text("utf-8").partition("\n")[0].lstrip("# ") + quick_hint))
        rows += [(f"{name}:{part}", table.get("summary", "")) for part, table in preset.get("parts", {}).items()]
    return rows


def read_preset(spec: str | Path) -> Table:
    """Return the options of `bench run` in the preset `spec`."""
    preset = _resolve_spec(str(spec))
    return {key: value for key, value in preset.items() if key not in ("parts", RUN_PARTS, QUICK, "summary", "report")}


def expand_run_parts(spec: str | Path) -> list[str]:
    """Return one preset spec per part in the `run-parts` of the preset `spec`, or only `spec` if it has none."""
    return [f"{spec}:{part}" for part in parse_list(_resolve_spec(str(spec)).get(RUN_PARTS, []))] or [str(spec)]


def read_report_options(spec: str | Path) -> Table:
    """Return the options of `bench report` in the preset `spec`."""
    return _override_options({}, _get_table(_resolve_spec(str(spec)), "report"))


def _resolve_spec(spec: str, extending_paths: tuple[Path, ...] = ()) -> Table:
    """Load the preset `spec`, and apply the parts that it selects. `extending_paths` are the files that extend it."""
    name, *part_names = re.split(r":(?=[\w+-]+(?::|$))", spec)  # not at the colon of a Windows drive
    directory = extending_paths[-1].parent if extending_paths else Path()
    path = list_builtin_presets().get(name, directory / Path(name).expanduser())
    if not path.is_file():
        if path.suffix or len(Path(name).parts) > 1:
            raise BenchError(f"The preset file {path} does not exist. Check the path.")
        raise make_unknown_name_error("preset", name, list_builtin_presets())
    preset = _load_file(path.resolve(), extending_paths)
    parts = _get_table(preset, "parts")
    for part_name in sorted(part_names, key=lambda part_name: part_name == QUICK):
        if part_name not in (valid_names := [*parts, *preset.keys() & {QUICK}]):
            raise make_unknown_name_error(f"part of {name}", part_name, valid_names)
        if part_name in parse_list(preset.get(RUN_PARTS, [])):
            del preset[RUN_PARTS]  # A selected part runs without the others.
        preset = _override_options(preset, _get_table(preset if part_name == QUICK else parts, part_name))
    return preset


def _load_file(path: Path, extending_paths: tuple[Path, ...]) -> Table:
    if path in extending_paths:
        raise BenchError(f"The preset {path} extends itself. Remove an `extends` key from the cycle.")
    try:
        preset = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise BenchError(f"{path} is not TOML in UTF-8: {error}. Correct it, or save it as UTF-8.") from error
    if not preset:
        raise BenchError(f"The preset {path} is empty. Add options of `bench run`, such as methods = [...].")
    base = _resolve_spec(str(preset.pop("extends")), (*extending_paths, path)) if "extends" in preset else {}
    return _override_options(base, preset)


def _get_table(preset: Table, key: str) -> Table:
    if not isinstance(table := preset.get(key, {}), dict):
        raise BenchError(f"In a preset, {key} is a table, but got {table!r}. Put its options under a [heading].")
    return table


def _override_options(base: Table, overrides: Table) -> Table:
    """Merge `overrides` into `base`. Overriding `methods` drops the settings of the methods that it removes."""
    if "methods" in overrides and isinstance(settings := base.get("set"), dict):
        methods = set(parse_list(overrides["methods"]))
        base = base | {
            "set": {key: value for key, value in settings.items() if {key, key.rpartition(".")[0]} & methods}
        }
    return _merge_recursively(base, {key.replace("-", "_"): value for key, value in overrides.items()})


def _merge_recursively(base: Any, override: Any) -> Any:
    """Merge two tables. Any other value replaces `base`."""
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {key: _merge_recursively(base.get(key), value) for key, value in override.items()}
