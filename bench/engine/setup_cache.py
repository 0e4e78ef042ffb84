"""Cache a method's setup on the source domain for all the cells that would compute the same result."""

from collections.abc import Callable, Hashable
from copy import deepcopy
from threading import RLock
from typing import Any

import torch

from bench.runtime.devices import synchronize
from bench.runtime.global_state import fork_rng
from bench.utils.fast_paths import get_execution_path


class SetupCache:
    """The results of `Stream.once` for the latest method configuration.

    Earlier ones are evicted: a sweep runs configurations in sequence, and a result may hold whole networks.
    """

    def __init__(self) -> None:
        self._method_config: Any = None
        self._entries: dict[Hashable, tuple[Any, set[str]]] = {}  # the result, and the fast paths that computed it
        self._lock = RLock()

    def get_or_compute(
        self,
        method_config: Any,
        settings: Hashable,
        seed: int,
        device: torch.device,
        call_index: int,
        compute: Callable[[], Any],
    ) -> Any:
        """Return a copy of the result of `compute()`, which runs only if the other arguments are new.

        Args:
            method_config: The method, the model and the hyperparameters. A different value empties the cache.
            settings: Everything else that the setup can read from its stream.
            seed: The cell's seed.
            device: The device that holds the result.
            call_index: The number of the method's earlier calls of `Stream.once`.
            compute: The setup.
        """
        path = get_execution_path()
        # A restart on plain PyTorch must not reuse what a faulty fast path computed.
        key = settings, seed, device, call_index, path.allows_fast_paths
        with self._lock:
            path.raise_on_failure()
            if method_config != self._method_config:
                self._method_config, self._entries = method_config, {}
            if key not in self._entries:
                # The setup must not consume the cell's random numbers, or the first cell would differ from the others.
                with fork_rng(seed ^ (call_index + 1) << 24, device):
                    result = deepcopy(compute())
                path.raise_on_failure()  # even if the setup caught the error
                synchronize(device)  # other CUDA streams read the result
                self._entries[key] = result, path.used_paths.copy()
            result, used_paths = self._entries[key]
            path.used_paths |= used_paths
            return deepcopy(result)
