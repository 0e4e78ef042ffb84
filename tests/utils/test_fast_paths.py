"""A failure of a fast path restarts the cell on plain PyTorch, and an error of the method still fails the cell."""

from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pandas.testing import assert_frame_equal
from safetensors.torch import load_file
from workspace import PLAIN_METHOD_BODY, make_method_source

import bench
from bench import optimizers
from bench.data.catalog import open_dataset
from bench.engine import scheduler
from bench.kernels import cpu_group_norm
from bench.runtime import cuda_graphs
from bench.training.job import TrainingJob
from bench.utils import fast_paths
from bench.utils.fast_paths import ExecutionPath, run_with_fallback
from bench.utils.torch_internals import set_skip_flag

MESSAGE = "restarted on plain PyTorch"
SCORES = ["severity", "sample", "prediction", "confidence"]
IMPORTS = """
from bench.kernels import apply_norm_relu
from bench.optimizers import descend, make_optimizer
from bench.utils.torch_internals import foreach_div_
"""
# Uses every fast path of a CPU, and hides their errors if `catches` is true.
METHOD = """
torch.set_num_threads(1)
norm = torch.nn.GroupNorm(1, 2)
optimizer = make_optimizer("sgd", [*norm.parameters()], 0.1)

@bench.graphed
def step(images):
    features = apply_norm_relu(norm, images.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last))
    descend(optimizer, features.square().mean())
    foreach_div_([norm.bias.data], 2.0)

for images in stream:
    try:
        step(images)
    except BaseException:
        if not catches:
            raise
    yield model(images) * norm.weight.mean() + norm.bias[0] * torch.arange(10)
"""
FAULTS = {
    "numba-forward": (cpu_group_norm, "_forward", "numba"),
    "numba-backward": (cpu_group_norm, "_backward", "numba"),
    "fused-step": (torch, "_fused_sgd_", "fused-optimizer"),
    "foreach": (torch, "_foreach_div_", "foreach"),
}


@pytest.fixture(autouse=True)
def empty_report_history(monkeypatch):
    monkeypatch.setattr(fast_paths, "_reported_paths", set())


def inject_failure(monkeypatch, owner, name, *, first_call=1, error=None):
    """Make a function raise from its call number `first_call` on."""
    original, calls = getattr(owner, name), []

    def fail(*args, **kwargs):
        calls.append(None)
        if len(calls) >= first_call:
            raise error or RuntimeError("injected failure")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, fail)


def run_plain(workspace, monkeypatch, method="mine", **options):
    with monkeypatch.context() as patch:
        patch.setenv("BENCH_FAST_PATHS", "0")
        return workspace.run_sweep(method, results="plain", **options)[SCORES]


def get_execution_paths(workspace):
    return [result.run["execution_path"] for result in workspace.store.read_results()]


def test_the_used_paths_are_recorded(workspace, capsys):
    workspace.write_plugin(IMPORTS, make_method_source("mine", METHOD, parameters="catches=False"))
    workspace.run_sweep("mine,natural")
    assert get_execution_paths(workspace) == ["foreach+fused-optimizer+numba", "plain"]
    assert MESSAGE not in capsys.readouterr().err


@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_gives_the_rows_of_a_plain_run(workspace, fault, catches, monkeypatch, capsys):
    workspace.write_plugin(IMPORTS, make_method_source("mine", METHOD, parameters=f"catches={catches}"))
    owner, name, path_name = FAULTS[fault]
    inject_failure(monkeypatch, owner, name, first_call=2)
    actual = workspace.run_sweep("mine", severities="4,5")[SCORES]
    assert capsys.readouterr().err.count(MESSAGE) == 1 and get_execution_paths(workspace) == ["plain"] * 2
    assert workspace.store.read_results()[0].run["fallback_reason"] == f"{path_name}: RuntimeError: injected failure"
    assert_frame_equal(actual, run_plain(workspace, monkeypatch, severities="4,5"), check_exact=True)


def test_a_kernel_that_returns_nan_causes_a_restart(workspace, monkeypatch):
    workspace.write_plugin(IMPORTS, make_method_source("mine", METHOD, parameters="catches=False"))
    monkeypatch.setattr(torch, "_foreach_div_", lambda tensors, _: tensors[0].fill_(torch.nan))
    assert_frame_equal(workspace.run_sweep("mine")[SCORES], run_plain(workspace, monkeypatch), check_exact=True)


