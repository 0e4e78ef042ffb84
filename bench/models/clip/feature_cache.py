"""A bounded disk cache of the features of frozen towers, which processes share without a lock."""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from bench.runtime.devices import describe_hardware, synchronize
from bench.utils.errors import BenchError
from bench.utils.fast_paths import get_execution_path
from bench.utils.files import get_cache_directory, hash_json, write_file

LIMIT_VARIABLE, DEFAULT_LIMIT_GB = "BENCH_FEATURE_CACHE_GB", 20
# The leading hexadecimal digits of a key select a shard. Each has an equal share of the limit, so a write lists one.
SHARD_DIGITS = 2


class CachedFeatures(NamedTuple):
    """Features on the CPU. `saved_seconds` is the time that they took to compute if they were read, and otherwise 0."""

    features: Tensor
    saved_seconds: float


def get_cache_limit() -> float:
    """Return the maximum size of the cache in bytes."""
    raw_value = os.environ.get(LIMIT_VARIABLE) or DEFAULT_LIMIT_GB
    with suppress(ValueError):
        if 0 <= (limit := float(raw_value)) < math.inf:
            return limit * 1e9
    raise BenchError(f"{LIMIT_VARIABLE} is '{raw_value}'. Set it to a number of gigabytes, or to 0 to cache nothing.")


def get_or_compute_features(description: Any, device: torch.device, compute: Callable[[], Tensor]) -> CachedFeatures:
    """Return the result of `compute()`, which runs only if it is not cached.

    Args:
        description: A JSON value that identifies the weights, the code and the input of `compute`.
        device: The device that `compute` uses. With the thread count and the torch version, it determines the rounding.
        compute: Returns the features.
    """
    if not (shard_limit := get_cache_limit() / 16**SHARD_DIGITS):
        return CachedFeatures(compute().cpu(), 0)
    backends = attrgetter("cuda.matmul", "cudnn.conv", "mkldnn.matmul")(torch.backends)
    precisions = [backend.fp32_precision.replace("none", "ieee") for backend in backends]  # "none" is an unset "ieee"
    key = hash_json([description, [describe_hardware(device), torch.__version__, precisions]])
    path = get_cache_directory() / "features" / key[:SHARD_DIGITS] / f"{key}.safetensors"
    with suppress(OSError, SafetensorError, KeyError):  # The file is missing, evicted or damaged.
        entry = load(path.read_bytes())
        path.touch()
        return CachedFeatures(entry["features"], entry["seconds"].item())
    synchronize(device)
    start_time = time.perf_counter()
    features = compute().cpu().contiguous()
    content = save({"features": features, "seconds": torch.tensor(time.perf_counter() - start_time)})
    get_execution_path().raise_on_failure()
    if len(content) <= shard_limit:
        _evict_files(path.parent, shard_limit - len(content))
        write_file(path, content)
    return CachedFeatures(features, 0)


def _evict_files(directory: Path, max_bytes: float) -> None:
    """Delete the least recently used entries of `directory` until the others have at most `max_bytes`."""
    entries = []
    for path in directory.glob("*.safetensors"):
        with suppress(FileNotFoundError):  # Another process has evicted it.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(entries, reverse=True):
        if (max_bytes := max_bytes - size) < 0:
            path.unlink(missing_ok=True)
