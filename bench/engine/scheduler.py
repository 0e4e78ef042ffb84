"""Compute cells on one device. Several small online cells may run concurrently."""

import gc
import traceback
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from bench.api.method import Method
from bench.data.base import LARGE_IMAGE_SIZE
from bench.engine.cell_runner import CellRunner, Job
from bench.engine.debugging import format_user_traceback, raise_if_debugger_quit
from bench.engine.resource_monitor import ResourceMonitor
from bench.hashing.recording import InputRecording
from bench.models.model import Model
from bench.runtime.devices import configure_device, synchronize
from bench.runtime.thread_pool import get_usable_core_count, raise_if_canceled, run_in_threads, use_single_thread
from bench.store.cell import Cell
from bench.utils.errors import BenchError
from bench.utils.fast_paths import ExecutionPath, is_out_of_memory, release_failed_attempt, report_fallback

MAX_CONCURRENT_CUDA_CELLS = 20
WARMUP_STEP_COUNT = 3  # after these, a cell has captured its graph and reached its peak memory
FREE_MEMORY_FRACTION = 0.6
MAX_SINGLE_THREAD_PARAMETERS = 5_000_000  # larger networks keep many threads busy, and their copies take memory

type ProgressCallback = Callable[[Job, int], None]
type StopCondition = Callable[[list[ActiveCell]], bool]


@dataclass(frozen=True)
class Failure:
    """Why a cell failed. `error` is kept only for the debugger, because its frames hold the cell's tensors."""

    reason: str
    traceback: str
    user_traceback: str
    error: BaseException | None

    @classmethod
    def from_error(cls, error: BaseException, job: Job, debug: bool) -> Self:
        """Describe the `error` of `job`, and keep the error itself if `debug` is set."""
        full_traceback = "".join(traceback.format_exception(error))
        return cls(
            format_failure_reason(error, job), full_traceback, format_user_traceback(error), error if debug else None
        )


@dataclass(frozen=True)
class CellOutcome:
    """A computed cell: its rows, `run` metadata and, if the job saves them, adapted weights. Or else its failure."""

    cell: Cell
    rows: dict[str, np.ndarray] = field(default_factory=dict)
    run: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] | None = None
    failure: Failure | None = None


@cache
def _get_cuda_streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(MAX_CONCURRENT_CUDA_CELLS)]


@lru_cache(1)
@torch.inference_mode(False)
def _get_device_model(model: Model, device: torch.device) -> Model:
    """Return the source model on `device`. Each cell copies it, which is faster there than from the host."""
    if device.type == "cpu":
        return model
    model = deepcopy(model).to(device)
    synchronize(device)  # other CUDA streams read it
    return model


class ActiveCell:
    """A cell in progress, which restarts on plain PyTorch if it fails after using a fast path.

    Args:
        job: The cell and its inputs.
        device: The device to compute on.
        report_progress: Receives the job and the number of samples that the current attempt has finished.
        stream_index: The index of the CUDA stream to use.
        shard_count: The number of instances of the method that share each batch.
        shares_device: Whether other cells hold memory too. If so, an allocation failure is not blamed on a fast path.
        debug: Whether `failure` keeps the error.
    """

    def __init__(
        self,
        job: Job,
        device: torch.device,
        report_progress: ProgressCallback,
        *,
        stream_index: int = 0,
        shard_count: int = 1,
        shares_device: bool = False,
        debug: bool = False,
    ) -> None:
        self.job, self._device, self._report_progress = job, device, report_progress
        self._shard_count, self._shares_device, self._debug = shard_count, shares_device, debug
        self._cuda_stream = _get_cuda_streams(device)[stream_index] if device.type == "cuda" else None
        self.execution_path = ExecutionPath()
        self._steps = self._run_attempt()
        self.rows: dict[str, np.ndarray] = {}
        self.weights: dict[str, torch.Tensor] | None = None
        self.failure: Failure | None = None
        self.saved_seconds = 0.0
        self.is_done = self.must_rerun_alone = False

    def _run_attempt(self) -> Generator[int]:
        """Run the cell from its start, and yield the number of finished samples after each batch."""
        job = replace(self.job, model=_get_device_model(self.job.model, self._device))
        runner, sample_count = CellRunner(job, self._device, self._shard_count), 0
        with closing(runner.iterate_steps()) as batch_sizes:
            for batch_size in batch_sizes:
                sample_count += batch_size
                yield sample_count
        self.rows, self.weights = runner.rows, runner.copy_adapted_weights() if job.saves_weights else None
        self.saved_seconds = runner.saved_seconds

    def step(self) -> None:
        """Process one batch, unless the cell is done."""
        if self.is_done:
            return
        try:
            stream_context = nullcontext() if self._cuda_stream is None else torch.cuda.stream(self._cuda_stream)
            with stream_context, self.execution_path.activate():
                sample_count = next(self._steps, None)
        except (Exception, SystemExit) as error:
            self._handle_error(error)
        else:
            if sample_count is None:
                self.is_done = True
                report_fallback(self.execution_path.fallback_reason)
            else:
                self._report_progress(self.job, sample_count)
            return
        if not self.is_done:
            release_failed_attempt()  # not in the `except` block, where the traceback still holds the tensors

    def _handle_error(self, error: BaseException) -> None:
        self._steps.close()
        raise_if_debugger_quit(error)
        self.must_rerun_alone = self._shares_device and is_out_of_memory(error)
        can_restart = isinstance(error, Exception) and not self.must_rerun_alone
        if can_restart and (fallback := self.execution_path.create_fallback(error)):
            self.execution_path, self._steps = fallback, self._run_attempt()
        else:
            self.failure = None if self.must_rerun_alone else Failure.from_error(error, self.job, self._debug)
            self.is_done = True

    def run_to_completion(self, should_stop: Callable[[], bool]) -> None:
        """Process all remaining batches, unless `should_stop` returns True first."""
        while not (self.is_done or should_stop()):
            raise_if_canceled()
            self.step()

    def close(self) -> None:
        """Stop the method, and release the cell's images."""
        self._steps.close()
        self.job.images.release()


