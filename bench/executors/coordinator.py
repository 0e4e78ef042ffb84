"""Execute a sweep's jobs: queue them as tasks, replace the workers that exit, and track the finished cells."""

import math
import os
import pickle
import shutil
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from itertools import count, cycle, islice

import torch

from bench.config.sweep_config import SweepConfig
from bench.engine.cell_runner import Job
from bench.engine.scheduler import can_join_group, count_job_samples
from bench.executors import dask_cluster, slurm
from bench.executors.failures import FailureReporter
from bench.executors.serial import compute_and_store
from bench.executors.task_queue import MAX_ATTEMPTS, Task, TaskQueue
from bench.executors.worker import POLL_INTERVAL_SECONDS, WorkerFuture, WorkerLauncher, WorkerSpec, supervise_worker
from bench.executors.worker_devices import SweepDevices
from bench.executors.worker_payload import WorkerPayload, pack_definitions
from bench.planning.cell_spec import CellSpec
from bench.planning.time_estimate import TimeEstimate, get_cost_key
from bench.store.cell import Cell
from bench.store.store import Result, Store
from bench.utils.console import format_count, print_status, track_progress
from bench.utils.errors import BenchError

MAX_CONSECUTIVE_START_FAILURES = 3
LOG_TAIL_LENGTH = 10_000  # characters


def execute_jobs(
    pending: Sequence[tuple[CellSpec, Job]],
    config: SweepConfig,
    devices: SweepDevices,
    store: Store,
    history: Sequence[Result] = (),
) -> None:
    """Compute the `pending` jobs with the executor of `config`, and write each result or failure to `store`.

    The times of the stored results in `history` give the first estimate of the remaining time.
    """
    if not (jobs := [job for _, job in pending]):
        return
    estimate = TimeEstimate(jobs, history)
    first_cells = select_cells_to_measure(jobs, devices.workers[0], estimate)
    estimate.prioritize_cells(first_cells)
    first_keys = {cell.key for cell in first_cells}
    pending = sorted(pending, key=lambda pair: pair[1].cell.key not in first_keys)
    jobs = [job for _, job in pending]
    title, sample_count = f"Running {format_count(len(jobs), 'cell')}", sum(map(count_job_samples, jobs))
    progress = track_progress(title, sample_count, format_remaining=estimate.format_remaining)
    with nullcontext(lambda _: None) if config.pdb else progress as advance:  # a bar would overwrite pdb's prompt

        def add_samples(count: float) -> None:
            estimate.add_samples(count)
            advance(count)

        try:
            if devices.is_serial:
                reporter = compute_and_store(jobs, config, devices.local, store, add_samples, estimate.finish_cell)
                reporter.raise_if_fail_fast()
            else:
                cells = [(spec, job.cell) for spec, job in pending]
                payload = WorkerPayload(replace(config, objects={}), cells, pack_definitions(config))
                WorkerPool(jobs, store, advance, estimate, config.fail_fast).run(payload, devices.workers)
        except KeyboardInterrupt:
            print_status("Finished cells are stored. Repeat the command to run the others.")
            raise


def select_cells_to_measure(jobs: list[Job], device: torch.device, estimate: TimeEstimate) -> list[Cell]:
    """Return the cells of the first task of each method whose cost is unknown. They run before all others.

    A method that reads source data is left out, because it would have to repeat its setup for its other cells.
    """
    cells_by_method: dict[Hashable, list[Cell]] = {}
    for task in split_into_tasks(jobs, device, 1):
        key = get_cost_key(jobs[task.start].cell)
        if jobs[task.start].source_images is None and estimate.get_cost(key) is None:
            cells_by_method.setdefault(key.method, [job.cell for job in jobs[task.start : task.stop]])
    return [cell for cells in cells_by_method.values() for cell in cells]


def split_into_tasks(jobs: list[Job], device: torch.device, worker_count: int) -> list[Task]:
    """Group the jobs that `device` can run concurrently, in groups small enough that every worker gets a task."""
    max_size, tasks, start = math.ceil(len(jobs) / worker_count), [], 0
    for stop in range(1, len(jobs) + 1):
        if stop == len(jobs) or stop - start == max_size or not can_join_group(jobs[stop], jobs[start:stop], device):
            tasks.append(Task(MAX_ATTEMPTS, start, stop))
            start = stop
    return tasks


