"""`stream.once` shares a setup among cells."""

from pathlib import Path

import pytest
import torch
from pandas.testing import assert_frame_equal
from workspace import PLAIN_METHOD_BODY, make_method_source

import bench
from bench.engine.setup_cache import SetupCache

SCORES = ["sample", "prediction", "confidence"]
COUNTING_METHOD = """
def set_up():
    with open("calls", "a") as log:
        log.write("x")
    return torch.rand(10) * scale

bias = stream.once(set_up)
for images in stream:
    yield model(images) + bias.add_(torch.rand(10))
"""


def assert_last_cell_matches_single_run(run, tmp_path):
    all_rows, expected = run(severities="4,5", results=tmp_path / "both"), run(severities=5, results=tmp_path / "one")
    actual = all_rows[all_rows.severity == 5].reset_index(drop=True)
    assert_frame_equal(actual[SCORES], expected[SCORES], check_exact=True)


@pytest.mark.parametrize(
    ("changes", "calls"),
    [
        ({}, 1),
        ({"stream": "episodic", "limit": 16}, 2),  # one overrides for the probe, whose stream is empty
        ({"seeds": "0,1"}, 2),
        ({"precision": "fp32,bf16"}, 2),
        ({"batch_size": "4,8"}, 2),
        ({"set": {"mine": {"scale": [1, 2]}}}, 2),
    ],
)
def test_a_setup_runs_once_for_cells_that_differ_only_in_their_images(workspace, changes, calls):
    workspace.write_plugin(make_method_source("mine", COUNTING_METHOD, parameters="*, scale: float = 1.0"))
    workspace.run_sweep("mine", severities="3,4,5", **changes)
    assert len(Path("calls").read_text()) == calls


def test_a_later_cell_gets_an_unmodified_copy_and_its_own_random_numbers(workspace, tmp_path):
    workspace.write_plugin(make_method_source("mine", COUNTING_METHOD, parameters="*, scale: float = 1.0"))
    assert_last_cell_matches_single_run(lambda **options: workspace.run_sweep("mine", **options), tmp_path)


@pytest.mark.parametrize("method", ["eata", "santa", "rmt", "tesla-s"])
def test_a_built_in_method_returns_all_of_its_setup(method, minimally_trained_models, tmp_path):
    options = {"methods": method, "corruptions": "gaussian_noise", "limit": 60, "batch_size": 20, "device": "cpu"}
    assert_last_cell_matches_single_run(lambda **overrides: bench.run(**options, **overrides), tmp_path)


def test_a_cost_count_on_another_device_evicts_nothing():
    setups, calls = SetupCache(), []
    for device in [torch.device("cpu"), torch.device("cpu:1")] * 2:
        setups.get_or_compute("variant", "settings", 0, device, 0, lambda: calls.append(1))
    assert len(calls) == 2


def test_test_images_cannot_reach_another_cell(workspace):
    workspace.write_plugin(
        make_method_source("mine", "for images in stream:\n    yield stream.once(lambda: model(images).detach())")
    )
    with pytest.raises(bench.BenchError, match="before `for images in stream:`"):
        workspace.run_sweep("mine")


def test_bench_check_finds_a_change_that_is_not_returned(workspace):
    body = "stream.once(lambda: model.network[-1].bias.data.add_(torch.arange(10)))\n" + PLAIN_METHOD_BODY
    workspace.write_plugin(make_method_source("mine", body))
    result = workspace.invoke_cli("check", "mine", "--plugin", "mine.py", "--models", "network.py:tiny")
    assert result.exit_code and "a `stream.once` function modifies" in result.stdout


def test_a_setup_keeps_the_callers_grad_mode_and_follows_the_seed(workspace):
    body = """
    with torch.no_grad():
        bias = stream.once(lambda: model(torch.rand(1, 1, 28, 28)))
    for images in stream:
        yield bias.expand(len(images), -1)
    """
    workspace.write_plugin(make_method_source("mine", body))
    assert workspace.run_sweep("mine", seeds="0,1").confidence.nunique() == 2


@pytest.mark.parametrize("optimizer", ["sgd", "nesterov"])
def test_rmts_projection_head_joins_after_the_warm_up(optimizer, minimally_trained_models, tmp_path):
    options = {"corruptions": "gaussian_noise", "severities": 5, "limit": 40, "batch_size": 20, "device": "cpu"}
    assert len(bench.run(methods="rmt", set={"rmt": {"optimizer": optimizer}}, results=tmp_path, **options)) == 40
