"""Compare the TeSLA paper's baselines with their authors' code, on the same weights and images.

docs/tesla-paper.md describes how the expected values were produced.
"""

from itertools import cycle
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import compute_logits

from bench.data.catalog import open_dataset
from bench.models.architectures.classifiers import make_projection_head
from bench.models.loaders.checkpoint import save_checkpoint
from bench.models.source import load_source_model
from bench.transforms.strong_views import make_strong_view

RECORD_BYTES = 1 + 3 * 32 * 32
SOURCE_IMAGES_PER_FILE = 256


class Case(NamedTuple):
    method: str
    image_count: int
    batch_size: int
    epochs: int | None = None
    hyperparameters: dict | None = None


RUNNING_STATISTICS = {"score": "teacher-running"}
CASES = {
    "shot, multi-pass": Case("shot", 384, 64, 4),
    "pl": Case("pl", 640, 64, None, {"optimizer": "sgd", "lr": 1e-2}),
    "cotta": Case("cotta", 192, 64, None, {"momentum": 0.9, "restore": 0, "views": 1}),
    "adacontrast": Case("adacontrast", 1280, 128),
    "adacontrast, multi-pass": Case("adacontrast", 384, 128, 3),
    "ttac": Case("ttac", 512, 256, None, {"lr": 1e-2}),
    "ttac, no store": Case("ttac", 768, 256, None, {"store": 0, "lr_without_store": 1e-2}),
    "ttac, multi-pass": Case("ttac", 384, 128, 3, {"lr": 1e-3}),
    "ttt++, multi-pass": Case("ttt++", 192, 64, 5, {"lr": 1e-3, "queue": 192}),
    "tesla-s": Case("tesla-s", 512, 128, None, RUNNING_STATISTICS),
    "tesla-s, multi-pass": Case("tesla-s", 384, 128, 4, RUNNING_STATISTICS | {"momentum": 0.9}),
}


@pytest.fixture(scope="module")
def data_directory(oracle_data, checkpoints, tmp_path_factory):
    """The reference stream, 1,280 training images, and ResNet-20 with a seeded projection head."""
    data_directory = tmp_path_factory.mktemp("baselines")
    (data_directory / "CIFAR-10-C").symlink_to(oracle_data / "CIFAR-10-C")
    (data_directory / "cifar-10-batches-bin").mkdir()
    for file in (oracle_data / "cifar-10-batches-bin").glob("*.bin"):
        np.fromfile(file, np.uint8, SOURCE_IMAGES_PER_FILE * RECORD_BYTES).tofile(
            data_directory / "cifar-10-batches-bin" / file.name
        )
    metadata = open_dataset("cifar10", data_directory).metadata
    model = load_source_model(str(checkpoints / "cifar10-resnet20.safetensors"), metadata).model
    model.projection, generator = make_projection_head(model.network), np.random.RandomState(0)
    for weight in model.projection.parameters():
        weight.data = torch.from_numpy(generator.uniform(-1 / 8, 1 / 8, weight.shape)).float()
    checkpoint_fields = {"architecture": "resnet20", "recipe": "contrastive", "training": {}, "clean_accuracy": None}
    save_checkpoint(data_directory / "model.safetensors", model, metadata=metadata, **checkpoint_fields)
    return data_directory


def compute_scored_logits(case, data_directory):
    protocol_options = {"protocol": "multi-pass", "epochs": case.epochs} if case.epochs else {}
    logits = compute_logits(
        methods=case.method,
        models=data_directory / "model.safetensors",
        datasets="cifar10-c",
        corruptions="gaussian_noise",
        severities=5,
        order="file",
        seeds=0,
        limit=case.image_count,
        batch_size=case.batch_size,
        set={case.method: case.hyperparameters or {}},
        data_dir=data_directory,
        device="cpu",
        **protocol_options,
    )
    return logits[-case.image_count :]


def compute_accuracy_and_nll(logits, data_directory):
    labels = torch.from_numpy(np.load(data_directory / "CIFAR-10-C/labels.npy")[: len(logits)]).long()
    return 100 * (logits.argmax(1) == labels).float().mean().item(), F.cross_entropy(logits, labels).item()


def remove_randomness(monkeypatch):
    """Replace random views by the image and its horizontal flip, fix the replay order, and disable TeSLA's views."""
    from bench.methods import adacontrast, cotta, tesla, ttt_plus_plus
    from bench.methods.shared import feature_moments

    def return_input(images, *_, **__):
        return images

    flip_dims = cycle([[], [-1]])
    for module in adacontrast, ttt_plus_plus:
        monkeypatch.setattr(module, make_strong_view.__name__, lambda images, *_, **__: images.flip(next(flip_dims)))
    monkeypatch.setattr(adacontrast, "make_weak_view", return_input)
    monkeypatch.setattr(cotta, "make_cotta_view", lambda images, *_, **__: images.flip(-1))
    monkeypatch.setattr(feature_moments, "crop_and_resize", return_input)
    monkeypatch.setattr(torch, "randperm", torch.arange)
    monkeypatch.setitem(tesla.tesla.__kwdefaults__, "views", 0)
    monkeypatch.setitem(tesla.tesla.__kwdefaults__, "kl_weight", 0)


@pytest.mark.parametrize(
    ("name", "accuracy", "nll"),
    [
        ("shot, multi-pass", 59.38, 2.0880),
        ("pl", 59.69, 1.8377),
        ("cotta", 54.69, 2.0051),
        ("adacontrast", 54.30, 2.4539),
        ("adacontrast, multi-pass", 60.68, 1.8817),
        ("ttac", 34.18, 4.2729),
        ("ttac, no store", 27.60, 5.0824),
        ("ttac, multi-pass", 46.35, 3.5740),
        ("ttt++, multi-pass", 61.46, 2.1180),
        ("tesla-s", 29.88, 4.3194),
        ("tesla-s, multi-pass", 60.94, 2.1452),
    ],
)
def test_accuracy_and_nll_match_with_fixed_views(name, accuracy, nll, data_directory, monkeypatch):
    remove_randomness(monkeypatch)
    actual = compute_accuracy_and_nll(compute_scored_logits(CASES[name], data_directory), data_directory)
    assert actual == (pytest.approx(accuracy, abs=1.1), pytest.approx(nll, rel=0.01))


@pytest.mark.parametrize(
    ("case", "expected_accuracies"),
    [
        (Case("cotta", 400, 200), [73.75, 73.25, 71.25]),
        (CASES["adacontrast"], [49.92, 50.78, 48.91]),
        (CASES["adacontrast, multi-pass"], [56.25, 55.47, 57.29]),
        (CASES["ttt++, multi-pass"], [61.46, 61.98, 54.17]),
        (CASES["tesla-s"], [30.66, 30.08, 36.72]),
    ],
    ids=["cotta", "adacontrast", "adacontrast, multi-pass", "ttt++", "tesla-s"],
)
def test_accuracy_matches_with_random_views(case, expected_accuracies, data_directory):
    accuracy, _ = compute_accuracy_and_nll(compute_scored_logits(case, data_directory), data_directory)
    assert accuracy == pytest.approx(np.mean(expected_accuracies), abs=3 * np.std(expected_accuracies, ddof=1))
