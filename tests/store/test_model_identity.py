"""Test which model specs give one table, and which give several."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from workspace import NETWORK_SOURCE

import bench
from bench.models.architectures.classifiers import make_network
from bench.planning.spec_paths import normalize_dataset_spec, normalize_model_spec

CHECKPOINT_PATH = Path(__file__).with_name("commit-5663068") / "digits.safetensors"


def save_state_dict(path, seed):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        torch.save(make_network("lenet-bn", 10, 1, 28).state_dict(), path)


def assert_models(workspace, specs, expected_names):
    """Check that the run's tables, the report and `bench.load` all have exactly these models."""
    result = workspace.invoke_run("natural", models=specs)
    assert result.exit_code == 0, result.output
    assert result.stdout == workspace.invoke_cli("report").stdout and result.stdout.count("###") == len(expected_names)
    assert bench.load().groupby("model", sort=False).size().to_dict() == dict.fromkeys(expected_names, 20)


def test_options_are_part_of_the_name(workspace):
    save_state_dict("net.pt", seed=0)
    specs = "lenet-bn@net.pt:mean=0:std=1,lenet-bn@net.pt:std=0.1:mean=0.5"
    assert_models(workspace, specs, ["net:mean=0:std=1", "net:mean=0.5:std=0.1"])
    assert bench.load(models="net").key.nunique() == 2


def test_a_class_map_is_a_model_option(workspace):
    workspace.write_file("reversed.json", json.dumps({str(label): 9 - label for label in range(10)}))
    workspace.run_sweep("natural")
    workspace.run_sweep("natural", class_map="reversed.json")
    assert list(bench.load().model.unique()) == ["network:tiny", "network:tiny:class-map=reversed.json"]


@pytest.mark.parametrize("edit", [("seed(0)", "seed(1)"), ("ReLU", "GELU")], ids=["weights", "layers"])
def test_factories_with_one_name_are_named_by_path(workspace, edit):
    workspace.write_file("other/network.py", NETWORK_SOURCE.replace(*edit))
    specs = ["network.py:tiny", "other/network.py:tiny"]
    assert_models(workspace, ",".join(specs), specs)


def test_equal_files_are_one_model(workspace):
    for name in "first", "second":
        shutil.copy(CHECKPOINT_PATH, f"{name}.safetensors")
    assert_models(workspace, "first.safetensors,second.safetensors", ["first"])
    assert workspace.run_and_list_computed("natural,bn", models="second.safetensors") == ["bn"]
    assert bench.load(models="first").groupby(["model", "method"]).size().to_dict() == {
        ("second", "natural"): 20,
        ("second", "bn"): 20,
    }


def test_an_overwritten_file_replaces_its_results_under_any_spelling(workspace):
    for seed, path in enumerate(["net.pt", Path("net.pt").absolute()]):
        save_state_dict(path, seed)
        expected = workspace.run_sweep("natural", models=f"lenet-bn@{path}:mean=0:std=1")
    assert bench.load().equals(expected) and bench.load(all_versions=True).weights.nunique() == 2


def test_specs_are_relative_to_the_parent_of_the_store(workspace):
    results_directory = Path("project/results")
    for spec, expected in {
        "./project/net.py:make": "net.py:make",
        "timm:resnet18@project/a@b.pt:std=1:mean=0": "timm:resnet18@a@b.pt:mean=0:std=1",
        "timm:resnet18.a1:autoencoder=project/ae.pt": "timm:resnet18.a1:autoencoder=ae.pt",
    }.items():
        assert normalize_model_spec(spec, None, results_directory) == expected
    assert normalize_dataset_spec("masks:project/a::b/:ignore=3", None, results_directory) == "masks:a::../b:ignore=3"
