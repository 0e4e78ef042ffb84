"""A task queue made of empty files in a shared directory. A worker claims a task with an atomic rename."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

MAX_ATTEMPTS = 3


class Task(NamedTuple):
    """A range of indices into the run's pending jobs. Tasks that were attempted before sort first."""

    remaining_attempts: int
    start: int
    stop: int

    @property
    def filename(self) -> str:
        """The name of the task's file in the queue."""
        return "-".join(map(str, self))

    def create_retries(self) -> list[Task]:
        """Return the tasks of the next attempt. The last runs each job alone, to find the one that kills workers."""
        if self.remaining_attempts > 2:
            return [self._replace(remaining_attempts=self.remaining_attempts - 1)]
        return [Task(1, index, index + 1) for index in range(self.start, self.stop) if self.remaining_attempts == 2]


@dataclass(frozen=True)
class TaskQueue:
    """The files through which a run's coordinator and workers communicate."""

    directory: Path

    def open(self) -> None:
        """Create the queue."""
        for name in "waiting", "done":
            (self.directory / name).mkdir(parents=True)
        (self.directory / "open").touch()

    def close(self) -> None:
        """Stop every worker, on any machine."""
        (self.directory / "open").unlink(missing_ok=True)

    @property
    def is_open(self) -> bool:
        """Whether workers may keep running."""
        return (self.directory / "open").exists()

    @property
    def payload_path(self) -> Path:
        """The file with the pickled `WorkerPayload`."""
        return self.directory / "payload.pickle"

    @property
    def error_path(self) -> Path:
        """The file in which a worker reports an error that a retry cannot fix. It ends the run."""
        return self.directory / "error.txt"

    def get_log_path(self, worker_id: int) -> Path:
        """Return the file that receives the worker's output."""
        return self.directory / f"worker-{worker_id}.log"

    def add_tasks(self, tasks: list[Task]) -> None:
        """Make `tasks` available to the workers that start from now on."""
        for task in tasks:
            (self.directory / "waiting" / task.filename).touch()

    def list_tasks(self, subdirectory: str = "waiting") -> list[Task]:
        """Return the tasks in `subdirectory`, by default the unclaimed ones."""
        return sorted(Task(*map(int, path.name.split("-"))) for path in self.directory.glob(f"{subdirectory}/[0-9]*"))

    def claim_tasks(self, worker_id: int) -> Iterator[Task]:
        """Yield each task that the worker claims. Requesting the next task marks the previous one as done.

        Tasks that are added later go to a new worker, because an old one may be close to its time limit.
        """
        (worker_directory := self.directory / f"worker-{worker_id}").mkdir()
        for task in self.list_tasks():
            with suppress(FileNotFoundError):
                claimed_path = (self.directory / "waiting" / task.filename).rename(worker_directory / task.filename)
                yield task
                claimed_path.rename(self.directory / "done" / task.filename)

    def pop_tasks(self, subdirectory: str) -> list[Task]:
        """Remove and return the tasks in `subdirectory`: "done", or "worker-ID" for those that a worker claimed."""
        tasks = self.list_tasks(subdirectory)
        for task in tasks:
            (self.directory / subdirectory / task.filename).unlink()
        return tasks