def test_the_methods_own_error_fails_the_cell(workspace, capsys):
    workspace.write_plugin(
        IMPORTS, make_method_source("mine", METHOD + "    raise KeyError('typo')", parameters="catches=False")
    )
    with pytest.raises(bench.CellsFailed, match=r"KeyError: 'typo' \(mine.py, line \d+\)$"):
        workspace.run_sweep("mine")
    assert MESSAGE not in capsys.readouterr().err


def test_a_cell_without_fast_paths_runs_once(workspace):
    workspace.write_plugin(
        make_method_source("mine", "with open('calls', 'a') as log:\n    log.write('x')\nyield 1 / 0")
    )
    with pytest.raises(bench.CellsFailed, match="ZeroDivisionError"):
        workspace.run_sweep("mine")
    assert Path("calls").read_text() == "x"


@pytest.mark.parametrize("state", ["episodic", "online"])
@pytest.mark.parametrize("error", [RuntimeError("injected failure"), MemoryError()])
def test_threads_restart_and_count_each_sample_once(workspace, state, error, monkeypatch):
    catches = not isinstance(error, MemoryError)
    workspace.write_plugin(
        IMPORTS,
        make_method_source("mine", METHOD, decorator_arguments=f"state={state!r}", parameters=f"catches={catches}"),
    )
    monkeypatch.setattr(scheduler, "uses_single_thread", lambda method, model, device: True)
    monkeypatch.setattr(scheduler, "get_usable_core_count", lambda: 2)
    expected, increases = run_plain(workspace, monkeypatch, severities="4,5"), []
    inject_failure(monkeypatch, torch, "_foreach_div_", first_call=3, error=error)
    monkeypatch.setattr("rich.progress.Progress.advance", lambda _, task, amount: increases.append(amount))
    assert_frame_equal(workspace.run_sweep("mine", severities="4,5")[SCORES], expected, check_exact=True)
    assert get_execution_paths(workspace) == ["plain"] * 2 and sum(increases) == 40


def test_a_setup_that_caught_a_failure_is_not_shared(workspace, monkeypatch):
    body = """
    def set_up():
        bias = torch.arange(10.0)
        try:
            foreach_div_([bias], -1.0)
        except RuntimeError:
            pass
        return bias

    bias = stream.once(set_up)
    for images in stream:
        yield model(images) + bias
    """
    workspace.write_plugin(IMPORTS, make_method_source("mine", body))
    workspace.run_sweep("mine", severities="1,2")
    assert get_execution_paths(workspace) == ["foreach"] * 2  # also for the cell that reused the setup
    inject_failure(monkeypatch, torch, "_foreach_div_")
    assert_frame_equal(
        workspace.run_sweep("mine", severities="4,5")[SCORES], run_plain(workspace, monkeypatch, severities="4,5")
    )


def test_training_restarts_and_gives_the_weights_of_a_plain_run(tmp_path, monkeypatch, capsys):
    def train(cache_name):
        monkeypatch.setenv("BENCH_CACHE", str(tmp_path / cache_name))
        dataset, overrides = open_dataset("mnist-demo", Path()), {"epochs": 1, "autoencoder_epochs": 1, "batch_size": 8}
        job = TrainingJob("lenet-bn", "vq", dataset, torch.device("cpu"), limit=24, overrides=overrides)
        assert job.estimate_seconds() > 0
        return load_file(job.run())

    for name in ("_fused_sgd_", "_fused_adam_"):
        inject_failure(monkeypatch, torch, name, first_call=2)
    actual = train("restarted")
    assert capsys.readouterr().err.count(MESSAGE) == 1
    monkeypatch.setenv("BENCH_FAST_PATHS", "0")
    torch.testing.assert_close(actual, train("plain"), rtol=0, atol=0)


def test_the_restarts_of_workers_are_reported_once(workspace, capsys):
    body = "torch._foreach_div_ = int\nforeach_div_([torch.ones(1)], 2.0)\n" + PLAIN_METHOD_BODY
    workspace.write_plugin(IMPORTS, make_method_source("mine", body))
    workspace.run_sweep("mine", severities="4,5", workers=2)
    assert get_execution_paths(workspace) == ["plain"] * 2 and capsys.readouterr().err.count(MESSAGE) == 1


def test_running_out_of_memory_is_left_to_the_method():
    with ExecutionPath().activate() as path, pytest.raises(torch.OutOfMemoryError), path.guard("triton"):
        raise torch.OutOfMemoryError
    assert path.allows_fast_paths and not path.failure


