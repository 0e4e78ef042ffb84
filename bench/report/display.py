"""The names and the order in which a report shows methods, corruptions and other axes."""

from dataclasses import dataclass, field

from bench.utils.errors import make_unknown_name_error

AXES = ("methods", "corruptions", "models", "datasets", "streams", "protocols", "parameters")


@dataclass(frozen=True)
class DisplayNames:
    """The tables `[report.names]` and `[report.order]` of a preset. The keys of both are in `AXES`."""

    names: dict[str, dict[str, str]] = field(default_factory=dict)
    order: dict[str, list[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for axis in (self.names.keys() | self.order.keys()) - set(AXES):
            raise make_unknown_name_error("axis in [report.names] or [report.order]", axis, AXES)

    def get_name(self, axis: str, name: str, default: str | None = None) -> str:
        """Return the display name of `name`, or else `default`, or else `name`."""
        return self.names.get(axis, {}).get(name, name if default is None else default)

    def get_rank(self, axis: str, *names: str) -> int:
        """Return the sort key of the first of `names` that the order of `axis` lists. Unlisted names sort last."""
        order = self.order.get(axis, [])
        return next((order.index(name) for name in names if name in order), len(order))
