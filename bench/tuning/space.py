"""Build a method's search space, and select the trials from it."""

import math
import random
from typing import Any, get_args

from bench.api.candidates import Candidates
from bench.api.method import Method

type Trial = dict[str, Any]  # one value per hyperparameter
type SearchSpace = dict[str, list[Any]]  # the candidate values of each hyperparameter

MAX_LR_DECADES = 4


def build_search_space(method: Method, overrides: SearchSpace, defaults: Trial, budget: int) -> SearchSpace:
    """Return the lists in `overrides`, or else the method's `Candidates` and learning rates around its default.

    Args:
        method: The method to tune.
        overrides: The parsed --set values of the method. A parameter with a single value is fixed.
        defaults: The method's parameter values, including the fixed ones.
        budget: The number of trials, which is also the number of learning rates.
    """
    if user_space := {name: values for name, values in overrides.items() if len(values) > 1}:
        return user_space
    space = {
        name: list(map(parameter.parse, annotation.values))
        for name, parameter in method.parameters.items()
        for annotation in get_args(parameter.annotation)
        if isinstance(annotation, Candidates)
    }
    if "lr" in method.parameters and isinstance(lr := defaults["lr"] or method.parameters["lr"].default, float):
        space.setdefault("lr", _build_lr_grid(lr, budget))
    return {name: values for name, values in space.items() if name not in overrides}


def _build_lr_grid(center: float, count: int) -> list[float]:
    """Return `count` log-spaced learning rates around `center`, at most half a decade apart."""
    spacing = min(0.5, MAX_LR_DECADES / count)
    exponents = (spacing * step for step in range(-(count // 2), (count + 1) // 2))
    return list(dict.fromkeys(float(f"{center * 10**power:.3g}") if power else center for power in exponents))


def select_trials(space: SearchSpace, defaults: Trial, budget: int) -> list[Trial]:
    """Return all combinations in `space`, or a seeded sample of `budget` of them. The default trial comes first."""
    default_trial = {name: defaults[name] for name in space}
    first_trials = [default_trial] if all(default_trial[name] in values for name, values in space.items()) else []
    count = math.prod(map(len, space.values()))
    indices = range(count) if count <= budget else random.Random(0).sample(range(count), budget)
    candidates = (_get_combination(space, index) for index in indices)
    return [*first_trials, *(trial for trial in candidates if trial != default_trial)][:budget]


def _get_combination(space: SearchSpace, index: int) -> Trial:
    """Return the combination at `index` in the product of `space`. The first parameter varies fastest."""
    combination = {}
    for name, values in space.items():
        index, value_index = divmod(index, len(values))
        combination[name] = values[value_index]
    return combination
