"""Test the stages around the computation of cells: the plan, training, and merging the stores of several machines."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from pandas.testing import assert_frame_equal

import bench
from bench.cli import main
from bench.store.store import Store
from bench.training.job import TrainingJob
from bench.utils.files import get_cache_directory

SMALL_OPTIONS = {"corruptions": "gaussian_noise", "severities": 5, "limit": 16, "device": "cpu"}


@pytest.fixture
def trainings(one_epoch_models, tmp_path, monkeypatch):
    """The training jobs that ran. The cache starts empty, and training copies a pretrained model into it."""
    pretrained_cache, finished_trainings = get_cache_directory(), []

    def copy_model(training):
        finished_trainings.append(training)
        training.cached_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(pretrained_cache / training.cached_path.relative_to(tmp_path / "cache"), training.cached_path)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(TrainingJob, "run", copy_model)
    monkeypatch.setattr(TrainingJob, "estimate_seconds", lambda _: 10)
    return finished_trainings


def test_each_missing_model_is_trained_once(trainings, capsys):
    bench.run(methods="natural,bn,jt", seeds="0,1", **SMALL_OPTIONS)
    assert "Training takes about 0:00:20" in capsys.readouterr().err
    bench.run(methods="tent,jt", results="other", **SMALL_OPTIONS)
    assert [training.recipe for training in trainings] == ["natural", "jt"]


def test_a_login_node_trains_on_its_own_device_before_it_submits(trainings, monkeypatch):
    submitted = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("bench.sweep.execute_jobs", lambda pending, *_: submitted.extend(job for _, job in pending))
    bench.run(methods="natural,bn", **SMALL_OPTIONS | {"device": "cuda"}, executor="slurm", slurm="launcher=local")
    assert len(trainings) == 1 and trainings[0].device.type != "cuda"
    assert [(job.cell.device, bool(job.cell.weights)) for job in submitted] == [("cuda", True)] * 2


def test_long_training_is_rejected_with_commands_that_work(trainings, monkeypatch):
    monkeypatch.setattr(TrainingJob, "estimate_seconds", lambda _: 200)
    with pytest.raises(bench.BenchError, match="takes about 0:06:40 on cpu") as error:
        bench.run(methods="natural,jt", data_dir="my data", **SMALL_OPTIONS)
    assert not trainings
    commands = re.findall(r"^  bench (train .*)  # about 0:03:20$", str(error.value), re.MULTILINE)
    assert len(commands) == 2 and all("--data-dir 'my data'" in command for command in commands)
    monkeypatch.setattr(TrainingJob, "run", lambda training, *_, **__: trainings.append(training) or Path("model"))
    for command in commands:
        assert CliRunner().invoke(main, shlex.split(command)).exit_code == 0
    assert [(training.architecture, training.recipe) for training in trainings] == [
        ("lenet-bn", "natural"),
        ("lenet-bn", "jt"),
    ]


def test_an_inapplicable_cell_needs_no_training(trainings, capsys):
    assert bench.run(methods="bn", models="lenet", **SMALL_OPTIONS).empty
    assert "n/a: bn on lenet: needs BatchNorm layers" in capsys.readouterr().err
    assert [result.status for result in Store("results").read_results()] == ["n/a"] and not trainings


def test_a_dry_run_prints_the_plan_and_leaves_nothing(trainings, capsys):
    bench.run(methods="natural,jt", seeds="0,1", workers=2, dry_run=True, **SMALL_OPTIONS)
    plan = capsys.readouterr().err
    assert "4 cells on cpu: 4 to run, 0 cached, 0 n/a." in plan and "to train: lenet-bn (jt) on mnist-demo" in plan
    assert not trainings and not Path("results").exists()


def test_stores_from_separate_machines_merge_by_copying(sweep_options, serial_rows, monkeypatch, capsys):
    root = Path.cwd()
    for machine, method in {"one": "bn", "other": "faulty"}.items():
        shutil.copytree(root / "my plugin", root / machine / "my plugin")
        shutil.copytree(get_cache_directory() / "models", root / machine / "cache" / "models")
        with monkeypatch.context() as patch:
            patch.chdir(root / machine)
            patch.setenv("BENCH_CACHE", "cache")
            bench.run(**sweep_options | {"methods": method})
        shutil.copytree(root / machine / "results", "merged", dirs_exist_ok=True)
    assert_frame_equal(bench.load("merged"), serial_rows, check_exact=True)
    bench.run(**sweep_options, results="merged")
    assert "0 to run, 4 cached" in capsys.readouterr().err
