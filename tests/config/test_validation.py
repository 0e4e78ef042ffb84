"""Test that invalid options and inapplicable cells are reported before a sweep computes anything."""

from pathlib import Path

import pytest
from workspace import make_method_source

import bench


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"methods": "natural,tnet"}, "Did you mean 'tent'"),
        ({"methods": "TeSLA"}, "Did you mean 'tesla'"),
        ({"methods": ""}, "--methods is empty"),
        ({"set": "tent.lrr=1"}, "Did you mean 'lr'"),
        ({"set": "tnet.lr=1"}, "Did you mean 'tent'"),
        ({"set": "tent.lr=-1"}, "at least 0"),
        ({"set": "lr=1"}, "METHOD.PARAMETER=VALUE"),
        ({"set": "tent.lr="}, "METHOD.PARAMETER=VALUE"),
        ({"datasets": "mnist-dmeo"}, "Did you mean 'mnist-demo'"),
        ({"models": "resnet62"}, "Did you mean 'resnet"),
        ({"models": "network.py:tiyn"}, "Did you mean 'tiny'"),
        ({"corruptions": "gausian_noise"}, "Did you mean 'gaussian_noise'"),
        ({"preset": "dmeo"}, "Did you mean 'demo'"),
        ({"order": "shufled"}, "Did you mean 'shuffled'"),
        ({"precision": "fp16"}, "Choose from: fp32, bf16"),
        ({"device": "cuda:99"}, "no device 'cuda:99'"),
        ({"seed": 1}, "Did you mean 'seeds'"),
        ({"seeds": "3-1"}, "ascending ranges"),
        ({"seeds": "0-9999", "severities": "1-5", "batch_size": "1-5"}, "Split it into runs"),
        ({"severities": 0}, "(?i)severit"),
        ({"severities": 6}, "(?i)severit"),
        ({"limit": 0}, "at least 1"),
        ({"limit": "4,8"}, "--limit accepts one value, but got 2"),
        ({"executor": "local,dask"}, "--executor accepts one value"),
        ({"limit": 5000}, "5,?000"),
        ({"batch_size": 1.5}, "non-negative integers"),
        ({"plugin": "absent.py"}, "no file .*absent.py"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(workspace, overrides, message):
    with pytest.raises(bench.BenchError, match=message):
        bench.run(**workspace.build_options("tent") | overrides)
    assert not Path("results").exists()


def test_inapplicable_cells_are_printed_first_and_are_not_failures(workspace):
    workspace.write_plugin(
        make_method_source("verbose", "print('started', file=sys.stderr)\nyield from map(model, stream)"),
        make_method_source("pairs", "yield 1 / 0", decorator_arguments="min_batch_size=2"),
    )
    result = workspace.invoke_run("verbose,ttt,pairs", batch_size=1)
    plan, _ = result.stderr.split("started")
    assert "3 cells on cpu: 1 to run, 0 cached, 2 n/a." in plan
    assert "needs a rotation head" in plan and "needs batches of at least 2 images" in plan
    assert result.exit_code == 0 and "n/a" in result.stdout
    assert workspace.get_statuses() == [("verbose", "ok"), ("ttt", "n/a"), ("pairs", "n/a")]


def test_an_incompatible_default_model_prints_a_hint(workspace):
    workspace.write_plugin(make_method_source("mine", decorator_arguments="needs=['rotation']"))
    assert "Choose another with --models" in workspace.invoke_run("mine", models=None).stderr


def test_a_run_returns_only_the_requested_cells(workspace):
    workspace.run_sweep("bn", seeds=7)
    rows = workspace.run_sweep("natural,tent,natural", corruptions="clean,shot_noise", severities="2-3,3", seeds=[0, 1])
    cells = rows.groupby(["method", "corruption", "severity", "seed"]).size()
    shifts = ("clean", 0), ("shot_noise", 2), ("shot_noise", 3)
    expected = [(method, *shift, seed) for method in ("natural", "tent") for shift in shifts for seed in (0, 1)]
    assert cells.to_dict() == dict.fromkeys(expected, 20)


def test_natural_ignores_batch_size_and_train_mode(workspace):
    rows = workspace.run_sweep("natural", batch_size="1,7,64", limit=70)  # the factory leaves its network in train mode
    first, *others = (group.confidence.tolist() for _, group in rows.groupby("batch_size"))
    assert others == [pytest.approx(first, abs=1e-5)] * 2


def test_a_preset_gives_the_rows_of_its_flags_and_flags_override_it(workspace):
    preset = """
        methods = ["bn", "tent"]
        batch-size = 5
        seeds = "1-2"
        [set]
        tent.lr = [0.1, 0.2]
    """
    rows = workspace.run_sweep(None, preset=workspace.write_file("mine.toml", preset), batch_size=None, seeds=3)
    assert rows.equals(workspace.run_sweep("bn,tent", batch_size=5, seeds=3, set="tent.lr=0.1,0.2", results="flags"))


@pytest.mark.parametrize("lacks_bf16", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_bf16_without_cpu_support_prints_a_warning(workspace, monkeypatch, precision, lacks_bf16):
    monkeypatch.setattr("bench.runtime.devices.lacks_bf16", lambda _: lacks_bf16)
    train_arguments = "train", "--dataset", "mnist-demo", "--limit", "64", "--epochs", "1", "--out", "model.safetensors"
    trained = workspace.invoke_cli(*train_arguments, "--device", "cpu", "--precision", precision)
    for result in (workspace.invoke_run("natural", precision=precision), trained):
        assert (result.exit_code, "slower than fp32" in result.stderr) == (0, lacks_bf16 and precision == "bf16")
