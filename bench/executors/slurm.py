"""Launch workers as SLURM job arrays, through submitit."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch

from bench.executors.worker import WorkerFuture, WorkerLauncher, WorkerSpec, supervise_worker
from bench.utils.errors import BenchError, make_unknown_name_error

if TYPE_CHECKING:
    import submitit

DEFAULT_JOB_COUNT = 8
DEFAULT_TIME_LIMIT_MINUTES = 240
CPUS_PER_GPU_JOB = 4
LAUNCHERS = ("sbatch", "local")
# Each job must be one process, and submitit finds a job by its output files.
_RESERVED_OPTIONS = ("array", "error", "nodes", "ntasks", "ntasks-per-node", "output", "wait", "wrap")
SQUEUE_INTERVAL_SECONDS = 30.0  # clusters limit the rate of queries
SQUEUE_TIMEOUT_SECONDS = 60
MAX_SQUEUE_FAILURES = 60  # consecutive; enough for a restart of the controller
# A job in any other state, such as SUSPENDED or REQUEUED, may still run.
_FINAL_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT", "UNKNOWN"),
)
# These describe an enclosing allocation, or filter the output of squeue. The exceptions locate the controller.
_INHERITED_VARIABLE = re.compile(r"(SLURMD?|SRUN|SQUEUE|SUBMITIT)_(?!(CONF|CONF_SERVER|CLUSTERS|JWT)$)")


def validate_options(options: dict[str, str]) -> None:
    """Raise a `BenchError` if the --slurm `options` are invalid, or if this machine cannot submit jobs."""
    for key, value in options.items():
        if not re.fullmatch(r"[a-z][a-z_-]*", key) or not value.isprintable():
            raise BenchError(
                f"--slurm expects a long option of sbatch without its dashes, and one line as its value, such as "
                f"partition=gpu, but got {f'{key}={value}'!r}."
            )
        if key.replace("_", "-") in _RESERVED_OPTIONS:
            raise BenchError(f"ttabench sets sbatch's {key} itself. Remove it; --workers sets the number of jobs.")
    if (launcher := options.get("launcher", "sbatch")) not in LAUNCHERS:
        raise make_unknown_name_error("launcher", launcher, LAUNCHERS)
    if launcher == "sbatch" and not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
        raise BenchError(
            "This machine has no sbatch, srun or squeue. Run the command on the cluster's login node, or test it here "
            "with --slurm launcher=local."
        )


def requests_gpus(options: dict[str, str]) -> bool:
    """Return whether the --slurm `options` request a GPU."""
    return any(key.startswith("gpus") for key in options) or "gpu" in options.get("gres", "")


def build_sbatch_options(options: dict[str, str], device: torch.device) -> dict[str, Any]:
    """Merge the --slurm `options` into the defaults for `device`. submitit expects underscores, and True for a flag."""
    defaults: dict[str, Any] = {"job_name": "ttabench", "time": DEFAULT_TIME_LIMIT_MINUTES}
    overrides = {key.replace("-", "_"): value or True for key, value in options.items() if key != "launcher"}
    if "cpus_per_gpu" not in overrides:  # sbatch rejects the two together
        defaults["cpus_per_task"] = torch.get_num_threads() if device.type == "cpu" else CPUS_PER_GPU_JOB
    if device.type == "cuda" and not requests_gpus(options):
        overrides["gres"] = ",".join(filter(None, [options.get("gres"), "gpu:1"]))
    return defaults | overrides


@contextmanager
def _hide_inherited_variables() -> Iterator[None]:
    with patch.dict(os.environ):
        for name in list(filter(_INHERITED_VARIABLE.match, os.environ)):
            del os.environ[name]
        yield


class JobMonitor:
    """Track job states with squeue. submitit asks sacct, which many clusters lack, and misreads several states."""

    def __init__(self, options: dict[str, str]) -> None:
        self._command = ["squeue", "--me", "--all", "--array", "--states=all", "--noheader", "--format=%i %T"]
        self._command += [f"--clusters={options['clusters']}"] if "clusters" in options else []
        self.states: dict[str, str] = {}  # by job ID
        self._last_query_time, self._failure_count = time.monotonic(), 0

    def refresh_states(self) -> None:
        """Update `states`, unless the last query is recent. A job that SLURM has purged gets the state UNKNOWN."""
        if time.monotonic() - self._last_query_time < SQUEUE_INTERVAL_SECONDS:
            return
        try:
            with _hide_inherited_variables():
                output = subprocess.check_output(self._command, text=True, timeout=SQUEUE_TIMEOUT_SECONDS)
        except subprocess.SubprocessError as error:
            self._failure_count += 1
            if self._failure_count >= MAX_SQUEUE_FAILURES:
                raise BenchError(
                    f"squeue failed {self._failure_count} times in a row: {error} Finished cells are stored. "
                    "Repeat the command when SLURM responds again."
                ) from error
        else:
            states = dict(re.findall(r"^(\S+) (\S+)$", output, re.MULTILINE))
            self.states, self._failure_count = {job_id: states.get(job_id, "UNKNOWN") for job_id in self.states}, 0
        self._last_query_time = time.monotonic()


@dataclass(frozen=True)
class SlurmFuture:
    """The `WorkerFuture` of a SLURM job."""

    job: submitit.Job[str]
    monitor: JobMonitor

    def done(self) -> bool:
        self.monitor.refresh_states()
        return self.monitor.states[self.job.job_id] in _FINAL_STATES or self.job.paths.result_pickle.exists()

    def result(self) -> str:
        if self.job.paths.result_pickle in self.job.paths.folder.iterdir():  # a listing bypasses the cache of NFS
            return self.job.result()
        return f"The SLURM job {self.job.job_id} ended with the state {self.monitor.states[self.job.job_id]}."


@contextmanager
def open_launcher(options: dict[str, str], device: torch.device, directory: Path) -> Iterator[WorkerLauncher]:
    """Yield a function that submits workers as a job array, and cancel the unfinished jobs on exit.

    Args:
        options: The value of --slurm.
        device: The type of device that each job needs.
        directory: The directory for submitit's scripts and logs.
    """
    import submitit
    from submitit.core.utils import FailedJobError

    executor: submitit.Executor
    if is_local := options.get("launcher") == "local":
        executor = submitit.LocalExecutor(directory)
        executor.update_parameters(timeout_min=DEFAULT_TIME_LIMIT_MINUTES, gpus_per_node=int(device.type == "cuda"))
    else:
        executor = submitit.SlurmExecutor(directory)
        executor.update_parameters(additional_parameters=build_sbatch_options(options, device), array_parallelism=10**6)
    jobs: list[submitit.Job[str]] = []
    monitor = JobMonitor(options)

    def launch_workers(specs: list[WorkerSpec]) -> list[WorkerFuture]:
        try:
            with _hide_inherited_variables():
                array = executor.map_array(supervise_worker, specs)
        except FailedJobError as error:
            raise BenchError(f"sbatch rejected the jobs: {str(error).strip()}\nCheck --slurm.") from error
        jobs.extend(array)
        monitor.states |= {job.job_id: "PENDING" for job in array}
        return [job if is_local else SlurmFuture(job, monitor) for job in array]

    try:
        yield launch_workers
    finally:
        for job in jobs:
            if is_local:
                job.wait()  # it exits because the queue is closed
            elif not (job.paths.result_pickle.exists() or monitor.states[job.job_id] in _FINAL_STATES):
                job.cancel(check=False)
