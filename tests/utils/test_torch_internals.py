"""Each wrapper of a private torch API, with that API present and with it removed."""

from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import BaseTorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from bench.utils import torch_internals
from bench.utils.fast_paths import ExecutionPath


@pytest.fixture(params=["present", "missing"])
def private_api(request, monkeypatch):
    if request.param == "missing":
        monkeypatch.setattr(torch_internals, "_find_private", lambda name: None)
    return request.param


@pytest.mark.parametrize(
    ("name", "operands", "options", "expected"),
    [
        ("foreach_add", ["list"], {}, [[4, 6], [10]]),
        ("foreach_sub", ["list"], {}, [[2, 2], [2]]),
        ("foreach_mul", [torch.tensor(2.0)], {}, [[6, 8], [12]]),
        ("foreach_norm", [], {}, [5, 6]),
        ("foreach_add_", ["list"], {"alpha": -2}, [[1, 0], [-2]]),
        ("foreach_div_", ["list"], {}, [[3, 2], [1.5]]),
        ("foreach_lerp_", ["list", 0.25], {}, [[2.5, 3.5], [5.5]]),
        ("foreach_copy_", ["list"], {}, [[1, 2], [4]]),
    ],
)
def test_foreach_operation(name, operands, options, expected, private_api):
    tensors, others = [torch.tensor([3.0, 4.0]), torch.tensor([6.0])], (torch.tensor([1.0, 2.0]), torch.tensor([4.0]))
    operands = [others if isinstance(operand, str) else operand for operand in operands]
    with ExecutionPath().activate() as path:
        results = getattr(torch_internals, name)(tensors, *operands, **options)
    assert [tensor.tolist() for tensor in (tensors if name.endswith("_") else results)] == expected
    assert path.name == {"present": "foreach", "missing": "plain"}[private_api]


def test_tree_map(private_api):
    Pair = namedtuple("Pair", "first second")
    tree = {"pair": Pair(1, [2, 3]), "tuple": (4,)}
    actual = torch_internals.tree_map(lambda left, right: left + right, tree, tree)
    assert actual == {"pair": (2, [4, 6]), "tuple": (8,)} and actual["pair"].first == 2


def test_tree_map_only(private_api):
    assert torch_internals.tree_map_only(str, str.upper, ("a", [1, None, "b"])) == ("A", [1, None, "B"])


def test_is_batched_tensor(private_api):
    shared, answers = torch.ones(3), []
    torch.vmap(lambda row: answers.extend(map(torch_internals.is_batched_tensor, (row, shared))) or row)(torch.eye(3))
    assert answers == [True, False]


def test_get_active_transforms(monkeypatch):
    transforms = torch_internals.get_active_transforms()
    torch.vmap(lambda row: transforms.extend(torch_internals.get_active_transforms()) or row)(torch.eye(2))
    assert transforms == ["Vmap"]
    monkeypatch.delattr("torch._C._functorch.get_interpreter_stack")
    assert torch_internals.get_active_transforms() == ["Unknown"]


@pytest.mark.parametrize(
    ("name", "create_context", "private_name"),
    [
        ("has_active_transform", forward_ad.dual_level, "torch._C._are_functorch_transforms_active"),
        ("has_function_mode", BaseTorchFunctionMode, "torch._C._len_torch_function_stack"),
        ("has_dispatch_mode", lambda: FlopCounterMode(display=False), "torch._C._len_torch_dispatch_stack"),
        (
            "has_global_hooks",
            lambda: nn.modules.module.register_module_forward_hook(print),
            "torch.nn.modules.module._has_any_global_hook",
        ),
    ],
)
def test_query_is_true_when_active_or_unknown(name, create_context, private_name, monkeypatch):
    query = getattr(torch_internals, name)
    with create_context():
        assert query()
    assert not query()
    monkeypatch.delattr(private_name)
    assert query()


def test_has_hooks():
    layer = nn.ReLU()
    layer.register_forward_pre_hook(print)
    assert torch_internals.has_hooks(layer, "backward", "forward_pre")
    assert not torch_internals.has_hooks(layer, "forward", "backward", "backward_pre")
    del layer._forward_hooks
    assert torch_internals.has_hooks(layer, "forward")


def test_get_parameter_table():
    layer = nn.Linear(1, 1, bias=False)
    torch_internals.get_parameter_table(layer)["weight"] = torch.tensor([[3.0]])
    assert layer(torch.tensor([2.0])).item() == 6


def test_get_global_default_device():
    with torch.device("meta"):
        assert torch_internals.get_global_default_device() is None
    torch.set_default_device("meta")
    try:
        assert torch_internals.get_global_default_device() == torch.device("meta")
    finally:
        torch.set_default_device(None)


def test_skip_flag():
    weight = torch.ones(1)
    weight.grad, optimizer = torch.ones(1), torch.optim.SGD([weight], 0.5, fused=True)
    torch_internals.set_skip_flag(optimizer, torch.tensor(True))
    optimizer.step()
    assert weight.item() == 1
    assert [torch_internals.pop_skip_flag(optimizer) for _ in range(2)] == [True, False]
    optimizer.step()
    assert weight.item() == 0.5


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_supports_onednn_bf16(monkeypatch):
    assert torch_internals.supports_onednn_bf16() == torch.ops.mkldnn._is_mkldnn_bf16_supported()
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)
    assert torch_internals.supports_onednn_bf16()  # so that no warning is printed


def test_release_capture_pool(monkeypatch):
    calls = []
    for name in ("_cuda_endAllocateToPool", "_cuda_releasePool"):
        assert hasattr(torch._C, name) or not torch.backends.cuda.is_built()
        monkeypatch.setattr(torch._C, name, lambda *arguments, name=name: calls.append(name), raising=False)
    torch_internals.release_capture_pool(0, (0, 1))
    monkeypatch.delattr("torch._C._cuda_endAllocateToPool")
    torch_internals.release_capture_pool(0, (0, 1))
    assert calls == ["_cuda_endAllocateToPool", "_cuda_releasePool"]


def test_count_flops(private_api):
    with torch_internals.count_flops({torch.ops.aten.bmm: lambda shape, *_, **__: shape[0]}) as get_count:
        torch.ones(2, 3) @ torch.ones(3, 4)
        torch.bmm(torch.ones(7, 1, 1), torch.ones(7, 1, 1))
    assert get_count() == 2 * 2 * 3 * 4 + 7
