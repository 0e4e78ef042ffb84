"""Start and supervise a worker process. Every executor runs `supervise_worker`, so this module imports no torch."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import psutil

from bench.executors.task_queue import TaskQueue
from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory
from bench.utils.garbage_collection import freeze_imports

POLL_INTERVAL_SECONDS = 0.2


def _get_bench_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("BENCH_")}
    return variables | {"BENCH_CACHE": str(get_cache_directory())}


@dataclass(frozen=True)
class WorkerSpec:
    """A worker to start, with the interpreter, working directory and BENCH_* variables of the coordinator."""

    queue: TaskQueue
    worker_id: int
    device_name: str
    python: str = sys.executable
    working_directory: Path = field(default_factory=Path.cwd)
    variables: dict[str, str] = field(default_factory=_get_bench_variables)


class WorkerFuture(Protocol):
    """The future of a call of `supervise_worker`."""

    def done(self) -> bool: ...

    def result(self) -> str: ...


type WorkerLauncher = Callable[[list[WorkerSpec]], Sequence[WorkerFuture]]


def supervise_worker(spec: WorkerSpec) -> str:
    """Run a worker until its queue is empty or closed.

    The worker is a separate process, because methods use global random state, may crash, and cannot be stopped in a
    thread.

    Returns:
        The reason why the worker exited early, or an empty string.
    """
    queue, log_path = spec.queue, spec.queue.get_log_path(spec.worker_id)
    if not queue.is_open:
        return f"{socket.gethostname()} cannot access {queue.directory}. Put --results on a shared file system."
    if log_path.exists():
        return "It was killed."  # Dask and SLURM restart a killed task, but its cells must be reclaimed first
    arguments = map(str, (queue.directory, spec.worker_id, spec.device_name, os.getpid()))
    # Threads that spin while they wait would starve the threads of the other workers.
    environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, **spec.variables, "PYTHONIOENCODING": "utf-8"}
    command = [spec.python, "-P", "-u", "-X", "faulthandler", "-m", __name__, *arguments]
    with (
        log_path.open("wb") as log,
        subprocess.Popen(
            command, cwd=spec.working_directory, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        ) as process,
    ):
        try:
            while queue.is_open and process.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
    if process.returncode < 0:
        return f"Signal {-process.returncode} killed it."
    if process.returncode > 0:
        last_line = log_path.read_text("utf-8", errors="replace").strip().rpartition("\n")[2]
        return f"Exit status {process.returncode}. {last_line}".strip()
    return ""


def _run_worker(queue_directory: str, worker_id: str, device_name: str, supervisor_pid: str) -> None:
    threading.Thread(target=_exit_with_parent, args=[int(supervisor_pid)], daemon=True).start()
    queue = TaskQueue(Path(queue_directory))
    try:
        with freeze_imports():
            payload = pickle.loads(queue.payload_path.read_bytes())  # imports torch
        payload.process_tasks(queue, int(worker_id), device_name)
    except BenchError as error:
        sys.exit(" ".join(str(error).split()))  # the coordinator shows the last line of the log


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the supervisor does. An orphan would occupy its GPU and compute cells that were reassigned."""
    with suppress(psutil.NoSuchProcess):
        psutil.Process(parent_pid).wait()
    os._exit(1)


if __name__ == "__main__":
    _run_worker(*sys.argv[1:])
