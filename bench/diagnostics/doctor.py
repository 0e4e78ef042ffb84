"""`bench doctor`: describe the environment, and compare each fast path with plain PyTorch on one device."""

import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.engine.resource_monitor import get_versions
from bench.hashing.inputs import get_library_version
from bench.kernels import apply_norm_relu, enable_kernels, run_layers, supports_triton
from bench.kernels.deferred_norm import materialize_tensors
from bench.models.architectures.blocks import ResidualBlock
from bench.optimizers import OptimizerName, descend, make_optimizer, set_lr
from bench.runtime.cuda_graphs import graphed
from bench.runtime.devices import configure_device, describe_hardware, lacks_bf16
from bench.runtime.global_state import GlobalStateGuard
from bench.runtime.thread_pool import use_single_thread
from bench.utils.fast_paths import (
    CUDA_GRAPHS,
    FOREACH,
    FUSED_OPTIMIZER,
    NUMBA,
    TRITON,
    ExecutionPath,
    get_execution_path,
    summarize_error,
)
from bench.utils.torch_internals import foreach_add_, foreach_lerp_, foreach_norm, set_skip_flag

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Relative L2 errors. bf16 has 8 significant bits, and TF32, in which CUDA multiplies fp32 convolutions, has 11.
TOLERANCES = {"fp32": 1e-4, "bf16": 3e-2}
TF32_TOLERANCE = 4e-3


@dataclass(frozen=True)
class Check:
    """A computation to run with the fast path `path_name` and without it. `skip_reason` is empty if it can run."""

    path_name: str
    title: str
    compute: Callable[[torch.device], Sequence[Tensor]]
    tolerance: float = TOLERANCES["fp32"]
    skip_reason: str = ""


@dataclass(frozen=True)
class CheckOutcome:
    """The status of a check, with the measured error or the reason for the status in `detail`."""

    check: Check
    status: Literal["ok", "skipped", "MISMATCH", "ERROR"]
    detail: str


def describe_environment(device: torch.device) -> dict[str, str]:
    """Return the versions of the libraries, a description of `device`, and its support for each precision."""
    description = dict(get_versions())
    description |= {package: get_library_version(package) or "not installed" for package in ("triton", "numba")}
    description |= {"platform": platform.platform(), "device": f"{device}: {describe_hardware(device)}"}
    has_bf16 = not lacks_bf16(device)
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        description["cuda"] = (
            f"{torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}, "
            f"compute capability {properties.major}.{properties.minor}, {properties.total_memory / 2**30:.0f} GiB"
        )
    for precision, dtype in DTYPES.items():
        try:
            with _autocast(device, dtype):
                F.conv2d(torch.ones(1, 1, 3, 3, device=device), torch.ones(1, 1, 3, 3, device=device)).item()
        except Exception as error:
            description[precision] = f"not supported ({summarize_error(error)})"
        else:
            description[precision] = "supported" if has_bf16 or precision == "fp32" else "emulated, and much slower"
    return description