def compute_jobs(
    jobs: list[Job],
    device: torch.device,
    advance: Callable[[float], None],
    is_pending: Callable[[Job], bool],
    *,
    fail_fast: bool = False,
    debug: bool = False,
) -> Iterator[CellOutcome]:
    """Compute the jobs, and yield the outcome of each.

    Args:
        jobs: The jobs, in the order in which to start them.
        device: The device to compute on.
        advance: Receives each increase in the number of finished samples. A restarted cell counts none twice.
        is_pending: Returns False for a job that no longer has to be computed.
        fail_fast: Whether a failing cell stops the others, including those that run concurrently.
        debug: Whether to run one cell at a time in the calling thread, and to keep the error of each failure.
    """
    configure_device(device)
    queue, solo_keys, reported_counts = deque(jobs), set(), Counter[str]()

    def report_progress(job: Job, sample_count: int) -> None:
        if (increase := sample_count - reported_counts[job.cell.key]) > 0:
            reported_counts[job.cell.key] = sample_count
            advance(increase)

    def should_stop(cells: list[ActiveCell]) -> bool:
        return fail_fast and any(cell.failure for cell in cells)

    while queue:
        first_job = queue.popleft()
        if not is_pending(first_job):
            report_progress(first_job, count_job_samples(first_job))
            continue
        group = [first_job]
        runs_alone = debug or first_job.cell.key in solo_keys
        while not runs_alone and queue and can_join_group(queue[0], group, device):
            group.append(queue.popleft())
        if outcome := _prepare_images(group, debug):
            queue.extendleft(job for job in reversed(group) if job.cell is not outcome.cell)
            yield outcome
            if fail_fast:
                break
            continue
        # The cells of a group run the same code with the same hyperparameters, so they share their inputs.
        code_hashes = first_job.cell.method_code, first_job.cell.model_code, first_job.cell.harness_code
        recording = InputRecording(code_hashes, first_job.cell.parameters)
        with ResourceMonitor(device) as monitor:
            start_cell = partial(
                ActiveCell, device=device, report_progress=report_progress, shares_device=len(group) > 1, debug=debug
            )
            if uses_single_thread(first_job.method, first_job.model, device):
                cells = _run_in_threads(group, start_cell, should_stop, 1 if debug else count_shards(first_job.method))
            else:
                cells = _run_interleaved(group, start_cell, should_stop, device)
        inputs = recording.collect()
        queue.extendleft(reversed(group[len(cells) :]))
        for cell in cells:
            if cell.must_rerun_alone:
                solo_keys.add(cell.job.cell.key)
                queue.appendleft(cell.job)
            elif cell.is_done:
                usage = monitor.get_usage(len(cells), cell.saved_seconds)
                run_metadata = usage | cell.execution_path.to_json() | {"inputs": inputs}
                yield CellOutcome(cell.job.cell, cell.rows, run_metadata, cell.weights, cell.failure)
        if should_stop(cells):
            break
        if device.type == "cuda":
            gc.collect(1)
            torch.cuda.empty_cache()  # the memory pool of a finished graph cannot be reused until then
    _get_device_model.cache_clear()


