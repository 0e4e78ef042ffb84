"""Start Python processes from a fork server, which imports torch once instead of for seconds in each process.

A test of imports, of interpreter options or of the interpreter's exit needs `subprocess` instead.
"""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import torch

multiprocessing.set_forkserver_preload(["bench.sweep", "pandas", "torch._dynamo"])
# Starting a process polls all others, and two threads that poll one process would lose its exit status.
_POLL_LOCK = threading.Lock()
_IMPORT_PATH = list(sys.path)  # before any test has loaded a plugin


def _run_child(arguments, import_path, environment, stream_paths, is_group_leader):
    if is_group_leader:
        os.setpgid(0, 0)
    sys.path[:] = import_path
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    for descriptor, (name, path) in enumerate(zip(("stdin", "stdout", "stderr"), stream_paths, strict=True)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if descriptor else os.O_RDONLY), descriptor)
        setattr(sys, name, open(descriptor, "w" if descriptor else "r", 1, "utf-8", closefd=False))  # noqa: SIM115
    faulthandler.enable()
    mode, program = arguments[:2]
    sys.argv = [mode, *arguments[2:]]
    if mode == "-c":
        exec(program, {"__name__": "__main__"})
    else:
        warnings.filterwarnings("ignore", ".* found in sys.modules", RuntimeWarning)  # the server has imported it
        runpy.run_module(program, run_name="__main__", alter_sys=True)


class ForkedProcess:
    """Run `python ARGUMENTS` in the current directory, with the part of Popen's interface that the tests use.

    Args:
        *arguments: "-c" and source code, or "-m" and a module, followed by the program's arguments.
        input: The text of the standard input.
        env: The environment variables. The default is those of this process.
        log_path: An existing file that receives both output streams.
        is_group_leader: Whether the process starts a new process group.
    """

    def __init__(self, *arguments, input="", env=None, log_path=None, is_group_leader=False):
        self._directory = tempfile.TemporaryDirectory()
        self._stream_paths = [Path(self._directory.name, name) for name in ("stdin", "stdout", "stderr")]
        for path, text in zip(self._stream_paths, (input, "", ""), strict=True):
            path.write_text(text, "utf-8")
        if log_path:
            self._stream_paths[1:] = log_path, log_path
        environment = dict(env or os.environ)
        child_arguments = list(map(str, arguments)), _IMPORT_PATH, environment, self._stream_paths, is_group_leader
        self._process = multiprocessing.Process(target=_run_child, args=child_arguments)
        with _POLL_LOCK:
            self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self._directory.cleanup()

    def poll(self):
        with _POLL_LOCK:
            return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=300):
        if self.poll() is None and not multiprocessing.connection.wait([self._process.sentinel], timeout):
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def communicate(self, timeout=300):
        self.wait(timeout)
        return tuple(path.read_text("utf-8") for path in self._stream_paths[1:])

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def kill(self):
        self.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))


def fork_local_workers(monkeypatch):
    """Make the local executor start its workers from the fork server."""

    def start_worker(command, *, env, stdout, **_):
        return ForkedProcess(*command[command.index("-m") :], env=env, log_path=stdout.name)

    replacement = SimpleNamespace(**vars(subprocess) | {"Popen": start_worker})
    monkeypatch.setattr("bench.executors.worker.subprocess", replacement)
