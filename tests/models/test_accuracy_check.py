from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from bench.data.base import Preprocess
from bench.models import accuracy_check
from bench.models.model import Model
from bench.models.source import SourceModel
from bench.utils.errors import BenchError


@pytest.fixture
def run_check(make_metadata, monkeypatch, tmp_path):
    """Return a function that checks a model with a simulated accuracy and returns the sample sizes used."""
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    model = Model(nn.Identity(), preprocess=Preprocess())

    def check_simulated_model(declared_accuracy, true_accuracy, seed=0, image_count=10_000):
        is_correct, sample_sizes = np.random.default_rng(seed).random(image_count) < true_accuracy / 100, []
        monkeypatch.setattr(
            accuracy_check,
            "compute_accuracy",
            lambda _, images, __: sample_sizes.append(len(images)) or 100 * images.mean(),
        )
        dataset = SimpleNamespace(
            metadata=make_metadata(), source_test_images=lambda _, limit: is_correct[:limit] if image_count else None
        )
        source = SourceModel(
            name="m", recipe="", weights=str(seed), code="", model=model, clean_accuracy=declared_accuracy, note=""
        )
        accuracy_check.check_clean_accuracy(source, dataset, torch.device("cpu"))
        return sample_sizes

    return check_simulated_model


@pytest.mark.parametrize("declared_accuracy", [30, 76, 95, 100])
def test_correct_model_passes_and_usually_needs_only_the_small_sample(declared_accuracy, run_check):
    sample_size_lists = [run_check(declared_accuracy, declared_accuracy, seed) for seed in range(40)]
    assert sample_size_lists.count([256]) >= 34


@pytest.mark.parametrize(("declared_accuracy", "true_accuracy"), [(95, 85), (76, 61), (99, 10)])
def test_large_accuracy_drop_always_fails(declared_accuracy, true_accuracy, run_check):
    for seed in range(40):
        with pytest.raises(BenchError, match="Check its normalization"):
            run_check(declared_accuracy, true_accuracy, seed)


def test_only_a_successful_check_is_cached(run_check):
    assert run_check(90, 90, image_count=0) == []
    with pytest.raises(BenchError):
        run_check(90, 10)
    assert run_check(90, 100) == [256]
    assert run_check(90, 100) == []
    assert run_check(91, 100) == [256]


def test_nothing_is_measured_without_a_declaration(run_check):
    assert run_check(None, 0) == []
