"""Compare methods with the stored outputs of their authors' code, on the same weights and images."""

import os
from copy import deepcopy

import numpy as np
import pytest
import torch
from support import compute_accuracy, compute_logits

import bench
from bench.methods.shared.modes import start_training
from bench.methods.shared.tesla_trainer import TeslaTrainer


@pytest.fixture
def stream_options(oracle_data, tmp_path):
    options = {"datasets": "cifar10-c", "corruptions": "gaussian_noise", "severities": 5}
    return options | {"data_dir": oracle_data, "results": tmp_path, "device": "cpu"}


@pytest.mark.parametrize(
    ("method", "accuracy_2000", "accuracy_10000"),
    [("natural", 21.30, 21.01), ("bn", 57.85, 59.14), ("tent", 59.35, 63.82)],
)
def test_predictions_match_tent_repository(method, accuracy_2000, accuracy_10000, stream_options, checkpoints, oracles):
    rows = bench.run(
        methods=method, models=checkpoints / "cifar10-resnet20.safetensors", order="file", **stream_options
    )
    expected = np.load(oracles / "resnet20-gaussian5.npz")[method].argmax(1)
    assert (rows.prediction[:2000] == expected).mean() >= 0.995
    assert compute_accuracy(rows[:2000]) == pytest.approx(accuracy_2000, abs=0.3)
    assert compute_accuracy(rows) == pytest.approx(accuracy_10000, abs=0.3)


def compute_rotation_method_logits(method, stream_options, checkpoints):
    hyperparameters = {} if method == "jt" else {method: {"copies": 4, "augment": False, "rotations": "cycle"}}
    model = checkpoints / "cifar10-resnet26-jt.safetensors"
    return compute_logits(methods=method, models=model, order="file", limit=100, set=hyperparameters, **stream_options)


@pytest.mark.parametrize(("method", "tolerance"), [("jt", 0.001), ("ttt", 0.05)])
def test_logits_match_ttt_repository(method, tolerance, stream_options, checkpoints, oracles):
    expected = torch.from_numpy(np.load(oracles / "resnet26-gaussian5.npz")[method])
    assert (compute_rotation_method_logits(method, stream_options, checkpoints) - expected).abs().max() <= tolerance


def test_ttt_online_matches_ttt_repository(stream_options, checkpoints, oracles):
    expected = np.load(oracles / "resnet26-gaussian5.npz")["ttt_online"].argmax(1)
    assert (
        compute_rotation_method_logits("ttt-online", stream_options, checkpoints).argmax(1).numpy() == expected
    ).sum() >= 95


@pytest.mark.skipif(not os.environ.get("BENCH_TEST_LONG"), reason="takes ten minutes; set BENCH_TEST_LONG=1")
@pytest.mark.parametrize(("method", "limit", "expected"), [("ttt", 500, 46.0), ("ttt-online", 2000, 65.9)])
def test_accuracy_matches_ttt_repository_with_random_views(method, limit, expected, stream_options, checkpoints):
    model = checkpoints / "cifar10-resnet26-jt.safetensors"
    rows = bench.run(methods=method, models=model, order="file", limit=limit, **stream_options)
    print(f"{method}: {compute_accuracy(rows):.1f}")
    assert compute_accuracy(rows) == pytest.approx(expected, abs=3)


TESLA_ACCURACIES = {
    "teacher-running": [34.0, 35.7, 36.1],
    "teacher": [58.3, 58.8],
    "pseudo-label": [64.5, 64.1, 65.1],
}


def run_tesla(score, checkpoints, **options):
    model = checkpoints / "cifar10-resnet20.safetensors"
    return bench.run(methods="tesla", models=model, set={"tesla.score": score}, **options)


def run_tesla_with_every_score(checkpoints, **options):
    """Return the rows of each value of `tesla.score` from a single run, because that does not affect the training."""
    adapt_batch, compute_pseudo_labels = TeslaTrainer._adapt_batch, TeslaTrainer._compute_pseudo_labels

    def record_pseudo_labels(trainer, views):
        trainer.pseudo_labels = compute_pseudo_labels(trainer, views)
        return trainer.pseudo_labels

    def adapt_and_note_other_scores(trainer, images):
        logits, notes = adapt_batch(trainer, images), {}
        predict = bench.graphed(start_training(deepcopy(trainer.teacher), "batch"))  # with the same kernels
        teacher_probabilities = predict(images).softmax(1)
        for name, probabilities in ("teacher", teacher_probabilities), ("pseudo_label", trainer.pseudo_labels):
            notes[f"{name}_confidence"], notes[f"{name}_prediction"] = probabilities.max(1)
        return bench.Prediction(logits, notes=notes)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TeslaTrainer, "_compute_pseudo_labels", record_pseudo_labels)
        patch.setattr(TeslaTrainer, "_adapt_batch", adapt_and_note_other_scores)
        rows = run_tesla("teacher-running", checkpoints, **options)
    return {"teacher-running": rows} | {
        score: rows.assign(prediction=rows[f"note_{name}_prediction"], confidence=rows[f"note_{name}_confidence"])
        for score, name in {"teacher": "teacher", "pseudo-label": "pseudo_label"}.items()
    }


def test_one_tesla_run_gives_the_rows_of_every_score(stream_options, checkpoints):
    options = stream_options | {"batch_size": 8, "limit": 24}
    for score, rows in run_tesla_with_every_score(checkpoints, **options).items():
        expected = run_tesla(score, checkpoints, **options | {"results": options["results"] / score})
        assert rows.prediction.tolist() == expected.prediction.tolist(), score
        np.testing.assert_allclose(rows.confidence, expected.confidence, atol=1e-6, err_msg=score)


def test_accuracy_matches_tesla_repository(stream_options, checkpoints):
    rows = run_tesla_with_every_score(checkpoints, batch_size=128, limit=2000, seeds=[0, 1], **stream_options)
    accuracies = {score: compute_accuracy(rows[score]) for score in TESLA_ACCURACIES}
    for score, expected_accuracies in TESLA_ACCURACIES.items():
        assert all(accuracies[score] == pytest.approx(expected, abs=3) for expected in expected_accuracies), accuracies
