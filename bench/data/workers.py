"""Subprocesses for work that holds the GIL, one per calling thread.

multiprocessing re-imports the user's script. It and loky also cannot start processes in a daemonic process, such as
a Dask worker.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

_thread_state = threading.local()


def call_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T | None:
    """Call the importable `function` with `arguments` in the current thread's subprocess.

    Returns:
        The function's result, or None if the subprocess has failed during this call or an earlier one.
    """
    try:
        if not hasattr(_thread_state, "process"):
            _thread_state.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            )
        pickle.dump((function, arguments), _thread_state.process.stdin)
        _thread_state.process.stdin.flush()
        return pickle.load(_thread_state.process.stdout)
    except OSError, EOFError, pickle.UnpicklingError:
        return None


if __name__ == "__main__":
    while True:  # ends with EOFError when the pipe closes, so a killed run leaves no subprocess behind
        function, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(function(*arguments), sys.stdout.buffer)
        sys.stdout.buffer.flush()
