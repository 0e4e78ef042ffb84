"""Confine a generator's grad mode, autocast, backend flags and random state, which would leak across a `yield`."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.utils.torch_internals import get_global_default_device

_UNREADABLE = object()


class _Accessor(NamedTuple):
    get: Callable[[], Any]
    set: Callable[[Any], Any]


def _access_attribute(owner: Any, name: str) -> _Accessor:
    return _Accessor(partial(getattr, owner, name), partial(setattr, owner, name))


@cache
def _list_flags(device_type: str) -> tuple[_Accessor, ...]:
    backends = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    fp32_backends = backends, cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.matmul, mkldnn.conv  # type: ignore[attr-defined]
    return (
        _Accessor(torch.is_grad_enabled, torch.set_grad_enabled),
        _Accessor(partial(torch.is_autocast_enabled, device_type), partial(torch.set_autocast_enabled, device_type)),
        _Accessor(partial(torch.get_autocast_dtype, device_type), partial(torch.set_autocast_dtype, device_type)),
        _Accessor(torch.get_default_dtype, torch.set_default_dtype),
        _Accessor(get_global_default_device, torch.set_default_device),
        _Accessor(torch.get_num_threads, torch.set_num_threads),
        _Accessor(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
        _Accessor(torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        *(_access_attribute(cudnn, name) for name in ("enabled", "benchmark", "deterministic")),
        _access_attribute(mkldnn, "enabled"),
        # The legacy TF32 flags come first, because setting them also sets the newer ones.
        _Accessor(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
        _access_attribute(cudnn, "allow_tf32"),
        *(_access_attribute(backend, "fp32_precision") for backend in fp32_backends),
    )


@cache
def _list_generators(device: torch.device) -> tuple[_Accessor, ...]:
    host_generators = (
        _Accessor(random.getstate, random.setstate),
        _Accessor(np.random.get_state, np.random.set_state),
        _Accessor(torch.get_rng_state, torch.set_rng_state),
    )
    if device.type == "cpu":
        return host_generators
    module = torch.get_device_module(device)
    device_generator = _Accessor(partial(module.get_rng_state, device), partial(module.set_rng_state, device=device))
    return *host_generators, device_generator


def _seed_generators(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def fork_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the global generators of the host and of `device` with `seed`, and restore their states on exit."""
    states = [(generator, generator.get()) for generator in _list_generators(device)]
    _seed_generators(seed, device)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set(state)


def _read_flag(flag: _Accessor) -> Any:
    try:
        return flag.get()
    except RuntimeError:  # a legacy TF32 flag, after a newer one was set
        return _UNREADABLE


class _Snapshot:
    """The values of all global flags and the states of all global generators."""

    def __init__(self, device: torch.device) -> None:
        self._flags = [(flag, _read_flag(flag)) for flag in _list_flags(device.type)]
        self._generators = [(generator, generator.get()) for generator in _list_generators(device)]

    def restore(self) -> None:
        for flag, value in self._flags:
            if value is not _UNREADABLE and _read_flag(flag) != value:
                flag.set(value)
        for generator, state in self._generators:
            generator.set(state)


class GlobalStateGuard:
    """A private copy of the global state. It starts with gradients on, no autocast and full fp32 matrix products.

    Args:
        seed: The initial seed of every global generator.
        device: The device whose autocast flags and generator are included.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        self._is_inference_mode = False
        self._snapshot = _Snapshot(device)
        with self.activate():
            torch.set_grad_enabled(True)
            torch.set_autocast_enabled(device.type, False)
            torch.set_default_dtype(torch.float32)
            torch.set_float32_matmul_precision("highest")
            _seed_generators(seed, device)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Switch to the private state. On exit, save its changes and restore the caller's state."""
        caller_snapshot = _Snapshot(self._device)
        try:
            with torch.inference_mode(self._is_inference_mode):
                self._snapshot.restore()
                try:
                    yield
                finally:
                    self._is_inference_mode = torch.is_inference_mode_enabled()
                    self._snapshot = _Snapshot(self._device)
        finally:
            caller_snapshot.restore()
