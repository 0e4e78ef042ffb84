"""These tests generate their own weights and must not open a network connection."""

import os
import socket
import sys
from pathlib import Path

import pytest
import torch

from bench.data.base import Preprocess
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.architectures.classifiers import make_network
from bench.models.loaders import robustbench_package
from bench.models.loaders.robustbench import BUILTIN_MODELS, CLASS_COUNTS
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

AUGMIX_WRN = "Hendrycks2020AugMix_WRN"


@pytest.fixture(autouse=True)
def blocked_network(monkeypatch, tmp_path):
    def fail_on_connection(*_, **__):
        pytest.fail("a test tried to use the network")

    monkeypatch.setattr(socket, "getaddrinfo", fail_on_connection)
    monkeypatch.setattr(socket.socket, "connect", fail_on_connection)
    monkeypatch.setenv("BENCH_DATA", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "robustbench", None)


@pytest.fixture
def package(monkeypatch):
    """The real robustbench package, with its downloader disabled."""
    if directory := os.environ.get("BENCH_TEST_ROBUSTBENCH"):
        monkeypatch.setattr(sys, "path", [*sys.path, directory])
    elif not robustbench_package.is_package_installed():
        pytest.skip("install robustbench, or set BENCH_TEST_ROBUSTBENCH to a directory that contains it")
    package = robustbench_package._import_package()
    monkeypatch.setattr(package.utils, "download_gdrive_new", lambda *_: pytest.fail("unexpected download"))
    return package


def get_zoo_entry(package, dataset, name):
    enums = package.model_zoo.enums
    return package.model_zoo.model_dicts[enums.BenchmarkDataset(dataset)][enums.ThreatModel.corruptions][name]


def save_zoo_checkpoint(state_dict, directory, dataset, name):
    path = Path(directory, dataset, "corruptions", f"{name}.pt")
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"state_dict": {f"module.{key}": tensor for key, tensor in state_dict.items()}}, path)
    return path


@pytest.mark.parametrize(("dataset", "name"), [key for key, builtin in BUILTIN_MODELS.items() if builtin.drive_id])
@torch.no_grad()
def test_builtin_models_match_the_package_logits(dataset, name, package, make_metadata, images, monkeypatch):
    entry = get_zoo_entry(package, dataset, name)
    assert entry["gdrive_id"] == BUILTIN_MODELS[dataset, name].drive_id
    reference = entry["model"]()
    state_dict = getattr(reference, "model", reference).state_dict()
    save_zoo_checkpoint(
        {key: state_dict[key].half() for key in state_dict if key not in ("mu", "sigma")}, "models", dataset, name
    )
    expected = package.load_model(name, "models", dataset, "corruptions")(images[:1])
    monkeypatch.setitem(sys.modules, "robustbench", None)
    classes = get_wordnet_ids() if dataset == "imagenet" else CLASS_COUNTS[dataset]
    source = load_source_model(f"robustbench:{name}", make_metadata(classes, family=dataset))
    torch.testing.assert_close(source.model(images[:1]), expected, rtol=1e-4, atol=1e-4)
    assert source.clean_accuracy == BUILTIN_MODELS[dataset, name].clean_accuracy


def test_other_models_load_through_the_package(package, make_metadata, images):
    reference = get_zoo_entry(package, "cifar100", AUGMIX_WRN)["model"]().eval()
    save_zoo_checkpoint(reference.state_dict(), "custom_models", "cifar100", AUGMIX_WRN)
    source = load_source_model(f"robustbench:{AUGMIX_WRN}:dir=custom_models", make_metadata(100, family="cifar100"))
    double_images = images.double()  # In fp32, each memory format rounds these large logits differently.
    torch.testing.assert_close(source.model.double()(double_images), reference.double()(double_images).float())
    assert (source.model.head_name, source.model.preprocess) == ("fc", Preprocess(32))
    with pytest.raises(BenchError, match=f"Did you mean '{AUGMIX_WRN}'"):
        load_source_model("robustbench:Hendrycks2020AugMix_WRM", make_metadata(100, family="cifar100"))


