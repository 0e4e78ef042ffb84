"""The checkpoints in the package."""

import shutil
from pathlib import Path

import pytest
import torch

from bench.data.catalog import open_dataset
from bench.models.loaders.checkpoint import read_description
from bench.models.shipped import WEIGHTS_DIRECTORY, find_shipped_checkpoints
from bench.training.job import TrainingJob

SHIPPED_PATHS = find_shipped_checkpoints("cifar10", "resnet26")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))


def make_job(architecture, recipe, dataset_name):
    return TrainingJob(architecture, recipe, open_dataset(dataset_name, Path()), torch.device("cpu"))


def test_checkpoints_are_small_and_state_their_recipe_and_accuracy():
    assert sum(path.stat().st_size for path in WEIGHTS_DIRECTORY.rglob("*.safetensors")) < 15e6
    assert SHIPPED_PATHS.keys() == {"natural", "jt", "ttcp++"}
    for recipe, path in SHIPPED_PATHS.items():
        description = read_description(path)
        assert (description["architecture"], description["recipe"]) == ("resnet26", recipe)
        assert description["training"]["settings"]["epochs"] > 0 and description["clean_accuracy"] > 85


def test_checkpoint_serves_only_its_architecture_and_source_domain():
    assert make_job("resnet26", "jt", "cifar10-c").find_checkpoint() == SHIPPED_PATHS["jt"]
    assert make_job("resnet26", "jt", "cifar100").find_checkpoint() is None
    assert make_job("resnet26-bn", "jt", "cifar10").find_checkpoint() is None
    assert make_job("resnet26", "jt-rotated", "cifar10").find_checkpoint() is None


def test_trained_model_takes_precedence():
    job = make_job("resnet26", "jt", "cifar10")
    job.cached_path.parent.mkdir(parents=True)
    shutil.copy(SHIPPED_PATHS["jt"], job.cached_path)
    assert job.find_checkpoint() == job.cached_path


def test_paper_preset_needs_no_training(workspace, real_data, monkeypatch):
    monkeypatch.setattr("bench.planning.plan.train_models", lambda *_: pytest.fail("the sweep trains a model"))
    monkeypatch.setattr("bench.models.accuracy_check.SAMPLE_SIZES", (32,))
    flags = "--preset ttcp-paper:table10 --datasets cifar10 --methods natural,jt,ssdn,ttcp++ --limit 2 --device cpu"
    result = workspace.invoke_cli("run", *flags.split(), "--data-dir", str(real_data))
    assert dict(workspace.get_statuses()) == {"natural": "ok", "jt": "ok", "ssdn": "n/a", "ttcp++": "ok"}
    assert "bench train --model resnet26 --recipe ssdn --dataset cifar10" in result.stdout
