"""Print the failures of a sweep's cells, and stop at the first one if --fail-fast is set."""

from bench.store.cell import Cell
from bench.store.store import Store
from bench.utils.console import print_status
from bench.utils.errors import CellsFailed


class FailureReporter:
    """Report the failures that are recorded in `store`. Cells that fail in the same lines share one traceback."""

    def __init__(self, store: Store, fail_fast: bool) -> None:
        self._store, self._fail_fast = store, fail_fast
        self._printed_causes: set[str] = set()
        self._first_failure = ""

    def print_failure(self, cell: Cell) -> None:
        """Print the reason why `cell` failed, the user's part of its traceback, and the path of the whole one."""
        failure = self._store.read_failure(cell)
        message = f"{cell.title}: {failure['reason']}"
        self._first_failure = self._first_failure or message
        print_status(f"Failed: {message}")
        user_traceback = failure.get("user_traceback", "")
        if (cause := user_traceback or failure["reason"]) not in self._printed_causes:
            self._printed_causes.add(cause)
            print_status(f"{user_traceback}  The full traceback is in {self._store.get_traceback_path(cell)}")

    def raise_if_fail_fast(self) -> None:
        """Raise `CellsFailed` if --fail-fast is set and a failure was printed."""
        if self._fail_fast and self._first_failure:
            raise CellsFailed(f"--fail-fast stopped the run, and finished cells are stored. {self._first_failure}")
