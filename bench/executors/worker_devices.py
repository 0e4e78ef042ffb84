"""Validate the executor options, and select the devices of a sweep."""

import os
from dataclasses import dataclass
from importlib.util import find_spec

import torch

from bench.config.sweep_config import SweepConfig
from bench.executors import slurm
from bench.runtime.devices import choose_device, warn_about_precision
from bench.utils.console import format_count, print_status
from bench.utils.errors import BenchError

MAX_WORKERS = 1000  # SLURM's default limit on the size of a job array
_REQUIRED_PACKAGES = {"dask": "distributed", "slurm": "submitit"}


@dataclass(frozen=True)
class SweepDevices:
    """Where a sweep computes."""

    workers: tuple[torch.device, ...]  # distinct and of one type; assigned to the workers round-robin
    local: torch.device  # where this process trains and checks the source models
    is_serial: bool = False  # this process computes the cells itself
    is_remote: bool = False  # the workers may be on other machines, with devices that this machine lacks


def resolve_devices(config: SweepConfig) -> SweepDevices:
    """Validate --device, --executor and the executor's options, and return the devices that they select."""
    _validate_executor(config)
    names = config.device or ["auto"]
    if config.executor == "slurm" or config.scheduler is not None:
        if names == ["auto"]:
            names = ["cuda" if slurm.requests_gpus(config.slurm) else choose_device().type]
        if names not in (["cpu"], ["cuda"], ["mps"]):
            raise BenchError(
                f"A cluster assigns each worker its device, so --device accepts cpu, cuda or mps, but got "
                f"{','.join(names)}. Set the number of workers with --workers."
            )
        device = torch.device(names[0])
        return SweepDevices((device,), device if device.type == "cpu" else choose_device(), is_remote=True)
    devices = tuple(dict.fromkeys(map(choose_device, names)))
    if len({device.type for device in devices}) > 1:
        raise BenchError(f"--device {','.join(names)} mixes device types, whose results differ. Run once per type.")
    if (worker_count := config.workers or len(devices)) < len(devices):
        raise BenchError(f"--workers {worker_count} is too few for {len(devices)} devices. Raise it, or omit it.")
    return SweepDevices(devices, devices[0], is_serial=config.executor == "local" and worker_count == 1)


def warn_about_speed(config: SweepConfig, devices: SweepDevices) -> None:
    """Print a warning if this machine is slow at the requested precision, or if the workers oversubscribe its CPU."""
    if devices.is_remote:
        return
    warn_about_precision(config.precision, devices.local)
    worker_count, thread_count, core_count = config.workers or 1, torch.get_num_threads(), os.cpu_count() or 1
    if devices.local.type == "cpu" and min(worker_count, thread_count) > 1 and worker_count * thread_count > core_count:
        print_status(
            f"{worker_count} workers with {thread_count} threads each, as in a serial run, share "
            f"{format_count(core_count, 'core')}. Set OMP_NUM_THREADS={max(core_count // worker_count, 1)} for speed."
        )


def _validate_executor(config: SweepConfig) -> None:
    executor = config.executor
    if config.scheduler is not None and executor != "dask":
        raise BenchError("--scheduler is the address of a Dask scheduler. Add --executor dask.")
    if config.slurm and executor != "slurm":
        raise BenchError("--slurm sets options of SLURM jobs. Add --executor slurm.")
    if config.workers and config.workers > MAX_WORKERS:
        raise BenchError(f"--workers must be at most {MAX_WORKERS:,}, but got {config.workers:,}.")
    if executor in _REQUIRED_PACKAGES and find_spec(_REQUIRED_PACKAGES[executor]) is None:
        raise BenchError(f"--executor {executor} needs an extra. Install it: pip install 'ttabench[{executor}]'")
    if executor == "slurm":
        slurm.validate_options(config.slurm)
