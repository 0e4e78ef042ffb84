"""The CPU's Winograd convolution and fused BatchNorm against PyTorch's layers in float64."""

from contextlib import contextmanager
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from method_runner import draw_uniform
from torch import nn

from bench.kernels import enable_kernels, run_layers
from bench.kernels.cpu_convolution import WinogradConvolution
from bench.kernels.cpu_routing import is_winograd_faster
from bench.models.architectures.blocks import ResidualBlock, make_basic_block
from bench.models.loaders.dispatch import seed_global_rngs
from bench.utils.fast_paths import ExecutionPath
from bench.utils.torch_internals import count_flops, run_on_intra_op_threads

CHANNELS = st.sampled_from([16, 32, 48, 144])


@pytest.fixture(autouse=True, scope="module")
def small_inputs_use_kernels():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("bench.kernels.cpu_routing.MIN_BATCH_NORM_ELEMENTS", 0)
        monkeypatch.setattr("bench.kernels.simd.MIN_ELEMENTS_PER_THREAD", 1)
        yield


@contextmanager
def use_threads(count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def draw_images(count, channels, height, width, offset=-0.5):
    return (draw_uniform(count, height, width, channels) + offset).movedim(-1, 1).requires_grad_()


def run_with_kernels(network, images):
    with enable_kernels(), ExecutionPath().activate() as path:
        return run_layers(network, images), path.name


def differentiate(output, inputs, order=1):
    loss = (output.square() * draw_uniform(*output.shape, seed=2)).sum()
    gradients = torch.autograd.grad(loss, inputs, create_graph=order > 1)
    return [output, *gradients] if order == 1 else differentiate(gradients[0], inputs)


def assert_all_close(actual_tensors, expected_tensors, tolerance=2e-5):
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (
            actual.shape == expected.shape
            and (actual - expected).double().norm() <= tolerance * expected.double().norm()
        )


def assert_matches_float64(network, images, order=1, tolerance=2e-5):
    exact_network, exact_images = deepcopy(network).double(), images.detach().double().requires_grad_()
    output, path_name = run_with_kernels(network, images)
    assert path_name == "numba"
    assert_all_close(
        [*differentiate(output, [images, *network.parameters()], order), *network.buffers()],
        [
            *differentiate(exact_network(exact_images), [exact_images, *exact_network.parameters()], order),
            *exact_network.buffers(),
        ],
        tolerance,
    )


@settings(max_examples=25, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 5), CHANNELS, st.integers(1, 13), st.integers(1, 13)),
    out_channels=CHANNELS,
    memory_format=st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_convolution_and_its_gradients(shape, out_channels, memory_format):
    weight = (draw_uniform(out_channels, shape[1], 3, 3, seed=1) - 0.5).contiguous(memory_format=memory_format)
    inputs = draw_images(*shape), weight.requires_grad_()
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = differentiate(F.conv2d(*exact_inputs, padding=1), exact_inputs)
    assert_all_close(differentiate(WinogradConvolution.apply(*inputs), inputs), expected)


@settings(max_examples=25, deadline=None)
@given(
    shape=st.tuples(st.integers(2, 4), CHANNELS, st.integers(3, 13), st.integers(3, 13)),
    offset=st.sampled_from([-0.5, 10]),
    is_training=st.booleans(),
    suffix=st.sampled_from(["none", "relu", "shortcut"]),
)
def test_batch_norm_with_its_gradients_and_running_statistics(shape, offset, is_training, suffix):
    channels, norm = shape[1], nn.BatchNorm2d(shape[1])
    for seed, tensor in enumerate([norm.weight, norm.bias, norm.running_mean, norm.running_var]):
        tensor.data.copy_(draw_uniform(channels, seed=seed) + (0.1 if tensor is norm.running_var else -0.3))
    if suffix == "shortcut":
        network = ResidualBlock(channels, channels, 1, nn.BatchNorm2d, bn=norm)
    else:
        network = nn.Sequential(norm, nn.ReLU() if suffix == "relu" else nn.Identity())
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("bench.kernels.has_cpu_kernels", lambda network: True)
        assert_matches_float64(network.train(is_training), draw_images(*shape, offset), tolerance=1e-4)


def create_block(out_channels=16):
    with seed_global_rngs():
        return make_basic_block(16, out_channels, 1, nn.BatchNorm2d)


@pytest.mark.parametrize("is_training", [True, False])
def test_second_derivatives(is_training):
    assert_matches_float64(create_block().train(is_training), draw_images(4, 16, 8, 8), order=2, tolerance=1e-4)


def test_three_threads():
    with use_threads(3):
        assert_matches_float64(create_block(32), draw_images(5, 16, 12, 11))


def test_error_in_another_thread_reaches_the_caller():
    with use_threads(2), pytest.raises(ZeroDivisionError):
        run_on_intra_op_threads(lambda index: 1 / index, 2)


def test_convolution_sees_a_weight_that_changed_without_a_new_version():
    layer, images = nn.Conv2d(16, 16, 3, padding=1), draw_images(4, 16, 8, 8)
    run_with_kernels(layer, images)
    layer.weight.data.neg_()
    assert_matches_float64(layer, images)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"groups": 2}, {"dilation": 2}, {"kernel_size": (3, 1)}, {"out_channels": 24}],
)
def test_other_convolutions_run_in_pytorch(options):
    layer = nn.Conv2d(**{"in_channels": 32, "out_channels": 32, "kernel_size": 3, "padding": 1} | options)
    assert run_with_kernels(layer, draw_images(4, 32, 8, 8))[1] == "plain"


def test_winograd_is_not_chosen_for_few_or_mostly_empty_tiles():
    assert is_winograd_faster((200, 640, 8, 8), 640)
    assert not is_winograd_faster((2, 640, 8, 8), 640) and not is_winograd_faster((200, 64, 2, 2), 64)


def test_wrong_channel_count_raises_pytorchs_error():
    with pytest.raises(RuntimeError, match="expected input"):
        run_with_kernels(nn.Conv2d(32, 16, 3, padding=1), draw_images(4, 16, 8, 8))
    with pytest.raises(RuntimeError, match="should contain 16 elements"):
        run_with_kernels(nn.Sequential(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(32)), draw_images(4, 16, 8, 8))


def test_a_nan_stays_in_its_image():
    images = draw_images(4, 16, 8, 8)
    images.data[1, 2, 0, 0] = torch.nan
    assert run_with_kernels(create_block().eval(), images)[0].isnan().any((1, 2, 3)).tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("layer_name", "kind"), [("bn1", "forward"), ("relu", "forward_pre"), ("bn1", "full_backward")]
)
def test_hooks_receive_tensors(layer_name, kind):
    block, arguments = create_block(), []
    getattr(block.get_submodule(layer_name), f"register_{kind}_hook")(lambda *args: arguments.append(args[-1][0]))
    block.relu.inplace = False
    run_with_kernels(block, draw_images(4, 16, 8, 8))[0].sum().backward()
    assert [type(argument) for argument in arguments] == [torch.Tensor]


def test_operation_count_is_that_of_direct_convolutions():
    with count_flops({}) as get_count:
        run_with_kernels(create_block(), draw_images(4, 16, 8, 8))
    assert get_count() == 2 * (2 * 4 * 8 * 8 * 16 * 16 * 9)