def list_checks(device: torch.device) -> list[Check]:
    """Return the checks of all fast paths, including those that do not apply to `device`."""
    needs_cpu = "" if device.type == "cpu" else "CPU only"
    needs_cuda = "" if device.type == "cuda" else "CUDA only"
    needs_triton = "" if supports_triton(device) else needs_cuda or "needs Ampere or later, Triton and a C compiler"
    checks = [Check(FUSED_OPTIMIZER, name, partial(_run_optimizer, name)) for name in get_args(OptimizerName)]
    checks.append(Check(FOREACH, "add, lerp and norm", _run_foreach))
    for title, run_layer in (
        ("Winograd convolution", partial(_run_cpu_layer, lambda: nn.Conv2d(32, 48, 3, padding=1), False)),
        ("BatchNorm + ReLU, train mode", partial(_run_cpu_layer, _make_batch_norm_block, True)),
        ("BatchNorm + ReLU, eval mode", partial(_run_cpu_layer, _make_batch_norm_block, False)),
    ):
        checks.append(Check(NUMBA, f"{title}, fp32", run_layer, skip_reason=needs_cpu))
    for path_name, title, run_kernel, fp32_tolerance, skip_reason in (
        (NUMBA, "GroupNorm + ReLU", _run_cpu_group_norm, TOLERANCES["fp32"], needs_cpu),
        (TRITON, "BatchNorm, train mode", partial(_run_batch_norm, True), TOLERANCES["fp32"], needs_triton),
        (TRITON, "BatchNorm, eval mode", partial(_run_batch_norm, False), TOLERANCES["fp32"], needs_triton),
        (TRITON, "per-image GroupNorm", _run_group_norm, TOLERANCES["fp32"], needs_triton),
        (TRITON, "per-image convolution", _run_convolution, TF32_TOLERANCE, needs_triton),
    ):
        for precision, tolerance in (TOLERANCES | {"fp32": fp32_tolerance}).items():
            compute = partial(run_kernel, DTYPES[precision])
            checks.append(Check(path_name, f"{title}, {precision}", compute, tolerance, skip_reason))
    return [
        *checks,
        Check(CUDA_GRAPHS, "replay of a training step", _run_graphed_steps, skip_reason=needs_cuda),
        Check(CUDA_GRAPHS, "recovery from a failed capture", _run_after_failed_capture, skip_reason=needs_cuda),
    ]


def run_checks(device: torch.device) -> Iterator[CheckOutcome]:
    """Run every check on `device`, and yield each outcome as soon as it is known."""
    configure_device(device)
    for check in list_checks(device):
        try:
            outcome = _run_check(check, device)
        except Exception as error:
            outcome = CheckOutcome(check, "ERROR", summarize_error(error))
        yield outcome


def _run_check(check: Check, device: torch.device) -> CheckOutcome:
    if check.skip_reason:
        return CheckOutcome(check, "skipped", check.skip_reason)

    def compute_on(path: ExecutionPath) -> list[Tensor]:
        with GlobalStateGuard(0, device).activate(), path.activate():
            return [tensor.detach().cpu().double() for tensor in check.compute(device)]

    fast_path = ExecutionPath(allows_fast_paths=True)
    expected_tensors, actual_tensors = compute_on(ExecutionPath(allows_fast_paths=False)), compute_on(fast_path)
    if check.path_name not in fast_path.used_paths:
        return CheckOutcome(check, "skipped", f"not available with torch {torch.__version__}; plain PyTorch runs")
    pairs = zip(actual_tensors, expected_tensors, strict=True)
    error = torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max().item()
    status: Any = "ok" if error <= check.tolerance else "MISMATCH"  # NaN is a mismatch
    return CheckOutcome(check, status, f"relative error {error:.1e}, tolerance {check.tolerance:.0e}")


def _autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype, cache_enabled=False)


