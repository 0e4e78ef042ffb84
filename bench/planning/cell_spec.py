"""The serializable specification of a cell, from which any process can build the cell's job."""

from dataclasses import dataclass

from bench.config.overrides import format_parameter_value
from bench.config.sweep_config import SweepConfig
from bench.data.split import TEST_SPLIT
from bench.planning.method_config import MethodConfig
from bench.schema.domain_sequences import Shift
from bench.schema.stream_spec import parse_stream


@dataclass(frozen=True, kw_only=True)
class CellSpec:
    """One value of each axis of a sweep. It holds no model and no images, and its model may not be trained yet."""

    method: MethodConfig
    dataset_spec: str
    model_spec: str
    stream: str
    domain_sequence: tuple[Shift, ...]
    seed: int
    order: str
    protocol: str
    precision: str
    skip_reason: str  # why the cell is n/a; empty if it can run

    @property
    def batch_size(self) -> int:
        """The number of images that arrive together. A sliding window receives them one at a time."""
        return 1 if parse_stream(self.stream).window_size else self.method.batch_size

    def build_command(self, config: SweepConfig, device_type: str) -> list[str]:
        """Return the arguments of a `bench run` command that computes only this cell."""
        flags = {
            "methods": self.method.name,
            "datasets": self.dataset_spec,
            "models": self.model_spec,
            "corruptions": ",".join(dict.fromkeys(name for name, _ in self.domain_sequence)),
            "severities": ",".join(dict.fromkeys(str(level) for _, level in self.domain_sequence if level)) or None,
            "seeds": self.seed,
            "limit": config.limit,
            "split": None if config.split == TEST_SPLIT else config.split,
            "batch-size": self.batch_size,
            **{axis: getattr(self, axis) for axis in ("stream", "order", "protocol", "precision")},
            "epochs": self.method.epochs or None,
            "device": device_type,
            "class-map": config.class_map,
        }
        pairs = [(flag, value) for flag, value in flags.items() if value is not None]
        for name, value in self.method.overrides.items():
            pairs.append(("set", f"{self.method.name}.{name}={format_parameter_value(value)}"))
        pairs += [("plugin", path) for path in config.plugins]
        return ["bench", "run", *(argument for flag, value in pairs for argument in (f"--{flag}", str(value)))]
