"""Select and configure a device, and copy data to it."""

import ctypes
import os
import platform
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from bench.utils.console import print_status
from bench.utils.errors import BenchError, make_unknown_name_error
from bench.utils.torch_internals import supports_onednn_bf16

# CUDA reads this when it initializes. With its default of 8, most concurrent cells would be serialized.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def choose_device(name: str | None = None) -> torch.device:
    """Return the device called `name`. For None or "auto", prefer CUDA, then MPS, then the CPU."""
    available_names = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if torch.cuda.is_available():
        available_names += [*(f"cuda:{index}" for index in range(torch.cuda.device_count())), "cuda"]
    if name in (None, "auto"):
        name = available_names[-1]
    if name in available_names:
        return torch.device("cuda:0" if name == "cuda" else str(name))
    if str(name).partition(":")[0] in ("cuda", "mps"):
        raise BenchError(
            f"This machine has no device '{name}'. Use --device with one of: {', '.join(available_names)}."
        )
    raise make_unknown_name_error("device", str(name), available_names)


def upload_array(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without blocking the host."""
    tensor = torch.from_numpy(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device, copy=True)


def synchronize(device: torch.device) -> None:
    """Wait until `device` has finished all queued work."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def describe_hardware(device: torch.device) -> str:
    """Return the description of `device` that is stored with each cell."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"Apple GPU ({platform.machine()})"
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def lacks_bf16(device: torch.device) -> bool:
    """Return whether `device` is a CPU on which oneDNN rejects bf16, which leaves it to PyTorch's slow loops."""
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and not supports_onednn_bf16()


def warn_about_precision(precisions: Collection[str], device: torch.device) -> None:
    """Print a warning if `precisions` includes bf16 and `device` is a CPU without bf16 instructions."""
    if "bf16" in precisions and lacks_bf16(device):
        print_status(
            "This CPU lacks bf16 instructions, so bf16 is many times slower than fp32. Use --precision fp32 for speed."
        )


def configure_device(device: torch.device) -> None:
    """Configure this process for computing on `device`."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif _GLIBC:
        # By default, glibc returns each large tensor's pages to the system, and the next step faults them in again.
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            _GLIBC.mallopt(option, 1 << 30)
        _GLIBC.mallopt(_M_TOP_PAD, 1 << 26)  # other threads keep their heaps only if this is at least one heap's size


def release_host_memory() -> None:
    """Return to the system the freed pages that `configure_device` makes the allocator keep."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
