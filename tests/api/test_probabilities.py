"""A method that yields probabilities fails, and one that yields logits does not."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from workspace import make_method_source

import bench
from bench.engine.logit_checks import LogitChecks
from bench.utils.errors import ContractError


@pytest.mark.parametrize(
    ("expression", "options"),
    [
        ("model(images).softmax(1)", {}),
        ("bench.Prediction(model(images).bfloat16().softmax(1))", {}),
        ("model(images).softmax(1)", {"stream": "episodic", "batch_size": 1}),
        ("model(images).softmax(1) * stream.scored", {"protocol": "multi-pass", "epochs": 2}),
    ],
)
def test_cell_that_yields_probabilities_fails(workspace, expression, options):
    workspace.write_plugin(make_method_source("mine", f"for images in stream:\n    yield {expression}"))
    with pytest.raises(bench.CellsFailed, match="probabilities instead of logits"):
        workspace.run_sweep("mine", **options)


@pytest.mark.parametrize("shape", [(1, 2), (64, 1000), (1, 3, 8, 8)])
def test_probabilities_are_detected_after_batches_of_logits(shape):
    checks, logits = LogitChecks(), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        checks.check_not_probabilities(logits)
    with pytest.raises(ContractError, match="probabilities"):
        for _ in range(40):
            checks.check_not_probabilities(logits.softmax(1))


def test_logits_that_sum_to_one_by_chance_are_accepted():
    # Two classes, with a sum of exactly 1: about a third of the rows are valid probability vectors.
    margins = torch.randn(2000, generator=torch.Generator().manual_seed(0))
    checks, read_counts = LogitChecks(), []

    class CountHostReads(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            read_counts.append(function is torch.Tensor.__bool__)
            return function(*arguments, **keywords or {})

    with CountHostReads():
        for logits in torch.stack([0.5 + margins, 0.5 - margins], 1).split(1):
            checks.check_not_probabilities(logits)
    assert 11 <= sum(read_counts) <= 30
