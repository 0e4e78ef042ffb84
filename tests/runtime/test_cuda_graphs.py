"""Graphed steps give the same results when they are replayed. No GPU is needed.

A tape imitates a CUDA graph: it repeats the recorded operations on the recorded memory, and runs none of the step's
Python code. While a cell runs, tensors report that they are on a GPU, so that the code takes its CUDA branches.
"""

import inspect
from collections import Counter
from functools import partial

import pytest
import torch
from pandas.testing import assert_frame_equal
from support import CLASSIFICATION_METHODS, VIT_METHODS
from tiny_vits import DIGIT_VIT_SPEC, FAST_VIT_SETTINGS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import bench
from bench.engine import scheduler
from bench.plugins import find_method, load_plugins
from bench.runtime import cuda_graphs
from bench.store.store import Store

aten = torch.ops.aten
# These operators read a value or a size back from the device.
SYNCHRONIZING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten._unique2, aten.bincount, aten.equal}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
BATCH_SIZE = 16
# A warm-up, a capture, two replays and a shorter last batch. Methods with a memory bank update less often.
DEFAULT_IMAGE_COUNT = 4 * BATCH_SIZE + 4
SMALL_VALUES = {"steps": 2, "copies": 2, "views": 2, "source_images": 200}
IMAGE_COUNTS = {"note": 260, "rotta": 100}


class Tape(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.operations, self.synchronizations, self.counts, self.is_first_replay = [], [], counts, True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        outputs, operator = operation(*args, **kwargs or {}), operation.overloadpacket
        has_mask = operator in INDEXING and any(index is not None and index.dtype == torch.bool for index in args[1])
        is_upload = operator is aten.lift_fresh and args[0].dim()
        if operator in SYNCHRONIZING or has_mask or is_upload:
            self.synchronizations.append(str(operator))
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags or operation.namespace == "profiler"):
            self.operations.append((operation, *inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)))
        return outputs

    @torch.no_grad()
    def replay(self):
        if self.is_first_replay:  # unlike a CUDA capture, the recording has already run the operations
            self.is_first_replay = False
            return
        self.counts["replays"] += 1
        for operation, args, kwargs, outputs in self.operations:
            for output, new_output in zip(tree_leaves(outputs), tree_leaves(operation(*args, **kwargs)), strict=True):
                if isinstance(output, torch.Tensor) and output.data_ptr() != new_output.data_ptr():
                    output.copy_(new_output)


def run_as_on_cuda(run_group, *arguments):
    initialize_adam = torch.optim.Adam.__init__

    def initialize_cpu_adam(*args, **kwargs):
        initialize_adam(*args, **kwargs | {"capturable": False})

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        patch.setattr("bench.engine.frozen_outputs.MAX_CACHE_BYTES", 0)  # only a CPU shares outputs
        patch.setattr(torch.optim.Adam, "__init__", initialize_cpu_adam)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
        return run_group(*arguments)


@pytest.fixture
def compare_replay(minimally_trained_models, tmp_path, monkeypatch):
    """A function that runs a method with and without replay, compares the rows, and returns the replay count."""
    counts = Counter()

    def warm_up_step(step, inputs):
        with Tape(counts) as tape:
            outputs = step(*inputs)
        assert tape.synchronizations == []
        return outputs, False

    def capture_step(step, inputs):
        static_inputs = [tensor.clone() for tensor in inputs]
        with Tape(counts) as tape:
            outputs = step(*static_inputs)
        return cuda_graphs.CapturedStep(tape, static_inputs, outputs)

    def compare(method, **options):
        load_plugins(())
        names = inspect.signature(find_method(method).adapt).parameters.keys() & SMALL_VALUES.keys()
        hyperparameters = {f"{method}.{name}": SMALL_VALUES[name] for name in names}
        defaults = {"corruptions": "gaussian_noise", "severities": 3, "device": "cpu", "batch_size": BATCH_SIZE}
        options = defaults | {"methods": method, "set": hyperparameters} | options
        actual = bench.run(results=tmp_path / "replayed", **options)
        # A restart on plain PyTorch would make the rows equal too.
        assert [result.run.get("fallback_reason") for result in Store(tmp_path / "replayed").read_results()] == [None]
        monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 0)
        monkeypatch.setattr(cuda_graphs, "MAX_WARMUP_CALLS", 0)
        expected = bench.run(results=tmp_path / "eager", **options)
        assert_frame_equal(actual.drop(columns="key"), expected.drop(columns="key"), check_exact=True)
        return counts["replays"]

    for name in ("_run_in_threads", "_run_interleaved"):
        monkeypatch.setattr(scheduler, name, partial(run_as_on_cuda, getattr(scheduler, name)))
    monkeypatch.setattr("bench.engine.source_data.MAX_STATISTICS_IMAGES", SMALL_VALUES["source_images"])
    monkeypatch.setattr(cuda_graphs, "_warm_up_step", warm_up_step)
    monkeypatch.setattr(cuda_graphs, "_capture_step", capture_step)
    return compare


@pytest.mark.parametrize("method", CLASSIFICATION_METHODS)
def test_one_pass(method, compare_replay):
    replay_count = compare_replay(method, limit=IMAGE_COUNTS.get(method, DEFAULT_IMAGE_COUNT))
    assert (replay_count > 0) == (method != "ttac")  # its step factorizes matrices


@pytest.mark.parametrize("method", VIT_METHODS)
def test_vit(method, compare_replay):
    settings = {method: FAST_VIT_SETTINGS[method]}
    assert compare_replay(method, models=DIGIT_VIT_SPEC, set=settings, limit=DEFAULT_IMAGE_COUNT) > 0


@pytest.mark.parametrize("method", ["shot", "adacontrast", "ttt++", "tesla"])
def test_multi_pass(method, compare_replay):
    assert compare_replay(method, limit=3 * BATCH_SIZE, protocol="multi-pass", epochs=2) > 0


@pytest.mark.parametrize("method", ["tent", "pl", "cotta", "opttta", "tesla"])
def test_segmentation(method, compare_replay):
    assert compare_replay(method, datasets="mnist-masks", limit=16, batch_size=4) > 0


@pytest.mark.parametrize("method", ["mta", "onzeta", "batclip", "watt", "mint"])
def test_clip_method_without_prompt_tuning(method, compare_replay, tiny_clip):
    options = {"set": {"watt": {"steps": 1, "rounds": 1}}} if method == "watt" else {}
    assert compare_replay(method, models=tiny_clip, limit=13, batch_size=3, **options) > 0


def test_rebinding_state_instead_of_updating_it_is_detected(compare_replay):
    @bench.method("rebinding")
    def adapt(model, stream):
        total = torch.zeros(10)

        @bench.graphed
        def step(images):
            nonlocal total
            total = total + model(images).mean(0).detach()
            return model(images) - total

        yield from map(step, stream)

    with pytest.raises(AssertionError, match="are different"):
        compare_replay("rebinding", limit=DEFAULT_IMAGE_COUNT)
