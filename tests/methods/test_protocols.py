"""Test the TeSLA paper's methods under the multi-pass protocol."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.config.sweep_config import build_sweep_config
from bench.data.catalog import open_dataset
from bench.engine import source_data
from bench.engine.cell_runner import CellRunner
from bench.streams.batch_loader import load_input_batches
from bench.sweep import plan_sweep
from bench.training.job import TrainingJob

CPU = torch.device("cpu")
METHODS = ("shot", "pl", "adacontrast", "ttt++", "ttac", "cotta", "tesla", "tesla-s")
HYPERPARAMETERS = {
    "ttt++": {"source_images": 200},
    "ttac": {"source_images": 200},
    "cotta": {"views": 2},
    "pl": {"threshold": 0},  # the briefly trained model may have no confident prediction in a batch
}
EPOCHS = 5  # enough to reach the last training stage of every method


@pytest.fixture(scope="module")
def model(tmp_path_factory, checkpoint_installer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        for recipe in "natural", "contrastive":
            checkpoint_installer(training := TrainingJob("lenet-bn", recipe, open_dataset("mnist-demo", Path()), CPU))
        return training.cached_path


@pytest.fixture(autouse=True)
def small_source_limit(monkeypatch):
    monkeypatch.setattr(source_data, "MAX_STATISTICS_IMAGES", 200)


def build_job(method, model, **overrides):
    options = {"corruptions": "gaussian_noise", "severities": 5, "limit": 41, "batch_size": 20, "device": "cpu"}
    plan = plan_sweep(
        build_sweep_config(
            methods=method, models=model, set={method: HYPERPARAMETERS.get(method, {})}, **options | overrides
        )
    )
    return plan.build_job(*plan.cell_specs)


def run_job(job):
    run = CellRunner(job, CPU)
    list(run.iterate_steps())
    return run.rows


@pytest.mark.parametrize("method", METHODS)
def test_predictions_do_not_depend_on_labels(method, model):
    job = build_job(method, model, protocol="multi-pass", epochs=EPOCHS)
    relabeled_images = copy(job.images)
    relabeled_images.labels = (job.images.labels + 1) % 10
    rows, relabeled_rows = run_job(job), run_job(replace(job, images=relabeled_images))
    assert len(rows["label"]) == 41 and (rows["label"] != relabeled_rows["label"]).all()
    assert np.array_equal(rows["confidence"], relabeled_rows["confidence"])


@pytest.mark.parametrize("epochs", [1, 2, EPOCHS])
@pytest.mark.parametrize("method", METHODS)
def test_last_unscored_pass_adapts_and_scored_pass_does_not(method, epochs, model):
    job = build_job(method, model, protocol="multi-pass", epochs=epochs, limit=40)
    (images, _), run = next(load_input_batches(job.images, job.model.preprocess, CPU, 20)), CellRunner(job, CPU)
    *_, before_last_update, after_last_update, _, scored_logits = (
        run.driver.probe(images) for _ in run.iterate_steps()
    )
    assert not torch.equal(before_last_update, after_last_update)
    assert torch.equal(after_last_update, scored_logits)


def test_source_statistics_come_from_the_training_split(model):
    job = build_job("tesla-s", model)
    source = source_data.SourceData(job.source_images, job.model.eval, job.model.preprocess, CPU, batch_size=30)
    train_images = open_dataset("mnist-demo", Path()).train_images(job.model.preprocess)
    with torch.no_grad():
        mean, covariance = source.get_statistics()
        features = job.model.features(next(load_input_batches(train_images, job.model.preprocess, CPU, 200))[0])
    torch.testing.assert_close(mean, features.mean(0))
    torch.testing.assert_close(covariance, features.T.cov())
