"""The demo's accuracies at one severity.

Rounding depends on the CPU and the thread count, so training gives different weights, whose accuracies under noise
differ by tens of points. The pinned values therefore use the weights in demo-models/, and newly trained models must
only keep the ranking.
After a deliberate change, `python tests/methods/test_demo.py` writes demo_accuracies.csv again. It first trains
the weights that demo-models/ lacks.
"""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest

import bench
from bench.presets import read_preset

ACCURACIES_PATH = Path(__file__).with_name("demo_accuracies.csv")
CHECKPOINT_DIRECTORY = Path(__file__).with_name("demo-models")
SEEDS, SEVERITY, IMAGE_COUNT = range(5), 4, 400
TOLERANCE_IN_STANDARD_DEVIATIONS = 3
# One corruption per method. The adaptive methods get the two that reduce accuracy, where a regression is visible.
METHODS_BY_CORRUPTION = {
    "gaussian_noise": ["ttt", "bn", "tesla"],
    "impulse_noise": ["ttcp", "ttcp++", "tent"],
    "shot_noise": ["natural"],
    "speckle_noise": ["jt"],
}
# The baseline that each method must exceed. ttt and ttcp do not always exceed theirs.
BASELINES = {"ttcp++": "jt", "bn": "natural", "tent": "natural", "tesla": "natural"}


def measure_accuracies(results_directory, **options):
    rows = bench.run(severities=SEVERITY, limit=IMAGE_COUNT, results=results_directory, device="cpu", **options)
    correct_by_cell = (rows.prediction == rows.label).groupby([rows.method.astype(str), rows.corruption.astype(str)])
    assert set(correct_by_cell.size()) == {IMAGE_COUNT}
    return (100 * correct_by_cell.mean()).round(1)


@pytest.fixture
def model_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/models/mnist-demo"


@pytest.mark.parametrize(("corruption", "methods"), METHODS_BY_CORRUPTION.items())
def test_accuracy_matches_the_pinned_value(corruption, methods, model_directory, tmp_path):
    shutil.copytree(CHECKPOINT_DIRECTORY, model_directory)
    pinned_accuracies = pd.read_csv(ACCURACIES_PATH, index_col=["method", "corruption"])
    accuracies = measure_accuracies(tmp_path / "results", methods=methods, corruptions=corruption)
    for method in methods:
        accuracy_by_seed = pinned_accuracies.loc[method, corruption]
        tolerance = TOLERANCE_IN_STANDARD_DEVIATIONS * accuracy_by_seed.std()
        assert accuracies[method, corruption] == pytest.approx(accuracy_by_seed["0"], abs=tolerance), method


def test_every_demo_method_is_pinned():
    pinned_methods = [method for methods in METHODS_BY_CORRUPTION.values() for method in methods]
    assert sorted(pinned_methods) == sorted(read_preset("demo")["methods"])


def test_adaptation_improves_newly_trained_models(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.planning.source_models.MAX_TRAINING_SECONDS", np.inf)  # the machine may be busy
    methods = ["natural", "jt", *BASELINES]
    means = measure_accuracies(tmp_path / "results", methods=methods, corruptions="gaussian_noise,impulse_noise")
    means = means.groupby("method").mean()
    assert [method for method, baseline in BASELINES.items() if means[method] <= means[baseline]] == []
    assert len(list(model_directory.glob("*.safetensors"))) == 3


if __name__ == "__main__":
    with TemporaryDirectory() as cache_directory:
        os.environ["BENCH_CACHE"] = cache_directory
        models = shutil.copytree(CHECKPOINT_DIRECTORY, Path(cache_directory, "models/mnist-demo"))
        results = Path(cache_directory, "results")
        accuracies_by_seed = {
            seed: pd.concat(
                measure_accuracies(results, methods=methods, corruptions=corruption, seeds=seed)
                for corruption, methods in METHODS_BY_CORRUPTION.items()
            )
            for seed in SEEDS
        }
        pd.DataFrame(accuracies_by_seed).to_csv(ACCURACIES_PATH)
        shutil.copytree(models, CHECKPOINT_DIRECTORY, dirs_exist_ok=True)
