"""Test that a dry run downloads nothing, lists the downloads, and says why cells are recomputed."""

import socket
from pathlib import Path

import pytest
from workspace import NETWORK_SOURCE, make_method_source


@pytest.fixture
def dry_run(workspace, monkeypatch):
    """A function that returns the messages of a successful dry run, with empty caches and no network access."""

    def reject_connection(*arguments, **keywords):
        pytest.fail(f"a dry run used the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    monkeypatch.delenv("BENCH_OFFLINE")
    monkeypatch.setenv("TORCH_HOME", "torch-cache")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "hub-cache")

    def run(methods, **options):
        arguments = workspace.build_options(methods, data_dir="data", **options).items()
        result = workspace.invoke_cli(
            "run", "--dry-run", *(f"--{name.replace('_', '-')}={value}" for name, value in arguments)
        )
        assert result.exit_code == 0, result.output
        assert not [path for name in ("data", "torch-cache", "hub-cache") for path in Path(name).rglob("*.*")]
        return result.stderr

    return run


def get_downloads(messages):
    return [line for line in messages.splitlines() if line.startswith("  download ")]


def test_missing_datasets_are_listed_and_the_others_are_planned(dry_run):
    messages = dry_run("natural", datasets="cifar10-c,cifar100,mnist-demo", models="resnet20")
    training, corrupted, other_dataset = get_downloads(messages)
    assert "CIFAR-10-C.tar (about 2.9 GB) into data" in corrupted
    assert "cifar-10-" in training and "cifar-100-" in other_dataset and " MB)" in other_dataset
    assert "natural on mnist-demo, resnet20: 1 cell" in messages and not Path("results").exists()


def test_missing_weights_are_listed_with_the_missing_data(dry_run):
    messages = dry_run(
        "natural", datasets="cifar10-c", models="timm:resnet18.tv_in1k,robustbench:Hendrycks2020AugMix_WRN"
    )
    timm_weights, robustbench_weights, data = get_downloads(messages)
    assert "timm/resnet18.tv_in1k (about 46.8 MB)" in timm_weights
    assert "drive.google.com" in robustbench_weights and "(about 9" in robustbench_weights and "CIFAR-10-C" in data


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("torch.hub.load_state_dict_from_url('file:///weights.pt')", "file:///weights.pt (size unknown)"),
        ("__import__('huggingface_hub').hf_hub_download('user/model', 'weights.pt')", "files of remote.py:make"),
    ],
    ids=["torch.hub", "huggingface_hub"],
)
def test_a_factory_downloads_nothing(workspace, dry_run, call, expected):
    workspace.write_file("remote.py", f"import torch\ndef make():\n    return {call}\n")
    (download,) = get_downloads(dry_run("natural", models="remote.py:make"))
    assert expected in download


def test_the_plan_says_why_cells_are_recomputed(workspace, dry_run):
    workspace.write_plugin(make_method_source("mine"))
    workspace.run_sweep("natural,mine")
    assert "to recompute" not in dry_run("natural,mine,bn", seeds="0,1")
    workspace.write_plugin(make_method_source("mine", "yield from map(model, stream)"))
    workspace.store.read_results()[0].path.write_bytes(b"")
    messages = dry_run("natural,mine")
    assert "to recompute: 1 cell of mine on mnist-demo, network:tiny: the method's code changed\n" in messages
    assert "to recompute: 1 cell of natural on mnist-demo, network:tiny: the stored file is damaged\n" in messages
    workspace.write_file("network.py", NETWORK_SOURCE.replace("seed(0)", "seed(1)"))
    assert "the method's code changed, the model's weights changed" in dry_run("mine")
