"""Fixtures and settings for the whole test suite."""

import os

# pytest-xdist runs one worker per core. Tests of multithreaded behavior call torch.set_num_threads themselves.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # their idle threads must not spin on another worker's core

import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from support import load_oracle_stream
from workspace import workspace  # noqa: F401

from bench.utils.garbage_collection import freeze_imports

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the subprocesses that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this variable once, on its first import


# These files have the longest tests. Started last, they would leave the other cores idle.
SLOWEST_FILES = ("test_oracles.py", "test_demo.py", "test_baselines_against_authors.py", "test_online_reference.py")


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with freeze_imports():  # A full garbage collection would scan a million objects of the imported libraries.
        return (yield)


def _get_directory_or_skip(variable_name, content_description):
    if not os.environ.get(variable_name):
        pytest.skip(f"set {variable_name} to a directory with {content_description}")
    return Path(os.environ[variable_name])


@pytest.fixture(scope="session")
def real_data():
    return _get_directory_or_skip("BENCH_TEST_DATA", "the real datasets")


@pytest.fixture(scope="session")
def checkpoints():
    return _get_directory_or_skip("BENCH_TEST_CHECKPOINTS", "the reference checkpoints")


@pytest.fixture(scope="session")
def oracles():
    return _get_directory_or_skip("BENCH_TEST_ORACLES", "the outputs of the authors' code")


@pytest.fixture(scope="session", autouse=True)
def isolated_directories(tmp_path_factory):
    """Isolate the tests from the user's cache and data directories, and disable downloads."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("BENCH_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("BENCH_OFFLINE", "1")
        yield


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The spec of a small CLIP with random weights."""
    from tiny_clip import save_tiny_clip

    return save_tiny_clip(tmp_path_factory.mktemp("clip") / "tiny")


@pytest.fixture(scope="session")
def checkpoint_installer(tmp_path_factory):
    """A function that trains for one epoch on `limit` images and puts the checkpoint where `bench run` finds it.

    Each checkpoint is trained once per test session, and is shared between the xdist workers under a file lock.
    """
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory

    def install_checkpoint(training, limit=None):
        cached_path = training.cached_path
        shared_path = session_directory.joinpath(f"checkpoints-{limit}", *cached_path.parts[-2:])
        for path in (cached_path, shared_path):
            path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(shared_path.with_suffix(".lock")):
            if not shared_path.exists():
                replace(training, device=torch.device("cpu"), limit=limit, overrides={"epochs": 1}).run(shared_path)
        shutil.copy(shared_path, cached_path)

    return install_checkpoint


@pytest.fixture(scope="session")
def one_epoch_models(isolated_directories, checkpoint_installer):
    """Put the demo's three models, trained for one epoch, into the session's cache directory."""
    from bench.data.catalog import open_dataset
    from bench.training.job import TrainingJob

    dataset = open_dataset("mnist-demo", Path())
    for recipe in ("natural", "jt", "ttcp++"):
        checkpoint_installer(TrainingJob("lenet-bn", recipe, dataset, torch.device("cpu")))


@pytest.fixture(scope="module")
def minimally_trained_models(tmp_path_factory, checkpoint_installer):
    """Make a sweep train each missing model for only a few steps, for tests that hold with any weights."""

    def train_models(trainings, _data_directory):
        for training, _ in trainings:
            checkpoint_installer(training, limit=640)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr("bench.planning.plan.train_models", train_models)
        yield


@pytest.fixture(scope="session")
def oracle_data(real_data, tmp_path_factory):
    """A data directory in which cifar10-c's gaussian_noise at severity 5 is the input of the authors' code."""
    images, labels = load_oracle_stream(real_data)
    data_directory = tmp_path_factory.mktemp("oracle")
    (data_directory / "CIFAR-10-C").mkdir()
    images_path = data_directory / "CIFAR-10-C/gaussian_noise.npy"
    all_severities = np.lib.format.open_memmap(images_path, "w+", np.uint8, (50_000, 32, 32, 3))
    all_severities[40_000:] = images
    all_severities.flush()
    np.save(data_directory / "CIFAR-10-C/labels.npy", np.tile(labels, 5))
    (data_directory / "cifar-10-batches-bin").symlink_to(real_data.resolve() / "cifar-10-batches-bin")
    return data_directory