def test_imagenet_transforms_are_converted(package):
    transforms = {name: pipeline.transforms for name, pipeline in package.data.PREPROCESSINGS.items()}
    assert robustbench_package._convert_transforms(transforms["BicubicRes256Crop224"]) == (
        Preprocess(224, 0.875, "bicubic"),
        "",
    )
    preprocess, note = robustbench_package._convert_transforms(transforms["Crop288"])
    assert (preprocess.size, "unlike in RobustBench" in note) == (288, True)


def test_failed_download_is_discarded(package, make_metadata, monkeypatch, tmp_path, capsys):
    def list_downloads():
        return [path.name for path in (tmp_path / "data/models/cifar10/corruptions").iterdir()]

    spec, metadata = f"robustbench:{AUGMIX_WRN}", make_metadata(family="cifar10")
    monkeypatch.setattr(package.utils, "download_gdrive_new", lambda _, path: path.write_text("<html>Quota"))
    with pytest.raises(BenchError, match=f"manually.*{BUILTIN_MODELS['cifar10', AUGMIX_WRN].drive_id}"):
        load_source_model(spec, metadata)
    assert list_downloads() == []
    state_dict = make_network("wrn40-2", 10, 3, 32).state_dict()
    monkeypatch.setattr(package.utils, "download_gdrive_new", lambda _, path: print(torch.save(state_dict, path)))
    assert torch.equal(load_source_model(spec, metadata).model.head.weight, state_dict["fc.weight"])
    assert list_downloads() == [f"{AUGMIX_WRN}.pt"]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("directory", ["data/models", "models", "ckpt"])
def test_default_directories_load_by_name_and_by_path_without_the_package(directory, missing_package, make_metadata):
    path = save_zoo_checkpoint(make_network("wrn40-2", 10, 3, 32).state_dict(), directory, "cifar10", AUGMIX_WRN)
    named_source, path_source = (
        load_source_model(spec, make_metadata(family="cifar10")) for spec in (f"robustbench:{AUGMIX_WRN}", str(path))
    )
    assert (named_source.name, named_source.weights, named_source.code) == (
        path_source.name,
        path_source.weights,
        path_source.code,
    )
    assert (path_source.clean_accuracy, path_source.model.mean.item(), path_source.model.std.item()) == (
        95.08,
        0.5,
        0.5,
    )
    with pytest.raises(BenchError, match="trained on cifar10, not on toy"):
        load_source_model(str(path), make_metadata(family="mnist"))
    assert load_source_model(str(path), make_metadata(family="folder")).clean_accuracy is None


def test_normalization_in_the_state_dict_is_applied(missing_package, make_metadata):
    normalization = {"mu": torch.full((1, 3, 1, 1), 0.25), "sigma": torch.full((1, 3, 1, 1), 0.75)}
    torch.save(make_network("wrn10-1", 10, 3, 32).state_dict() | normalization, "model.pt")
    model = load_source_model("model.pt", make_metadata()).model
    assert (model.mean.flatten().tolist(), model.std.flatten().tolist()) == ([0.25] * 3, [0.75] * 3)


@pytest.mark.parametrize(
    ("spec", "family", "message"),
    [
        ("robustbench:Standard", "cifar10", r"Standard\.pt\. Save https://drive"),
        ("robustbench:Other", "cifar10", "(?s)needs the robustbench package.*Standard"),
        ("robustbench:Standard", "folder", "dataset=imagenet"),
        ("robustbench:Standard:threat=L7", "cifar10", "Unknown threat model"),
    ],
)
def test_unavailable_models_are_rejected(spec, family, message, missing_package, make_metadata):
    with pytest.raises(BenchError, match=message):
        load_source_model(spec, make_metadata(family=family))
