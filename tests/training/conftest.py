from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from bench.data.catalog import open_dataset
from bench.training.job import TrainingJob

TINY_SETTINGS = {"epochs": 1, "batch_size": 16, "width": 16, "codes": 16, "code_size": 4}


@pytest.fixture(autouse=True)
def small_held_out_limit(monkeypatch):
    monkeypatch.setattr("bench.training.job.MAX_HELD_OUT_IMAGES", 32)


@pytest.fixture(scope="session")
def mnist_demo(isolated_directories):
    return open_dataset("mnist-demo", Path())


@pytest.fixture
def make_job(mnist_demo):
    """Return a factory of training jobs with three steps per epoch."""

    def make_job(recipe="natural", architecture="lenet-bn", *, dataset=mnist_demo, limit=48, overrides=(), **options):
        overrides = TINY_SETTINGS | dict(overrides)
        return TrainingJob(
            architecture, recipe, dataset, torch.device("cpu"), limit=limit, overrides=overrides, **options
        )

    return make_job


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """One directory per class, with red-tinted or blue-tinted images of several sizes."""
    directory, rng = tmp_path_factory.mktemp("image_directory"), np.random.default_rng(0)
    for name, tint in {"blue": (0, 0, 150), "red": (150, 0, 0)}.items():
        (directory / name).mkdir()
        for index in range(8):
            pixels = rng.integers(0, 100, (32 + index, 40, 3)) + tint
            Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
    return directory
