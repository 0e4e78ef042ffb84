"""Keep the garbage collector from scanning the permanent objects that a process imports when it starts."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Run the block without garbage collection, and exclude all objects that then exist from later collections.

    For the import of torch, this saves over 0.5 seconds.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(_unfreeze_for_triton)


def _unfreeze_for_triton() -> None:
    """Let the final collection free Triton's objects. Its bindings report those in frozen cycles as leaked."""
    if "triton" in sys.modules:
        gc.unfreeze()
