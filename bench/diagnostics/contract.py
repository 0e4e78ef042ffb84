"""The contract tests of `bench check`, which every method must pass."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.api.method import Method
from bench.config.sweep_config import build_sweep_config
from bench.data.base import IGNORE_INDEX, Images, ImageView
from bench.engine.cell_runner import CellRunner, Job
from bench.engine.scheduler import format_failure_reason
from bench.models.weights import hash_weights
from bench.planning.plan import train_missing_models
from bench.plugins import find_method, load_plugins
from bench.runtime.global_state import fork_rng
from bench.store.metrics import Rows
from bench.streams.batch_loader import to_input
from bench.sweep import plan_sweep
from bench.utils.errors import BenchError, ContractError

IMAGE_COUNT = 22  # at batch size 7, the last batch has one image
BATCH_SIZES = (1, 7, 64)
PROBABILITY_TOLERANCE = 1e-3


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one contract test. `failure` is the reason that it failed, or empty if it passed."""

    title: str
    failure: str = ""


def check_method(method: str, **options: Any) -> Iterator[CheckResult]:
    """Run the contract tests on the CPU, and yield the result of each.

    Args:
        method: The name of the method.
        **options: Options of `bench run`. The default dataset and model are those of the demo.
    """
    load_plugins(options.get("plugins", ()))
    if not options.get("datasets") and "classification" not in find_method(method).tasks:
        options["datasets"] = "mnist-masks"
    options |= {"corruptions": "gaussian_noise,impulse_noise", "severities": 5, "limit": IMAGE_COUNT, "device": "cpu"}
    plan = plan_sweep(build_sweep_config(methods=[method], **options))
    if reason := plan.cell_specs[0].skip_reason:
        raise BenchError(f"{method} {reason}. Set --models to a model that it can run on.")
    train_missing_models(plan, plan.builder.device)
    job, other_job = map(plan.build_job, plan.cell_specs[:2])
    checker = _ContractChecker(job, other_job, plan.builder.config.plugins)
    checks = {
        "one row per image at any batch size": checker.check_batch_sizes,
        "yields logits and not probabilities": checker.check_logits,
        "no state leaks between cells": checker.check_state_isolation,
        "permuted labels change no prediction": checker.check_label_independence,
        "probing changes no prediction": checker.check_probe,
        "runs under the multi-pass protocol": lambda: checker.compute_rows(job, protocol="multi-pass", epochs=1),
        "the source model is unchanged": checker.check_source_model,
    }
    if job.method.state != "online":
        checks["batch size changes only rounding"] = checker.check_batch_independence
    if job.method.one_core:
        checks["uses no global generator"] = checker.check_global_rng
    for title, check in checks.items():
        try:
            check()
        except (Exception, SystemExit) as error:
            yield CheckResult(title, format_failure_reason(error, job))
        else:
            yield CheckResult(title)


def _require_equal_predictions(expected: Rows, actual: Rows, remedy: str) -> None:
    columns = [name for name in expected if name.startswith(("predict", "confidence"))]
    if not all(np.array_equal(expected[name], actual[name]) for name in columns):
        raise ContractError(f"The predictions changed. {remedy}")


class _RelabeledImages(ImageView):
    """The same pixels as `images`, with permuted labels and with masks of class 0."""

    def __init__(self, images: Images) -> None:
        super().__init__(images)
        self.labels = np.random.default_rng(0).permutation(images.labels)

    def read_masks(self, positions: np.ndarray) -> np.ndarray:
        masks = super().read_masks(positions)
        return np.where(masks == IGNORE_INDEX, masks, 0)


