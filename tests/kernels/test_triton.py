"""The Triton kernels against PyTorch's layers: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from method_runner import build_small_model, draw_uniform, run_method
from torch.func import vmap

from bench.kernels import enable_kernels
from bench.models.architectures.blocks import make_bottleneck

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytest.importorskip("triton", reason="Triton comes with PyTorch's builds for NVIDIA GPUs")

from bench.kernels.deferred_norm import can_defer_norms, materialize_tensors  # noqa: E402
from bench.kernels.routing import KernelRouter  # noqa: E402

# On a GPU, fp32 convolutions multiply in TF32, as cuDNN's do.
TOLERANCE = {torch.float32: 3e-3 if DEVICE == "cuda" else 1e-5, torch.bfloat16: 2e-2}
DTYPES = list(TOLERANCE)[: 2 if DEVICE == "cuda" else 1]  # the interpreter has no bf16


def assert_matches_pytorch(layer, shapes, dtype, in_dims=0):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype).double() for shape in shapes]

    def apply_layer(*tensors):
        return materialize_tensors(layer(*tensors))

    mapped_layer = apply_layer if in_dims is None else vmap(apply_layer, in_dims)

    def differentiate(tensors):
        output = mapped_layer(*[tensor.requires_grad_() for tensor in tensors])
        output_grad = torch.randn(output.shape, generator=generator.manual_seed(1)).to(output)
        return output, *torch.autograd.grad(output, tensors, output_grad)

    with KernelRouter(defer_norms=True), torch.autocast(DEVICE, torch.bfloat16, dtype == torch.bfloat16):
        actual = differentiate([tensor.to(DEVICE, torch.float32) for tensor in inputs])
    nodes = [actual[0].grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent]
    assert {"ConvolutionBackward", "GroupNormBackward", "BatchNormBackward"} & {node.name() for node in nodes}
    for actual_tensor, expected in zip(actual, differentiate(inputs), strict=True):
        assert (actual_tensor.cpu() - expected).norm() / expected.norm() < TOLERANCE[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel_size", "stride", "padding", "images", "size"),
    [
        (3, 16, 3, 1, 1, 2, (9, 8)),
        (16, 32, 3, 2, 1, 3, (8, 7)),
        (80, 70, 1, 2, 0, 1, (5, 5)),
        (1, 6, 5, 1, 2, 2, (10, 8)),
        (1, 6, 2, 1, 1, 2, (34, 32)),  # enough pixels for two spans of the weight gradient
    ],
)
def test_convolution(inputs, outputs, kernel_size, stride, padding, images, size, dtype):
    def layer(x, weight, bias):
        return F.conv2d(x, weight, bias, (stride, stride), (padding, padding), (1, 1), 1)

    assert_matches_pytorch(
        layer, [(2, images, inputs, *size), (2, outputs, inputs, kernel_size, kernel_size), (2, outputs)], dtype
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize(("channels", "groups", "size"), [(16, 8, (13, 12)), (64, 8, (8, 8)), (32, 32, (3, 3))])
@pytest.mark.parametrize("in_dims", [0, (0, None, None), None])
def test_group_norm(channels, groups, size, relu, in_dims, dtype):
    def layer(x, weight, bias):
        normalized = F.group_norm(x, groups, weight, bias)
        return F.relu(normalized) if relu else normalized

    weights = (2, channels) if in_dims == 0 else (channels,)
    assert_matches_pytorch(
        layer, [(*([] if in_dims is None else [2]), 3, channels, *size), weights, weights], dtype, in_dims
    )


def test_relu_sees_a_change_made_in_place():
    def layer(x, weight, bias):
        normalized = F.group_norm(x, 8, weight, bias)
        normalized += x
        return F.relu(normalized)

    assert_matches_pytorch(layer, [(3, 16, 4, 4), (16,), (16,)], torch.float32, None)


def to_channels_last(images):
    return images.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize("shape", [(5, 24, 21, 20), (3, 256, 5, 5)])
def test_batch_norm(shape, has_shortcut, relu, training, dtype):
    def layer(x, weight, bias, shortcut=None):
        mean, variance = torch.linspace(-1, 1, shape[1]).to(weight), torch.linspace(0.5, 2, shape[1]).to(weight)
        compute_dtype = dtype if x.dtype == torch.float32 else x.dtype
        values = F.batch_norm(to_channels_last(x).to(compute_dtype), mean, variance, weight, bias, training)
        if has_shortcut:
            values += to_channels_last(shortcut).to(compute_dtype)
        return F.relu(values, inplace=True) if relu else values

    assert_matches_pytorch(layer, [shape, shape[1:2], shape[1:2], *[shape] * has_shortcut], dtype, None)


@pytest.mark.parametrize("defer_norms", [False, True])
def test_a_block_gives_pytorchs_output_and_running_moments(defer_norms):
    torch.manual_seed(0)
    expected_block, images = (
        make_bottleneck(16, 32, 2, torch.nn.BatchNorm2d),
        to_channels_last(torch.randn(4, 16, 6, 6) + 30),
    )
    block = deepcopy(expected_block).to(DEVICE)
    with KernelRouter(defer_norms=defer_norms), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        output = block(images.to(DEVICE))
    assert (output.grad_fn.name() == "BatchNormBackward") == defer_norms
    torch.testing.assert_close(output.cpu(), expected_block(images), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(block.cpu().state_dict(), expected_block.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("capability", "shared_kib"), [(86, 99), (90, 227)])  # the smallest since Ampere; H100
def test_every_kernel_compiles_and_fits_shared_memory(capability, shared_kib, cache):
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability)]
    # Triton compiles a kernel again when its source, its arguments or the compiler change.
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache.mkdir("triton"))}
    process = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr
    names, sizes = zip(*map(str.split, process.stdout.splitlines()), strict=True)
    assert len(set(names)) == 9  # five for BatchNorm, and two each for convolution and GroupNorm
    assert max(map(int, sizes)) <= shared_kib * 1024


def test_second_derivatives_are_refused():
    layer = torch.nn.BatchNorm2d(8, device=DEVICE)
    with KernelRouter(defer_norms=False):
        output = layer(to_channels_last(torch.randn(2, 8, 3, 3, device=DEVICE)))
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(output.sum(), layer.weight, create_graph=True)


def test_a_hook_or_a_third_party_layer_receives_real_tensors():
    class ThirdPartyLayer(torch.nn.Identity):
        pass

    block = make_bottleneck(16, 32, 2, torch.nn.BatchNorm2d)
    assert can_defer_norms(block)
    assert not can_defer_norms(torch.nn.Sequential(block, ThirdPartyLayer()))
    block.bn1.register_forward_hook(lambda *_: None)
    assert not can_defer_norms(block)


@pytest.mark.skipif(DEVICE == "cuda", reason="test_gpu.py covers whole methods there")
@pytest.mark.parametrize(
    ("method", "architecture", "parameters"),
    [
        ("natural", "wrn10-1", {}),  # BatchNorm with running statistics
        ("tent", "wrn10-1", {}),  # BatchNorm with batch statistics, and its gradients
        ("bn", "wrn10-1", {"prior": 2}),  # an outer mode that receives the normalizations
        ("memo", "wrn10-1", {"copies": 2, "test_share": 0.5}),  # BatchNorm under vmap
        ("ttt", "wrn10-1-gn", {"steps": 1, "copies": 2, "lr": 0.1}),  # per-image convolution and GroupNorm
    ],
)
def test_a_method_predicts_the_same_through_the_kernels(method, architecture, parameters, monkeypatch):
    model, images, queried_devices = build_small_model(architecture, image_size=8), draw_uniform(4, 3, 8, 8), []
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)  # for the branches that a GPU takes
    expected = run_method(method, model, images, 2, **parameters)
    monkeypatch.setattr("bench.kernels.supports_triton", lambda device: queried_devices.append(device) or True)
    with enable_kernels():
        actual = run_method(method, model, images, 2, **parameters)
    assert queried_devices
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=1e-3)