def _draw_tensors(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def _differentiate(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Return `output` and the gradients of a quadratic loss, which stay small where rounding flips a ReLU."""
    loss = (output.float().square() * torch.rand(output.shape).to(output.device)).sum()
    return [output, *torch.autograd.grad(loss, inputs)]


def _run_optimizer(name: OptimizerName, device: torch.device) -> list[Tensor]:
    weights = _draw_tensors(device, (64, 3), (5,))
    optimizer = make_optimizer(name, weights, lr=0.1, weight_decay=0.01)
    for should_skip in (True, False, False, True, False):
        set_skip_flag(optimizer, torch.tensor(should_skip, device=device))
        descend(optimizer, torch.stack([weight.square().sum() for weight in weights]).sum())
    return weights


@torch.no_grad()
def _run_foreach(device: torch.device) -> list[Tensor]:
    tensors, others = (_draw_tensors(device, (64, 3), (5,)) for _ in range(2))
    foreach_add_(tensors, others, alpha=-0.5)
    foreach_lerp_(tensors, others, 0.25)
    return [*tensors, *foreach_norm(tensors)]


def _run_cpu_group_norm(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    norm, (images,) = nn.GroupNorm(8, 32), _draw_tensors(device, (4, 32, 12, 12))
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    with use_single_thread(), enable_kernels():
        output = apply_norm_relu(norm, images.to(dtype, memory_format=torch.channels_last))
    return _differentiate(output, [images, *norm.parameters()])


def _make_batch_norm_block() -> nn.Module:
    return ResidualBlock(32, 32, 1, nn.BatchNorm2d, conv=nn.Conv2d(32, 32, 1, bias=False), bn=nn.BatchNorm2d(32))


def _run_cpu_layer(make_layer: Callable[[], nn.Module], is_training: bool, device: torch.device) -> list[Tensor]:
    layer, (images,) = make_layer().train(is_training), _draw_tensors(device, (16, 32, 18, 15))
    with enable_kernels():
        output = run_layers(layer, images.contiguous(memory_format=torch.channels_last))
    return _differentiate(output, [images, *layer.parameters()])


def _run_routed(layer: Callable[..., Tensor], inputs: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Differentiate `layer(*inputs)`, with the Triton kernels if the execution path allows them."""
    from bench.kernels.routing import KernelRouter  # imports Triton

    router = KernelRouter(defer_norms=True) if get_execution_path().allows_fast_paths else nullcontext()
    with router, _autocast(inputs[0].device, dtype):
        output = layer(*inputs)
    return _differentiate(output, inputs)


def _run_batch_norm(is_training: bool, dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    mean, variance = torch.randn(32).to(device), (torch.rand(32) + 0.5).to(device)

    def apply_layer(images: Tensor, shortcut: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        images, shortcut = (tensor.to(dtype, memory_format=torch.channels_last) for tensor in (images, shortcut))
        return F.relu(F.batch_norm(images, mean, variance, weight, bias, is_training) + shortcut)

    inputs = _draw_tensors(device, (4, 32, 9, 9), (4, 32, 9, 9), (32,), (32,))
    return [*_run_routed(apply_layer, inputs, dtype), mean, variance]


def _run_group_norm(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    def apply_layer(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return materialize_tensors(F.relu(F.group_norm(images, 8, weight, bias)))

    return _run_routed(torch.vmap(apply_layer), _draw_tensors(device, (2, 3, 32, 8, 8), (2, 32), (2, 32)), dtype)


def _run_convolution(dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    def apply_layer(images: Tensor, weight: Tensor) -> Tensor:
        return F.conv2d(images, weight, None, (1, 1), (1, 1), (1, 1), 1)

    return _run_routed(torch.vmap(apply_layer), _draw_tensors(device, (2, 2, 16, 6, 6), (2, 32, 16, 3, 3)), dtype)


def _run_graphed_steps(device: torch.device) -> list[Tensor]:
    network = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4)).to(device)
    optimizer, outputs = make_optimizer("sgd", network.parameters(), lr=0.1), []

    @graphed
    def step(inputs: Tensor) -> Tensor:
        output = network(inputs)
        descend(optimizer, output.square().mean())
        return output

    for step_index in range(6):
        set_lr(optimizer, 0.1 / (step_index + 1))
        outputs.append(step(torch.randn(8, 16).to(device)))
    return [*outputs, *network.parameters()]


def _run_after_failed_capture(device: torch.device) -> list[Tensor]:
    """Invalidate a capture, and then use the generator, the allocator and a new graph."""

    @graphed
    def step(inputs: Tensor) -> Tensor:
        return inputs * inputs.sum().item() if torch.cuda.is_current_stream_capturing() else inputs + 1

    with suppress(RuntimeError), ExecutionPath(get_execution_path().allows_fast_paths).activate():
        for _ in range(2):
            step(torch.ones(4, device=device))
    torch.cuda.empty_cache()
    return [torch.rand(8, device=device), *_run_graphed_steps(device)]
