"""Launch workers as tasks of a Dask cluster."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING
from unittest.mock import patch

from bench.executors.worker import WorkerLauncher, supervise_worker
from bench.utils.console import print_status
from bench.utils.errors import BenchError

if TYPE_CHECKING:
    from distributed import LocalCluster


@contextmanager
def open_launcher(scheduler: str | None, worker_count: int) -> Iterator[tuple[WorkerLauncher, int]]:
    """Connect to a cluster, and yield a function that launches workers and the number of Dask workers.

    Args:
        scheduler: The address of a running scheduler, or None to start a cluster on this machine.
        worker_count: The size of that local cluster.
    """
    from distributed import Client

    with ExitStack() as stack:
        cluster = stack.enter_context(start_local_cluster(worker_count)) if scheduler is None else scheduler
        try:
            client = stack.enter_context(Client(cluster, set_as_default=False))
        except (OSError, ValueError) as error:
            raise BenchError(
                f"Cannot reach a Dask scheduler at '{scheduler}': {error}. Give the address that `dask scheduler` "
                "prints, or omit --scheduler for a cluster on this machine."
            ) from error
        if not (cluster_size := len(client.nthreads())):
            print_status("The Dask cluster has no workers yet, so the run waits. Set --workers to the expected number.")
        yield (lambda specs: client.map(supervise_worker, specs, pure=False)), cluster_size


@contextmanager
def start_local_cluster(worker_count: int) -> Iterator[LocalCluster]:
    """Yield a cluster that listens on the loopback address only."""
    import dask
    from distributed import LocalCluster

    with (
        # multiprocessing runs the calling script again in each new process, unless its module has this name.
        patch.object(sys.modules["__main__"], "__spec__", ModuleSpec("__main__", None), create=True),
        # Dask would set OMP_NUM_THREADS=1 and other variables in the caller's environment.
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}}),
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health page would claim port 8787
            memory_limit=None,
            silence_logs=logging.ERROR,  # Dask warns about tasks that end with the cluster
            # A terminal sends Ctrl-C to the workers too, and each would print a traceback.
            preload=["import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)"],
        ) as cluster,
    ):
        yield cluster
