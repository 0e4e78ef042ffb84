"""The data that a worker receives, and the loop in which it builds, verifies and computes the jobs that it claims."""

import pickle
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import cloudpickle
import torch

from bench.api.method import METHODS, Method
from bench.config.sweep_config import SweepConfig
from bench.corruptions import registry
from bench.corruptions.bound_corruption import BoundCorruption
from bench.engine.cell_runner import Job
from bench.executors.serial import compute_and_store
from bench.executors.task_queue import TaskQueue
from bench.hashing.functions import export_summaries, import_summaries
from bench.planning.cell_spec import CellSpec
from bench.planning.job_builder import JobBuilder
from bench.plugins import find_method, load_plugins
from bench.runtime.devices import choose_device
from bench.store.cell import Cell
from bench.store.store import Store
from bench.store.versions import describe_changes
from bench.utils.errors import BenchError, RunAborted
from bench.utils.files import write_file
from bench.utils.user_modules import is_user_module


@dataclass(frozen=True)
class WorkerPayload:
    """Everything that a worker needs to build the same jobs as the coordinator."""

    config: SweepConfig  # without its objects, whose classes cannot be imported before `import_path` is set
    cells: list[tuple[CellSpec, Cell]]  # each pending cell, with the description that the coordinator built
    definitions: list[bytes]  # from `pack_definitions`
    import_path: list[str] = field(default_factory=lambda: list(sys.path))
    thread_count: int = field(default_factory=torch.get_num_threads)  # it changes the rounding of sums on a CPU

    def process_tasks(self, queue: TaskQueue, worker_id: int, device_name: str) -> None:
        """Claim tasks from `queue` until none is left, and compute their cells on the device `device_name`."""
        sys.path[:] = self.import_path
        device = choose_device(device_name)
        if device.type == "cpu" and torch.get_num_threads() != self.thread_count:
            torch.set_num_threads(self.thread_count)
        load_plugins(self.config.plugins)
        for definition in self.definitions:
            self.config.objects.update(pickle.loads(definition)() or {})
        builder, store = JobBuilder(self.config, device), Store(self.config.results)
        for task in queue.claim_tasks(worker_id):
            try:
                jobs = [_build_verified_job(builder, spec, cell) for spec, cell in self.cells[task.start : task.stop]]
            except BenchError as error:
                _abort_run(queue, f"Worker {worker_id} on {socket.gethostname()} cannot build a planned cell. {error}")
            try:
                compute_and_store(jobs, self.config, device, store)
            except RunAborted:  # the debugger quits at once, because a worker has no standard input
                _abort_run(
                    queue, "A worker reached a breakpoint, but has no terminal. Add --pdb to run without workers."
                )


def _abort_run(queue: TaskQueue, message: str) -> NoReturn:
    """End this worker, and make the coordinator end the run with `message`."""
    write_file(queue.error_path, message.encode())
    raise BenchError(message)


def _build_verified_job(builder: JobBuilder, spec: CellSpec, planned_cell: Cell) -> Job:
    """Build the job of `spec`. An equal key proves that the code, weights and data are the coordinator's."""
    job = builder.build_job(spec)
    if job.cell.key != planned_cell.key:
        raise BenchError(
            f"The key of {planned_cell.title} differs from the plan: "
            f"{', '.join(describe_changes(planned_cell, job.cell))}. All workers must have the same code, weights "
            "and data as the command, and these must not be edited during the run."
        )
    return job


def pack_definitions(config: SweepConfig) -> list[bytes]:
    """Pickle calls that register the methods and corruptions of the calling script, which no worker executes.

    Further calls return the entries of `config.objects`.
    """
    calls: dict[str, Callable[[], Any]] = {}
    for name in config.methods:
        for part, _ in find_method(name).split_parameters({}):
            if _is_caller_module(part.module_name):
                calls[f"The method '{part.name}'"] = partial(_register_method, METHODS[part.name])
    for name in registry.get_severity_counts("cifar"):  # a user's corruption is in every set of constants
        if name in (config.corruptions or ()):
            corruption = registry.bind_corruption(name, 1, "cifar")
            if _is_caller_module(corruption.function.__module__):
                calls[f"The corruption '{name}'"] = partial(_register_corruption, corruption)
    for spec, value in config.objects.items():
        calls[f"The object {spec}"] = partial(dict, {spec: value})
    definitions = [cloudpickle.dumps(partial(import_summaries, export_summaries()))]
    for description, call in calls.items():
        try:
            definitions.append(cloudpickle.dumps(call))
        except Exception as error:
            raise BenchError(
                f"{description} cannot be sent to the workers: {error}. Define it in a file, and pass that as a plugin."
            ) from error
    return definitions


def _is_caller_module(module_name: str) -> bool:
    return not (module_name.startswith("bench.") or is_user_module(module_name))


def _register_method(method: Method) -> None:
    METHODS[method.name] = method


def _register_corruption(bound: BoundCorruption) -> None:
    registry.corruption(bound.name, severities=bound.severity_count, geometric=bound.is_geometric)(bound.function)
