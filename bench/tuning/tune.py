"""Tune the methods of a sweep, and write a preset with the selected hyperparameters."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import tomli_w

from bench.config.overrides import format_parameter_value
from bench.config.sweep_config import SweepConfig
from bench.config.tuning_record import TuningRecord
from bench.data.download import forbid_downloads
from bench.plugins import load_plugins
from bench.tuning.held_out import build_held_out_config
from bench.tuning.search import run_search
from bench.utils.errors import BenchError
from bench.utils.files import check_writable, write_atomically

PRESET_HEADER = "# Written by `bench tune`. Reports quote its [tuning] table.\n"
_SCALAR_AXES = ("datasets", "models", "protocol")  # a method's defaults, and so its search space, depend on these
# The options that determine the reported cells. Devices, executors and directories are left to `bench run`.
_SAVED_FIELDS = (
    "methods",
    *_SCALAR_AXES,
    *("stream", "batch_size", "order", "precision"),
    "corruptions",
    "severities",
    "seeds",
    "limit",
    "epochs",
    "class_map",
    "paper_batch_sizes",
)


def tune_methods(
    reported: SweepConfig, path: Path, *, budget: int, metric: str | None, oracle: bool, dry_run: bool, **held_out: Any
) -> TuningRecord | None:
    """Search the hyperparameters of each method in `reported`, and write a preset to `path`.

    The keyword arguments are options of `bench tune`. `held_out` holds the values of --on, --split and --images.

    Returns:
        The trials and the selected values, or None for a dry run.
    """
    for axis in _SCALAR_AXES:
        if len(values := getattr(reported, axis) or ()) > 1:
            raise BenchError(
                f"bench tune accepts one --{axis} value, got {len(values)}, because default hyperparameters depend on "
                "it. Run it once per value, each time with a different --out."
            )
    if oracle and any(held_out.values()):
        raise BenchError("--oracle tunes on the reported cells themselves. Omit --on, --split and --images.")
    if reported.tuning:
        raise BenchError("--preset is already tuned, and its first search would go unreported. Use an untuned preset.")
    check_writable(path)
    if path.exists() and PRESET_HEADER.strip().encode() not in path.read_bytes():
        raise BenchError(f"{path} exists, and `bench tune` did not write it. Choose another --out.")
    load_plugins(reported.plugins)
    with forbid_downloads(dry_run):
        tuning_config = reported if oracle else build_held_out_config(reported, **held_out)
        record = run_search(tuning_config, budget, metric, oracle=oracle, dry_run=dry_run)
    if record:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(PRESET_HEADER + tomli_w.dumps(_build_preset(reported, record)), "utf-8")
    return record


def _build_preset(reported: SweepConfig, record: TuningRecord) -> dict[str, Any]:
    options = {name: _to_toml(value) for name in (*_SAVED_FIELDS, "plugins") if (value := getattr(reported, name))}
    settings = {key: [format_parameter_value(values[0])] for key, values in reported.set.items() if len(values) == 1}
    for name, search in record.methods.items():
        settings |= {f"{name}.{key}": [text] for key, text in search["chosen"].items()}
    return options | {"set": settings, "tuning": asdict(record)}


def _to_toml(value: Any) -> Any:
    """Convert the paths in `value` to strings, since TOML has no path type."""
    return list(map(_to_toml, value)) if isinstance(value, list) else str(value) if isinstance(value, Path) else value
