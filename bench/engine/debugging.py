"""Find the user's frames in a cell's traceback, to print them or to open the debugger in them."""

import bdb
import traceback
from types import FrameType, TracebackType
from typing import Any

from bench.api.method import Method
from bench.hashing.origins import METHODS_PACKAGE, Origin, classify_file
from bench.utils.errors import RunAborted

MAX_PRINTED_FRAMES = 10
_QUIT_MESSAGE = "The debugger was quit, which ends the run."


def _is_user_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs a method or other user code, as opposed to the harness or a library."""
    is_builtin_method = frame.f_globals.get("__name__", "").startswith(f"{METHODS_PACKAGE}.")
    return is_builtin_method or classify_file(frame.f_code.co_filename) is Origin.USER


def format_user_traceback(error: BaseException) -> str:
    """Return the innermost user frames of `error` as Python prints them, or an empty string if there are none."""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=False)
    summaries = [summary for (frame, _), summary in frames if _is_user_frame(frame)]
    return "".join(traceback.format_list(summaries[-MAX_PRINTED_FRAMES:]))


def raise_if_debugger_quit(error: BaseException) -> None:
    """Raise `RunAborted` if `error` comes from quitting at a `breakpoint()`, for which pdb calls `sys.exit`."""
    module_names = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    if isinstance(error, bdb.BdbQuit) or (isinstance(error, SystemExit) and "pdb" in module_names):
        raise RunAborted(_QUIT_MESSAGE) from None


def debug_failure(error: BaseException, method: Method) -> None:
    """Open pdb in the innermost frame of the file of `method`, or else of user code. Quitting raises `RunAborted`."""
    import pdb  # importing it loads readline

    class MethodDebugger(pdb.Pdb):
        def get_stack(self, frame: FrameType | None, tb: TracebackType | None) -> tuple[list[Any], int]:
            stack, _ = super().get_stack(frame, tb)
            ranks = [(entry.f_code.co_filename == method.source_filename, _is_user_frame(entry)) for entry, _ in stack]
            return stack, max(range(len(stack)), key=lambda index: (ranks[index], index))

    debugger = MethodDebugger(nosigint=True)
    debugger.reset()
    debugger.interaction(None, error.__traceback__)
    if debugger.quitting:
        raise RunAborted(_QUIT_MESSAGE)
