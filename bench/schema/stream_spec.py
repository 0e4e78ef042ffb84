"""Parse the value of --stream, such as "continual+dirichlet:0.1". This module must not import torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from bench.utils.errors import BenchError, make_unknown_name_error

DEFAULT_STREAM = "reset"


@dataclass(frozen=True)
class _Component:
    """One term of a stream name, with the range of its optional numeric argument."""

    controls: str  # components that control the same property are mutually exclusive
    argument: str = ""  # describes the number after the colon; empty if there is none
    default: float = 0
    minimum: float = 0
    maximum: float = 1_000_000
    is_integer: bool = True


# In the order of the canonical stream name.
STREAM_COMPONENTS = {
    "reset": _Component("the domain sequence"),
    "continual": _Component("the domain sequence"),
    "gradual": _Component("the domain sequence"),
    "mixed": _Component("the domain sequence"),
    "imbalanced": _Component("the class frequencies", "the largest-to-smallest class ratio", 10, 1, is_integer=False),
    "dirichlet": _Component("the label order", "the concentration", 0.1, 1e-6, is_integer=False),
    "sorted": _Component("the label order"),
    "volumes": _Component("the label order"),
    "recurring": _Component("the visits", "the number of visits", 20, 2),
    "episodic": _Component("the update policy"),
    "window": _Component("the update policy", "the number of images in the window", 64, 2, 10_000),
    "timed": _Component("the update policy", "the number of forward passes between batches", 1, 1, is_integer=False),
    "forgetting": _Component("the clean images", "the number of clean images", 1000, 0),
}
_ALIASES = {"correlated": "dirichlet", "time-limited": "timed"}


@dataclass(frozen=True)
class StreamSpec:
    """A parsed stream name. `name in spec` tests whether it has a component."""

    components: dict[str, float]  # the argument of each component, or 0 if it takes none

    def __contains__(self, name: str) -> bool:
        return name in self.components

    def __str__(self) -> str:
        """Return the canonical name, with explicit arguments, so that equivalent streams share cached cells."""
        names = [name for name in STREAM_COMPONENTS if name in self and (name != DEFAULT_STREAM or "recurring" in self)]
        terms = (f"{name}:{self.components[name]:.12g}" if STREAM_COMPONENTS[name].argument else name for name in names)
        return "+".join(terms) or DEFAULT_STREAM

    @property
    def spans_shifts(self) -> bool:
        """Whether one cell covers several shifts without resetting the method."""
        return DEFAULT_STREAM not in self

    @property
    def visit_count(self) -> int:
        """The number of times that the stream traverses its domain sequence."""
        return int(self.components.get("recurring", 1))

    @property
    def window_size(self) -> int:
        """The number of images in the sliding window, or 0 if the stream has no window."""
        return int(self.components.get("window", 0))

    @property
    def supports_multi_pass(self) -> bool:
        """Whether the stream is a fixed set of images, as the multi-pass protocol requires."""
        fixed_components = {DEFAULT_STREAM, "mixed", "imbalanced", "dirichlet", "sorted", "volumes", "forgetting"}
        return self.components.keys() <= fixed_components


@cache
def parse_stream(text: str) -> StreamSpec:
    """Parse a stream name whose terms are joined by "+". Raise `BenchError` for an invalid or conflicting term."""
    arguments: dict[str, float] = {}
    for term in re.split(r"(?<!\de)\+", text.lower()):  # the sign of an exponent is not a separator
        name, colon, raw_argument = (token.strip() for token in term.partition(":"))
        name = _ALIASES.get(name, name)
        if name not in STREAM_COMPONENTS:
            raise make_unknown_name_error("stream", name, [*STREAM_COMPONENTS, *_ALIASES])
        component = STREAM_COMPONENTS[name]
        if conflicts := [other for other in arguments if STREAM_COMPONENTS[other].controls == component.controls]:
            raise BenchError(
                f"The stream '{text}' combines {conflicts[0]} and {name}, "
                f"which both set {component.controls}. Keep one, or separate two streams with a comma."
            )
        arguments[name] = _parse_argument(name, raw_argument) if colon else component.default
    if not any(STREAM_COMPONENTS[name].controls == STREAM_COMPONENTS[DEFAULT_STREAM].controls for name in arguments):
        arguments["continual" if "recurring" in arguments else DEFAULT_STREAM] = 0
    return StreamSpec(arguments)


def _parse_argument(name: str, text: str) -> float:
    component = STREAM_COMPONENTS[name]
    if not component.argument:
        raise BenchError(f"The stream {name} takes no argument, got '{name}:{text}'. Remove ':{text}'.")
    with suppress(ValueError):
        value = float(text)
        if component.minimum <= value <= component.maximum and (value.is_integer() or not component.is_integer):
            return value
    raise BenchError(
        f"The argument of the stream {name} is {component.argument}. It must be "
        f"{'an integer' if component.is_integer else 'a number'} from {component.minimum:g} to {component.maximum:,}, "
        f"as in {name}:{component.default:g}; got '{text}'."
    )
