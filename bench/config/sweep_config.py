"""Merge and validate the options of a sweep, which come from flags, a preset or keyword arguments."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from bench.config.overrides import parse_settings, parse_slurm_options
from bench.config.training_config import TrainingConfig, parse_training_tables
from bench.config.tuning_record import TuningRecord
from bench.data.split import TEST_SPLIT, validate_split
from bench.presets import DEFAULT_PRESET, expand_run_parts, read_preset
from bench.schema.axes import parse_integers, parse_list
from bench.schema.constants import PROTOCOLS
from bench.schema.stream_spec import DEFAULT_STREAM, parse_stream
from bench.utils.errors import BenchError, make_unknown_name_error
from bench.utils.files import get_data_directory

_CHOICES = {  # the first is the default
    "order": ("shuffled", "file"),
    "protocol": PROTOCOLS,
    "precision": ("fp32", "bf16"),
    "executor": ("local", "dask", "slurm"),
}
_DEFAULTS = {"seeds": 0, "stream": DEFAULT_STREAM, "plugins": (), "results": "results", "split": TEST_SPLIT}
_INTEGER_MINIMUMS = {"severities": 0, "seeds": 0, "limit": 1, "batch_size": 1, "epochs": 1, "workers": 1}
_SWITCHES = ("fail_fast", "pdb", "save_adapted")
_SINGLE_VALUED = ("limit", "epochs", "workers", "executor")
_TABLE_PARSERS = {"set": parse_settings, "slurm": parse_slurm_options}  # these options merge instead of replacing
_CONVERTERS: dict[str, Callable[[Any], Any]] = {  # every other option is a comma-separated list
    **dict.fromkeys(_TABLE_PARSERS, dict),
    **dict.fromkeys(("class_map", "results", "cache"), lambda path: Path(path).expanduser()),
    "plugins": lambda paths: [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths)),
    "data_dir": get_data_directory,
    "scheduler": str,
    "train": parse_training_tables,
    "split": lambda split: validate_split(str(split)),
    "tuning": TuningRecord.from_table,
}


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """The validated options of `bench run`. Each list is an axis. None selects the dataset's or method's default."""

    methods: list[str]
    datasets: list[str]
    models: list[str] | None
    corruptions: list[str] | None
    severities: list[int] | None
    seeds: list[int]
    set: dict[str, list[Any]]  # by "method.parameter"
    limit: int | None
    batch_size: list[int] | None
    paper_batch_sizes: bool | None  # whether built-in online methods default to their authors' batch sizes
    order: list[str]
    stream: list[str]
    protocol: list[str]
    epochs: int | None
    precision: list[str]
    device: list[str] | None
    data_dir: Path
    class_map: Path | None
    plugins: list[Path]
    results: Path
    executor: str
    workers: int | None
    scheduler: str | None
    slurm: dict[str, str]
    split: str  # the images that are scored; `bench tune` does not score the test images
    tuning: TuningRecord | None  # how `bench tune` chose the settings
    fail_fast: bool
    pdb: bool
    save_adapted: bool
    objects: dict[str, Any] = field(default_factory=dict)  # the modules and datasets given to `bench.run`, by spec
    train: list[TrainingConfig] | None  # the trainings that precede the sweep
    cache: Path | None  # replaces BENCH_CACHE during the run


def build_sweep_config(preset: str | Path | None = None, **overrides: Any) -> SweepConfig:
    """Return the validated options of a sweep.

    Args:
        preset: A preset, whose options override those of the default preset.
        **overrides: Options that override the preset's, unless they are None.
    """
    option_names = [option.name for option in fields(SweepConfig) if option.name != "objects"]
    options: dict[str, Any] = _DEFAULTS | {name: choices[0] for name, choices in _CHOICES.items()}
    options |= {"set": {}, "slurm": {}, "data_dir": None} | dict.fromkeys(_SWITCHES, False)
    for layer in read_preset(DEFAULT_PRESET), read_preset(preset) if preset else {}, overrides:
        if layer is overrides and overrides.get("methods") is not None:
            # Selecting some of a preset's methods drops the preset's settings for the others.
            methods = parse_list(overrides["methods"])
            options["set"] = {
                key: values for key, values in options["set"].items() if key.rpartition(".")[0] in methods
            }
        for key, value in layer.items():
            if (name := "plugins" if key == "plugin" else key) not in option_names:
                raise make_unknown_name_error("option", name, option_names)
            if value is not None:
                options[name] = options[name] | _TABLE_PARSERS[name](value) if name in _TABLE_PARSERS else value
    options = dict.fromkeys(option_names) | {name: _parse_option(name, value) for name, value in options.items()}
    streams = {str(spec): spec for spec in map(parse_stream, options["stream"])}
    is_multi_pass = "multi-pass" in options["protocol"]
    if options["epochs"] and not is_multi_pass:
        raise BenchError("--epochs counts the unscored passes of the multi-pass protocol. Add --protocol multi-pass.")
    for name, spec in streams.items():
        if is_multi_pass and not spec.supports_multi_pass:
            raise BenchError(f"The stream {name} does not support --protocol multi-pass. Run it separately, one-pass.")
    options["stream"] = list(streams)
    if options["pdb"]:  # a worker has no terminal
        options |= {"executor": "local", "workers": None, "scheduler": None, "slurm": {}}
        options["device"] = options["device"] and options["device"][:1]
    return SweepConfig(**options)


def build_sweep_configs(preset: str | Path | None = None, **overrides: Any) -> list[SweepConfig]:
    """Call `build_sweep_config` for each part in the `run-parts` of `preset`, or once if it has none."""
    return [build_sweep_config(spec, **overrides) for spec in expand_run_parts(preset or DEFAULT_PRESET)]


def _parse_option(name: str, raw_value: Any) -> Any:
    if name in _CONVERTERS:
        return _CONVERTERS[name](raw_value)
    if name == "paper_batch_sizes":
        if not isinstance(raw_value, bool):
            raise BenchError(f"paper-batch-sizes must be true or false, but got {raw_value!r}.")
        return raw_value
    flag, values = "--" + name.replace("_", "-"), list[Any](map(str, parse_list(raw_value)))
    if name in _SWITCHES:
        if not isinstance(raw_value, bool):
            raise BenchError(f"{name} must be true or false, but got {raw_value!r}.")
        return raw_value
    if not values:
        raise BenchError(f"{flag} is empty. Give it at least one value, or omit it.")
    if name in _INTEGER_MINIMUMS and min(values := parse_integers(flag, values)) < _INTEGER_MINIMUMS[name]:
        raise BenchError(f"{flag} must be at least {_INTEGER_MINIMUMS[name]}, but got {min(values)}.")
    for value in values:
        if name in _CHOICES and value not in _CHOICES[name]:
            raise make_unknown_name_error(name, value, _CHOICES[name])
    if name in _SINGLE_VALUED and len(values) > 1:
        raise BenchError(f"{flag} accepts one value, but got {len(values)}: {raw_value}. Run once per value.")
    return values[0] if name in _SINGLE_VALUED else values
