"""The CPU's fused GroupNorm and ReLU against PyTorch's layers."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from method_runner import build_small_model, draw_uniform, run_method
from torch import nn

from bench.kernels import apply_norm_relu, enable_kernels
from bench.runtime.thread_pool import use_single_thread

FUSED_NODE_NAME = "GroupNormReLUBackward"
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 4e-3}  # bf16 keeps 8 bits


def create_layer_and_images(groups=4, size=2, shape=(3, 5, 4), offset=0, dtype=torch.float32):
    norm, (count, height, width) = nn.GroupNorm(groups, groups * size), shape
    norm.load_state_dict(
        {"weight": 2 * draw_uniform(groups * size, seed=1) - 0.5, "bias": draw_uniform(groups * size) - 0.5}
    )
    images = (4 * draw_uniform(count, height, width, groups * size) + offset).to(dtype)
    return norm, images.movedim(-1, 1).requires_grad_()


def apply_fused(norm, images):
    with use_single_thread(), enable_kernels():
        return apply_norm_relu(norm, images)


@given(
    groups=st.sampled_from([1, 3, 8, 32]),
    size=st.integers(1, 9),
    shape=st.tuples(st.integers(1, 3), st.integers(2, 17), st.integers(3, 16)),
    offset=st.sampled_from([-2, 30]),
    dtype=st.sampled_from(list(TOLERANCE)),
)
def test_output_and_gradients(groups, size, shape, offset, dtype):
    norm, images = create_layer_and_images(groups, size, shape, offset, dtype)
    exact_norm, exact_images = deepcopy(norm).double(), images.detach().double().requires_grad_()
    actual, exact = apply_fused(norm, images), exact_norm(exact_images).relu()
    assert actual.grad_fn.name() == FUSED_NODE_NAME and actual.dtype == dtype
    gradient = draw_uniform(*images.shape, seed=2).to(dtype)
    actual_tensors = actual, *torch.autograd.grad(actual, [images, *norm.parameters()], gradient)
    expected_tensors = exact, *torch.autograd.grad(exact, [exact_images, *exact_norm.parameters()], gradient.double())
    for actual_tensor, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert (actual_tensor - expected).norm() <= TOLERANCE[dtype] * expected.norm()


@pytest.mark.parametrize("dtype", list(TOLERANCE))
def test_a_nan_spreads_over_its_group_alone(dtype):
    norm, images = create_layer_and_images(dtype=dtype)
    images.data[1, 2, 0, 0] = torch.nan
    assert torch.equal(apply_fused(norm, images).isnan(), norm(images.float()).isnan())


def test_second_derivatives():
    norm, images = create_layer_and_images()

    def compute_curvature(output):
        (gradient,) = torch.autograd.grad(output.square().sum(), images, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), norm.weight)

    torch.testing.assert_close(
        compute_curvature(apply_fused(norm, images)), compute_curvature(norm(images).relu()), rtol=1e-4, atol=1e-4
    )


def test_a_hook_keeps_the_output_from_before_the_relu():
    (norm, images), hook_outputs = create_layer_and_images(), []
    norm.register_forward_hook(lambda layer, inputs, output: hook_outputs.append(output))
    assert apply_fused(norm, images).min() == 0 > hook_outputs[0].min()


def test_an_identity_in_place_of_the_norm_does_not_modify_its_input():
    images = draw_uniform(2, 4, 3, 3) - 0.5
    assert apply_fused(nn.Identity(), images).min() == 0 > images.min()


@pytest.mark.parametrize("method", ["ttt", "ttt-online", "tent"])
def test_a_method_predicts_the_same(method, monkeypatch):
    model, streams = build_small_model("resnet26"), draw_uniform(9, 2, 3, 16, 16)
    parameters = {"lr": 0.01} | ({} if method == "tent" else {"steps": 2, "copies": 4})

    def predict_streams():
        return torch.stack([run_method(method, model, images, 1, **parameters).logits for images in streams])

    with use_single_thread():
        actual = predict_streams()
        monkeypatch.setattr("bench.kernels.can_use_numba", lambda *_: False)
        monkeypatch.setattr("bench.kernels.has_cpu_kernels", lambda *_: False)
        expected = predict_streams()
    assert not torch.equal(actual, expected)
    # The median stream, because rounding flips a ReLU on one image in ten, even between PyTorch's own layouts.
    assert (actual - expected).abs().amax((1, 2)).median() < 1e-5