class WorkerPool:
    """Keep workers running until each of `jobs` has a result or a failure in `store`."""

    def __init__(
        self, jobs: list[Job], store: Store, advance: Callable[[float], None], estimate: TimeEstimate, fail_fast: bool
    ) -> None:
        self._reporter, self._estimate = FailureReporter(store, fail_fast), estimate
        self._jobs, self._store, self._advance = jobs, store, advance
        self._queue = TaskQueue(store.directory.absolute() / "workers" / uuid.uuid4().hex[:12])
        self._remaining_count, self._start_failure_count, self._last_exit_reason = len(jobs), 0, ""

    def run(self, payload: WorkerPayload, devices: Sequence[torch.device]) -> None:
        """Send `payload` to workers on `devices`, and return when all jobs are finished."""
        try:
            self._queue.open()
            self._queue.payload_path.write_bytes(pickle.dumps(payload))
            # The queue closes first, because that stops the workers that the executor waits for.
            with self._open_executor(payload.config, devices) as (launch_workers, default_count), closing(self._queue):
                worker_count = self._estimate.worker_count = payload.config.workers or max(len(devices), default_count)
                self._supervise_workers(launch_workers, list(islice(cycle(devices), worker_count)))
        finally:
            if not self._last_exit_reason:  # otherwise the user needs the logs
                shutil.rmtree(self._queue.directory, ignore_errors=True)
        list(os.walk(self._store.directory))  # listing a directory makes NFS show the files that other machines wrote

    @contextmanager
    def _open_executor(
        self, config: SweepConfig, devices: Sequence[torch.device]
    ) -> Iterator[tuple[WorkerLauncher, int]]:
        """Yield a function that launches workers, and the executor's default number of workers."""
        local_count = config.workers or len(devices)
        if config.executor == "slurm":
            with slurm.open_launcher(config.slurm, devices[0], self._queue.directory / "slurm") as launch_workers:
                yield launch_workers, slurm.DEFAULT_JOB_COUNT
        elif config.executor == "dask":
            with dask_cluster.open_launcher(config.scheduler, local_count) as (launch_workers, cluster_size):
                yield launch_workers, cluster_size
        else:
            with ThreadPoolExecutor(local_count) as threads:
                yield (lambda specs: [threads.submit(supervise_worker, spec) for spec in specs]), local_count

    def _supervise_workers(self, launch_workers: WorkerLauncher, devices: list[torch.device]) -> None:
        queue, worker_ids = self._queue, count(1)
        queue.add_tasks(split_into_tasks(self._jobs, devices[0], len(devices)))
        active_workers: dict[int, tuple[int, WorkerFuture]] = {}  # the worker's ID and future, by index into `devices`
        while self._remaining_count:
            if self._start_failure_count < MAX_CONSECUTIVE_START_FAILURES:
                idle_indices = [index for index in range(len(devices)) if index not in active_workers]
                # A worker that is still starting has claimed no task yet, and must not be launched twice.
                idle_indices = idle_indices[: max(self._remaining_count - len(active_workers), 0)]
                if idle_indices and (idle_indices := idle_indices[: len(queue.list_tasks())]):
                    specs = [WorkerSpec(queue, next(worker_ids), str(devices[index])) for index in idle_indices]
                    for index, spec, future in zip(idle_indices, specs, launch_workers(specs), strict=True):
                        active_workers[index] = spec.worker_id, future
            elif not active_workers:
                raise self._make_abort_error(f"The workers do not start. {self._last_exit_reason}")
            time.sleep(POLL_INTERVAL_SECONDS)
            exited_indices = [index for index, (_, future) in active_workers.items() if future.done()]
            for task in queue.pop_tasks("done"):
                self._start_failure_count = 0
                self._complete_task(task)
            if queue.error_path.exists():
                raise self._make_abort_error(queue.error_path.read_text("utf-8"))
            for index in exited_indices:
                self._handle_worker_exit(*active_workers.pop(index))

    def _make_abort_error(self, cause: str) -> BenchError:
        cells = format_count(self._remaining_count, "cell")
        return BenchError(f"{cause}\n{cells} did not run; repeating the command runs only those.")

    def _handle_worker_exit(self, worker_id: int, future: WorkerFuture) -> None:
        try:
            reason = future.result()
        except Exception as error:  # each executor has its own exception type for a killed task
            reason = f"{type(error).__name__}: {error}"
        claimed_tasks = self._queue.pop_tasks(f"worker-{worker_id}")
        if not (reason or claimed_tasks):
            return
        reason = reason or "It exited with status 0 before it finished its task."
        self._last_exit_reason = f"{reason} The logs are in {self._queue.directory}."
        print_status(f"Worker {worker_id} was lost. {reason}")
        self._start_failure_count += not claimed_tasks
        for task in claimed_tasks:
            if retries := task.create_retries():
                self._queue.add_tasks(retries)
                continue
            self._store.record_failure(
                self._jobs[task.start].cell,
                f"Its worker was lost {MAX_ATTEMPTS} times. {reason} Look for a crash, or a limit on memory or time.",
                self._queue.get_log_path(worker_id).read_text("utf-8", errors="replace")[-LOG_TAIL_LENGTH:],
            )
            self._complete_task(task)

    def _complete_task(self, task: Task) -> None:
        for job in self._jobs[task.start : task.stop]:
            if (result := self._store.read_result(job.cell)).status == "failed":
                self._reporter.print_failure(job.cell)
            self._estimate.finish_cell(job.cell, result.run.get("seconds"))
            self._remaining_count -= 1
            self._advance(count_job_samples(job))
        self._reporter.raise_if_fail_fast()
