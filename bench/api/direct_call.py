"""Explain the mistake of calling a method's function on a plain module and a data loader."""

from collections.abc import Callable
from functools import WRAPPER_ASSIGNMENTS, wraps
from typing import Any

from bench.utils.errors import BenchError


def guard_direct_call(name: str, adapt: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `adapt`, the method `name`, if its model or its stream is the harness's.

    One of the two is enough, because a method may wrap the other before it calls another method.
    """

    @wraps(adapt, assigned=(*WRAPPER_ASSIGNMENTS, "__kwdefaults__"))
    def call_method(*arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        if not any(hasattr(value, "logits_and_features") or hasattr(value, "draws") for value in values):
            raise BenchError(
                f"The method '{name}' takes a bench.Model and a bench.Stream, but got "
                f"({', '.join(type(value).__name__ for value in values[:2])}). For your own module and loader, write "
                f"`adapter = bench.adapt({name!r}, model)`, and then `logits = adapter(images)` for each batch."
            )
        return adapt(*arguments, **keywords)

    return call_method
