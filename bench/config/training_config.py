"""The options of one training, from a preset's `[[train]]` table."""

from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, get_type_hints

from bench.api.parameters import Parameter, Range
from bench.utils.errors import BenchError, make_unknown_name_error

SETTING_FLAGS = ("epochs", "lr", "batch_size")  # These flags are short forms of `--set NAME=VALUE`.


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The flags of `bench train`, except `--device` and `--data-dir`, which a preset shares with its sweep."""

    dataset: str = "mnist-demo"
    model: str | None = None
    recipe: str = "natural"
    out: str | None = None
    overwrite: bool = False
    limit: Annotated[int, Range(2)] | None = None
    size: Annotated[int, Range(16, 2048)] | None = None
    seed: Annotated[int, Range(0, 2**63 - 1)] = 0
    init: str | None = None
    teacher: str | None = None
    autoencoder: str | None = None
    precision: Literal["fp32", "bf16"] = "fp32"
    set: dict[str, Any] = field(default_factory=dict)  # training settings by name


def parse_training_tables(tables: Any) -> list[TrainingConfig]:
    """Validate the value of a preset's `train` key, and return one configuration per table."""
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise BenchError(f"train must be a list of tables, not {tables!r}. Start each table with [[train]].")
    return [_parse_table({key.replace("-", "_"): value for key, value in table.items()}) for table in tables]


def _parse_table(table: dict[str, Any]) -> TrainingConfig:
    if not isinstance(settings := table.pop("set", {}), dict):
        raise BenchError(f"train.set must be a table such as {{ weight_decay = 0 }}, not {settings!r}.")
    settings = {name: table.pop(name) for name in SETTING_FLAGS if name in table} | settings
    annotations = get_type_hints(TrainingConfig, include_extras=True)
    for name in table.keys() - annotations:
        raise make_unknown_name_error("key of [[train]]", name, [*annotations, *SETTING_FLAGS])
    defaults = {option.name: option.default for option in fields(TrainingConfig)}
    values = {name: Parameter(f"train.{name}", defaults[name], annotations[name]).parse(table[name]) for name in table}
    return TrainingConfig(**values, set=settings)