def test_run_with_fallback_raises_an_error_that_recurs(capsys):
    attempts = []

    def fail():
        attempts.append(optimizers.make_optimizer("sgd", [torch.ones(1)], 0.1).defaults["fused"])
        raise KeyError("typo")

    with pytest.raises(KeyError, match="typo"):
        run_with_fallback(fail)
    assert attempts == [True, False] and MESSAGE not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["adam", "sgd"])
def test_a_plain_optimizer_obeys_the_skip_flag(name):
    weight, values = torch.ones(1, requires_grad=True), []
    with ExecutionPath(allows_fast_paths=False).activate():
        optimizer = optimizers.make_optimizer(name, [weight], 0.5)
    for should_skip in (True, False):
        set_skip_flag(optimizer, torch.tensor(should_skip))
        optimizers.descend(optimizer, weight.sum())
        values.append(weight.item())
    assert values == pytest.approx([1, 0.5])


@pytest.mark.parametrize(
    ("fused_step", "expected"),
    [(torch._fused_sgd_, True), (lambda weights, *_, **__: weights[0].sub_(1), False), (None, False)],
    ids=["obeys", "ignores", "raises"],
)
def test_support_for_the_skip_flag_is_probed(fused_step, expected, monkeypatch):
    monkeypatch.setattr(torch, "_fused_sgd_", fused_step)
    assert optimizers.supports_fused_step.__wrapped__("sgd", torch.device("cpu")) == expected


@pytest.mark.parametrize("stage", ["step", "begin", "invalidated", "end"])
def test_a_failed_capture_leaves_nothing_in_capture_mode(stage, monkeypatch):
    """The fake graph changes the states in the order of torch's `CUDAGraph`."""
    state, graph_counts = SimpleNamespace(stream=False, generator=False, pools=set()), Counter()

    class FakeGraph:
        def capture_begin(self, pool="default", **_):
            graph_counts["total"] += 1
            self.pool, self.stage = pool, stage if graph_counts["total"] == 1 else None
            state.generator = True
            state.pools.add(pool)
            if self.stage == "begin":
                raise RuntimeError("first error")
            state.stream = True

        def capture_end(self):
            state.stream = False
            if self.stage in ("invalidated", "end"):
                raise RuntimeError("first error" if self.stage == "end" else "second error")
            state.pools.remove(self.pool)
            state.generator = False

    def step(inputs):
        if stage in ("step", "invalidated"):
            raise RuntimeError("first error")

    fakes = {"CUDAGraph": FakeGraph, "stream": nullcontext, "is_current_stream_capturing": lambda: state.stream}
    fakes |= dict.fromkeys(["graph_pool_handle", "current_stream", "default_stream", "Stream"], int)
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(cuda_graphs, "release_capture_pool", lambda device_index, pool: state.pools.remove(pool))
    monkeypatch.setattr(cuda_graphs, "_aborted_graphs", [])
    with pytest.raises(RuntimeError, match="first error"):
        cuda_graphs._capture_step(step, (torch.ones(1),))
    assert vars(state) == {"stream": False, "generator": False, "pools": set()}


def test_a_failed_capture_restarts_the_cell(workspace, monkeypatch):
    expected = run_plain(workspace, monkeypatch, "bn")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cuda_graphs, "_warm_up_step", lambda step, inputs: (step(*inputs), False))
    inject_failure(monkeypatch, cuda_graphs, "_capture_step")
    assert_frame_equal(workspace.run_sweep("bn")[SCORES], expected, check_exact=True)
    assert workspace.store.read_results()[0].run["fallback_reason"].startswith("cuda-graphs: ")


@pytest.mark.parametrize("kernel_name", ["_forward", "_sum_gradients"])
def test_a_failed_triton_kernel_restarts_the_cell(workspace, kernel_name, monkeypatch):
    batch_norm = pytest.importorskip("bench.kernels.batch_norm")
    workspace.write_file(
        "wide.py", Path("network.py").read_text().replace("1, 4,", "1, 8,").replace("(4)", "(8)").replace("144", "288")
    )
    expected = run_plain(workspace, monkeypatch, "tent", models="wide.py:tiny")
    monkeypatch.setattr("bench.kernels.supports_triton", lambda device: True)
    monkeypatch.setattr(batch_norm, kernel_name, None)
    assert_frame_equal(workspace.run_sweep("tent", models="wide.py:tiny")[SCORES], expected, check_exact=True)
    assert workspace.store.read_results()[0].run["fallback_reason"].startswith("triton: ")