class _ContractChecker:
    """The contract tests of `job`. Each raises an exception on failure. `other_job` has another corruption."""

    def __init__(self, job: Job, other_job: Job, plugins: list[Path]) -> None:
        self._job, self._other_job, self._plugins = job, other_job, plugins
        self._weights_hash = hash_weights(job.model)
        self._batch_sizes = sorted({max(size, job.method.min_batch_size) for size in BATCH_SIZES})

    def compute_rows(self, job: Job, *, call_probe: bool = False, **cell_fields: Any) -> Rows:
        """Run `job` with `cell_fields` replaced, and return its rows. `call_probe` probes after every step."""
        cell_fields.setdefault("batch_size", max(BATCH_SIZES[1], job.method.min_batch_size))
        runner = CellRunner(replace(job, cell=replace(job.cell, **cell_fields)), torch.device("cpu"))
        image = to_input(torch.from_numpy(job.images.read(np.array([0]))), job.model.preprocess)
        for _ in runner.iterate_steps():
            if call_probe:
                runner.driver.probe(image.repeat(2, 1, 1, 1))
        if sorted(samples := runner.rows["sample"]) != sorted(job.images.samples):
            raise ContractError(f"Expected one row for each of the {len(job.images)} images, got {len(samples)} rows.")
        return runner.rows

    def _compute_rows_with(self, adapt: Callable[..., Iterator[Any]]) -> Rows:
        return self.compute_rows(replace(self._job, method=replace(self._job.method, adapt=adapt)))

    @cached_property
    def _reference_rows(self) -> Rows:
        return self.compute_rows(self._job)

    def check_batch_sizes(self) -> None:
        for size in reversed(self._batch_sizes):
            try:
                self.compute_rows(self._job, batch_size=size)
            except Exception as error:
                has_single_image_batch = size == 1 or IMAGE_COUNT % size == 1
                hint = " Even with min_batch_size, the last batch may contain one image." * has_single_image_batch
                raise ContractError(f"At batch size {size}: {format_failure_reason(error, self._job)}{hint}") from error

    def check_logits(self) -> None:
        _ = self._reference_rows  # The driver rejects probabilities.

    def check_state_isolation(self) -> None:
        expected = self.compute_rows(replace(self._job, method=self._reload_method()))
        method = self._reload_method()
        self.compute_rows(replace(self._other_job, method=method))
        remedy = (
            "Keep all state in the function's local variables, draw random numbers from the stream or a global "
            "generator, and return everything that a `stream.once` function modifies."
        )
        _require_equal_predictions(expected, self.compute_rows(replace(self._job, method=method)), remedy)

    def _reload_method(self) -> Method:
        """Reload the plugins, which resets any module variable that an earlier cell has set."""
        load_plugins(self._plugins)
        return find_method(self._job.method.name)

    def check_global_rng(self) -> None:
        def adapt_with_other_seed(*arguments: Any, **parameters: Any) -> Iterator[Any]:
            with fork_rng(self._job.cell.seed + 1, torch.device("cpu")):
                yield from self._job.method.adapt(*arguments, **parameters)

        remedy = "With one_core=True, parallel instances share the global generators. Use `stream.draws`."
        _require_equal_predictions(self._reference_rows, self._compute_rows_with(adapt_with_other_seed), remedy)

    def check_label_independence(self) -> None:
        rows = self.compute_rows(replace(self._job, images=_RelabeledImages(self._job.images)))
        _require_equal_predictions(self._reference_rows, rows, "They must depend only on the images and the seed.")

    def check_probe(self) -> None:
        rows = self.compute_rows(self._job, call_probe=True)
        _require_equal_predictions(self._reference_rows, rows, "`stream.probe` must not modify any state.")

    def check_source_model(self) -> None:
        if hash_weights(self._job.model) != self._weights_hash:
            raise ContractError("The source model's weights changed. Modify only the `model` argument.")

    def check_batch_independence(self) -> None:
        runs = (self.compute_rows(self._job, batch_size=self._batch_sizes[index]) for index in (0, -1))
        small_batch, large_batch = (rows["confidence"][np.argsort(rows["sample"])] for rows in runs)
        if not np.allclose(small_batch, large_batch, rtol=0, atol=PROBABILITY_TOLERANCE):
            raise ContractError('Predictions depend on other images. Use `stream.draws`, or declare state="online".')
