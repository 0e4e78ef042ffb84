"""Run the trials of every method, and record the best one."""

import re
from dataclasses import replace
from statistics import fmean
from typing import Any

from bench.config.overrides import format_parameter_value
from bench.config.sweep_config import SweepConfig
from bench.config.tuning_record import TuningRecord
from bench.planning.method_config import build_parameter_grids
from bench.plugins import find_method
from bench.store.metrics import TASK_METRICS
from bench.store.store import Result
from bench.sweep import plan_sweep, run_sweep
from bench.tuning.space import SearchSpace, Trial, build_search_space, select_trials
from bench.utils.console import print_status
from bench.utils.errors import BenchError, make_unknown_name_error

TUNING_SUBDIRECTORY = "tuning"  # a separate store inside --results, which reports on --results do not read
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[+-]?\d+)?")


def run_search(
    config: SweepConfig, budget: int, metric: str | None, *, oracle: bool, dry_run: bool
) -> TuningRecord | None:
    """Run up to `budget` trials per method, and return their scores and the selected values.

    Args:
        config: The cells to score. In `config.set`, a list is a search space and a single value is fixed.
        budget: The maximum number of trials per method.
        metric: The metric to optimize, or None for the dataset's default.
        oracle: Whether `config` describes the reported cells.
        dry_run: Only print the search spaces, and return None.
    """
    fixed = {key: values for key, values in config.set.items() if len(values) == 1}
    plan = plan_sweep(replace(config, set=fixed))
    # This call validates the names of the searched parameters.
    build_parameter_grids(replace(config, set={key: values[:1] for key, values in config.set.items()}))
    metadata = plan.builder.get_data(config.datasets[0]).dataset.metadata
    metric_names = [name for name in TASK_METRICS[metadata.task] if name != "collapse"]
    if (metric := metric or metadata.metric) not in metric_names:
        raise make_unknown_name_error("metric", metric, metric_names)
    spaces, trials = {}, {}
    specs = {spec.method.name: spec for spec in plan.cell_specs}
    specs |= {spec.method.name: spec for spec in plan.cell_specs if not spec.skip_reason}  # n/a on some streams only
    for name, spec in specs.items():
        method, defaults = find_method(name), spec.method.parameters
        overrides = _parse_overrides(config, name)
        if spec.skip_reason or not (space := build_search_space(method, overrides, defaults, budget)):
            reason = spec.skip_reason or f"has nothing to search. List values to try with --set {name}.NAME=A,B"
            print_status(f"{name} {reason}.")
            continue
        trials[name] = select_trials(space, defaults, budget)
        spaces[name] = {key: list(map(format_parameter_value, values)) for key, values in space.items()}
        description = "; ".join(f"{key} in {', '.join(values)}" for key, values in spaces[name].items())
        print_status(f"{name}: {len(trials[name])} of {budget} trials; {description}")
    if not trials:
        raise BenchError("No method has anything to search. List the values to try, as in --set name.lr=1e-3,1e-4.")
    if dry_run:
        return None

    records: dict[str, list[dict[str, Any]]] = {name: [] for name in trials}
    for index in range(round_count := max(map(len, trials.values()))):
        print_status(f"Trial {index + 1} of {round_count}.")
        active = {name: method_trials[index] for name, method_trials in trials.items() if index < len(method_trials)}
        settings = {key: values for key, values in fixed.items() if key.rpartition(".")[0] in active}
        settings |= {f"{name}.{key}": [value] for name, trial in active.items() for key, value in trial.items()}
        directory = config.results / TUNING_SUBDIRECTORY
        results = run_sweep(replace(config, methods=list(active), set=settings, results=directory))
        for name, trial in active.items():
            method_results = [result for result in results if result.cell.method == name]
            records[name].append(_record_trial(trial, method_results, metric))
    sign = 1 if TASK_METRICS[metadata.task][metric].higher_is_better else -1
    methods = {
        name: {"chosen": _select_best_values(name, records[name], sign), "space": spaces[name], "trials": records[name]}
        for name in trials
    }
    for name in trials:
        warn_about_boundary_values(name, _select_best_values(name, records[name], sign), spaces[name])
    shifts, cell = [shift for result in results for shift in result.cell.domain_sequence], results[0].cell
    return TuningRecord(
        budget=budget,
        metric=metric,
        dataset=metadata.name,
        model=cell.model,
        stream=" and ".join(config.stream),
        corruptions=list(dict(shifts)),
        severities=sorted({severity for _, severity in shifts}),
        split=config.split,
        images=cell.limit,
        seeds=config.seeds,
        oracle=oracle,
        methods=methods,
    )


def _parse_overrides(config: SweepConfig, method_name: str) -> SearchSpace:
    """Return the parsed --set values of one method, by parameter name."""
    overrides = {}
    for key, values in config.set.items():
        prefix, _, parameter = key.rpartition(".")
        if prefix == method_name:
            overrides[parameter] = [find_method(method_name).parse_parameter(parameter, value) for value in values]
    return overrides


def _record_trial(trial: Trial, results: list[Result], metric: str) -> dict[str, Any]:
    """Return the trial's values and mean score. If any cell failed, the trial uses up budget but has no score."""
    values = {key: format_parameter_value(value) for key, value in trial.items()}
    applicable = [result for result in results if result.status != "n/a"] or results
    if reasons := [result.reason for result in applicable if result.status != "ok"]:
        return {"values": values, "failed": reasons[0]}
    # Streams have equal weight, although `reset` has one cell per shift and `continual` has one for all shifts.
    scores: dict[str, list[float]] = {}
    for result in applicable:
        scores.setdefault(result.cell.stream, []).append(result.get_metric(metric))
    return {"values": values, "score": round(fmean(map(fmean, scores.values())), 6)}


def warn_about_boundary_values(method_name: str, selected: dict[str, str], space: dict[str, list[str]]) -> None:
    """Print a warning for each selected number that is the smallest or the largest of its candidates."""
    for name, text in selected.items():
        numbers = {candidate: float(candidate) for candidate in space[name] if _NUMBER.fullmatch(candidate)}
        # Zero usually disables a feature, so no smaller value exists.
        if len(numbers) > 1 and numbers.get(text) and numbers[text] in (min(numbers.values()), max(numbers.values())):
            extreme, direction = (
                ("smallest", "lower") if numbers[text] == min(numbers.values()) else ("largest", "higher")
            )
            print_status(
                f"Warning: {method_name}.{name}={text} is the {extreme} value of its search range, so the optimum may "
                f"be {direction}. To extend the range, pass --set {method_name}.{name}=A,B with {direction} values."
            )


def _select_best_values(method_name: str, records: list[dict[str, Any]], sign: int) -> dict[str, str]:
    """Return the values of the first trial that maximizes `sign * score`."""
    if not (scored_records := [record for record in records if "score" in record]):
        raise BenchError(f"Every trial of {method_name} failed. The first error was: {records[0]['failed']}")
    return max(scored_records, key=lambda record: sign * record["score"])["values"]
