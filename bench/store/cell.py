"""The description of a cell: one method on one whole stream."""

import json
from collections.abc import Hashable
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Any, Self

from bench.schema.stream_spec import DEFAULT_STREAM
from bench.utils.files import hash_json

# Marks a field that describes the cell but cannot change its rows, and is therefore not part of the key.
_LABEL = {"label": True}
MULTIPLE_CORRUPTIONS = "various"  # the corruption of a stream that has several shifts


@dataclass(frozen=True, kw_only=True)
class Cell:
    """The settings and hashes that determine a cell's rows, and the labels that reports show."""

    method: str
    parameters: dict[str, Any]  # every hyperparameter, resolved
    method_code: str
    model_code: str
    harness_code: str
    weights: str  # empty for an n/a cell whose model was never trained
    data: str  # hash of the pixels, the labels and the dataset metadata that the method can read
    corruption: str
    severity: int
    seed: int
    n: int
    batch_size: int
    order: str
    stream: str
    protocol: str  # "one-pass" or "multi-pass"
    epochs: int  # unscored passes before the scored one
    precision: str
    device: str  # the type only
    shifts: list[list[Any]] = field(default_factory=list)  # [corruption, severity] of a stream that spans shifts
    clean_images: int = 0  # the number on which forgetting is measured

    dataset: str = field(metadata=_LABEL)
    model: str = field(metadata=_LABEL)
    recipe: str = field(metadata=_LABEL)
    classes: int = field(metadata=_LABEL)
    state: str = field(metadata=_LABEL)  # the method's declaration: "none", "episodic" or "online"
    generated: bool = field(metadata=_LABEL)  # the corruption is generated, not read from a released file
    task: str = field(default="classification", metadata=_LABEL)
    metric: str = field(default="accuracy", metadata=_LABEL)  # the dataset's default
    class_names: list[str] = field(default_factory=list, metadata=_LABEL)  # for segmentation overlays
    images: str = field(default="", metadata=_LABEL)  # the part of `data` that all methods share
    dataset_identity: str = field(default="", metadata=_LABEL)  # hash of the content of a user's dataset
    images_per_shift: int = field(default=0, metadata=_LABEL)  # before a stream repeats or drops any; 0 means n
    needs: list[str] = field(default_factory=list, metadata=_LABEL)  # source data, and "training" by a recipe
    tuning: str = field(default="", metadata=_LABEL)  # how the overrides were chosen, for the caption
    oracle: bool = field(default=False, metadata=_LABEL)  # the overrides were tuned on the reported data
    overrides: dict[str, Any] = field(default_factory=dict, metadata=_LABEL)  # non-default values from --set
    dataset_defaults: dict[str, Any] = field(default_factory=dict, metadata=_LABEL)  # declared by the method
    notes: list[str] = field(default_factory=list, metadata=_LABEL)  # sentences for the caption
    command: list[str] = field(default_factory=list, metadata=_LABEL)  # reproduces this cell alone
    # The specs, with all options, and with paths relative to the store's parent directory.
    model_spec: str = field(default="", metadata=_LABEL)
    dataset_spec: str = field(default="", metadata=_LABEL)
    version: str = field(default="", metadata=_LABEL)  # set on reading, if the method has several current versions

    @cached_property
    def key(self) -> str:
        """The hash of every field that can change a row."""
        values = {name: getattr(self, name) for name in _KEY_FIELDS}
        # A report shows each shift of a stream as a cell, and all of them have the stream's key.
        return hash_json(values | ({"corruption": MULTIPLE_CORRUPTIONS, "severity": 0} if self.shifts else {}))

    @property
    def domain_sequence(self) -> list[tuple[str, int]]:
        """The stream's distinct shifts, in order."""
        return [(name, severity) for name, severity in self.shifts] or [(self.corruption, self.severity)]

    @property
    def limit(self) -> int:
        """The number of distinct images per shift."""
        return self.images_per_shift or self.n

    @cached_property
    def flags(self) -> dict[str, str]:
        """The value of each flag in `command`."""
        return dict(pairwise(self.command))

    @property
    def model_id(self) -> str:
        """The model that was requested. It stays the same when the model's file is overwritten."""
        if self.model_spec:
            return self.model_spec
        class_map = f":class-map={self.flags['--class-map']}" if "--class-map" in self.flags else ""
        return self.flags.get("--models", f"{self.model} {self.weights}") + class_map

    @property
    def dataset_id(self) -> str:
        """The dataset that was requested. It stays the same when the dataset's images are edited."""
        return self.dataset_spec or self.flags.get("--datasets", f"{self.dataset} {self.dataset_identity}")

    @property
    def overrides_json(self) -> str:
        """The overrides in a hashable form."""
        return json.dumps(self.overrides, sort_keys=True) if self.overrides else "{}"

    @cached_property
    def settings(self) -> Hashable:
        """The requested settings, without the model, the dataset's content and the image count."""
        return _get_plain_settings(self), self.overrides_json, bool(self.tuning), *map(tuple, self.shifts)

    @cached_property
    def slot(self) -> Hashable:
        """What the user requested. After an edit to code, weights or data, the new cell has the old cell's slot."""
        limit: int | str | None = None if self.command else self.n  # without --limit, n follows the dataset
        if "--limit" in self.command:
            limit = self.command[self.command.index("--limit") + 1]
        return self.settings, self.dataset_id, self.model_id, limit

    @property
    def title(self) -> str:
        """A one-line description for messages."""
        overrides = "".join(f" {name}={value}" for name, value in self.overrides.items())
        shift = f"{self.corruption} {self.severity}" if self.severity else self.corruption
        stream = "" if self.stream == DEFAULT_STREAM else f", {self.stream}"
        return f"{self.method}{overrides} on {self.dataset}, {self.model}, {shift}{stream}, seed {self.seed}"

    def relabel(self, **labels: Any) -> Self:
        """Return a copy with other labels and the same key."""
        cell = self.from_fields(self.to_json() | labels)
        vars(cell)["key"] = self.key
        return cell

    def to_json(self) -> dict[str, Any]:
        """Return the fields by name."""
        return dict(zip(_FIELDS, _get_field_values(self), strict=True))

    def to_record(self) -> dict[str, Any]:
        """Return the stored form: the fields under "cell", and the key."""
        return {"cell": self.to_json(), "key": self.key}

    @classmethod
    def from_fields(cls, values: dict[str, Any]) -> Self:
        """Return the cell with the field `values`, and ignore the names that only a later release knows."""
        if values.keys() != _FIELDS.keys():
            return cls(**{name: value for name, value in values.items() if name in _FIELDS})
        cell = object.__new__(cls)  # a frozen dataclass's __init__ takes several times as long
        vars(cell).update(values)
        return cell

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        """Read the stored form. The stored key is kept, because a release with more fields computes another."""
        cell = cls.from_fields(record["cell"])
        if "key" in record:
            vars(cell)["key"] = record["key"]
        return cell


_FIELDS = {definition.name: definition.metadata for definition in fields(Cell)}
_KEY_FIELDS = [name for name, metadata in _FIELDS.items() if not metadata]
_get_field_values = attrgetter(*_FIELDS)
_get_plain_settings = attrgetter(
    *("method", "oracle", "batch_size", "epochs", "dataset", "corruption", "severity", "seed", "order", "stream"),
    *("protocol", "precision", "device"),
)