def count_job_samples(job: Job) -> int:
    """Return the number of samples that the job processes, over all epochs."""
    return job.cell.n * (job.cell.epochs + 1)


def _prepare_images(group: list[Job], debug: bool) -> CellOutcome | None:
    """Prepare the images of each job, and return the first failure, if any."""
    for job in group:
        try:
            job.images.prepare()
        except Exception as error:
            raise_if_debugger_quit(error)
            return CellOutcome(job.cell, failure=Failure.from_error(error, job, debug))
    return None


def can_join_group(job: Job, group: list[Job], device: torch.device) -> bool:
    """Return whether `job` can run concurrently with the jobs of `group` on `device`.

    Small online steps leave most of a device idle, whereas an episodic method fills it alone.
    """
    first_job = group[0]
    method, model = first_job.method, first_job.model
    # Only built-in methods share a GPU, because a plugin may keep state in its module.
    if device.type == "cuda" and method.module_name.startswith("bench.") and _has_small_images(model):
        max_group_size = MAX_CONCURRENT_CUDA_CELLS
    else:
        max_group_size = get_usable_core_count() if uses_single_thread(method, model, device) else 1
    return (
        len(group) < max_group_size
        and method.state == "online"
        and (job.method, job.model) == (method, model)
        and (job.cell.parameters, job.cell.batch_size) == (first_job.cell.parameters, first_job.cell.batch_size)
    )


def _has_small_images(model: Model) -> bool:
    return (model.preprocess.size or LARGE_IMAGE_SIZE + 1) <= LARGE_IMAGE_SIZE


def uses_single_thread(method: Method, model: Model, device: torch.device) -> bool:
    """Return whether each instance gets one thread. A lone cell does too, as the thread count changes the rounding."""
    return (
        device.type == "cpu"
        and method.one_core
        and _has_small_images(model)
        and sum(parameter.numel() for parameter in model.network.parameters()) <= MAX_SINGLE_THREAD_PARAMETERS
    )


def count_shards(method: Method) -> int:
    """Return the number of single-threaded instances of `method` that share each batch."""
    return 1 if method.state == "online" else get_usable_core_count()


def _run_in_threads(
    group: list[Job], start_cell: Callable[..., ActiveCell], should_stop: StopCondition, shard_count: int
) -> list[ActiveCell]:
    """Run each job on a CPU thread of its own."""
    cells = [start_cell(job, shard_count=shard_count) for job in group]
    with use_single_thread():
        try:
            run_in_threads([partial(cell.run_to_completion, partial(should_stop, cells)) for cell in cells])
        finally:
            for cell in cells:
                cell.close()
    return cells


def _run_interleaved(
    group: list[Job], start_cell: Callable[..., ActiveCell], should_stop: StopCondition, device: torch.device
) -> list[ActiveCell]:
    """Run the first job, and as many of the others as fit in GPU memory, each on a CUDA stream of its own."""
    cells = [start_cell(group[0])]
    try:
        if len(group) > 1:
            initial_bytes = torch.cuda.memory_reserved(device)
            for _ in range(WARMUP_STEP_COUNT):
                cells[0].step()
            bytes_per_cell = max(torch.cuda.memory_reserved(device) - initial_bytes, 1)
            extra_count = int(FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] / bytes_per_cell)
            cells += [start_cell(job, stream_index=index) for index, job in enumerate(group[1 : 1 + extra_count], 1)]
        while not (all(cell.is_done for cell in cells) or should_stop(cells)):
            for cell in cells:
                cell.step()
    finally:
        for cell in cells:
            cell.close()
    return cells


def format_failure_reason(error: BaseException, job: Job) -> str:
    """Return the message to store for `error`, with the line of the method's file that raised it."""
    if isinstance(error, BenchError):
        return str(error)
    if is_out_of_memory(error):
        return f"Out of memory at batch size {job.cell.batch_size}. Lower --batch-size, or use --precision bf16."
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == job.method.source_filename
    ]
    location = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}"
