"""Run scripts/search-ttcp and scripts/reproduce-ttcp at the smallest sizes."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import bench
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset


def load_script(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "scripts" / name))


@pytest.fixture(autouse=True)
def small_accuracy_checks(real_data, monkeypatch):
    monkeypatch.setenv("BENCH_DATA", str(real_data))
    monkeypatch.setattr("bench.training.job.MAX_HELD_OUT_IMAGES", 8)
    monkeypatch.setattr("bench.models.accuracy_check.SAMPLE_SIZES", (8,))


def test_search_scores_only_held_out_training_images(real_data, tmp_path):
    search = load_script("search-ttcp")["main"]
    script_globals = search.callback.__globals__
    script_globals.update(
        TRAINING_GRID={"width": (16,), "code_size": (4,)}, ADAPTATION_GRID={"steps": [1, 2]}, CORRUPTIONS="pixelate"
    )
    flags = [str(tmp_path), "--model", "lenet", "--epochs", "0", "--limit", "4"]
    output = CliRunner().invoke(search, flags, catch_exceptions=False).stdout
    assert output.count("steps") == 4 and "ttcp++-width=16-code_size=4" in output
    best_settings = json.loads((tmp_path / "chosen.json").read_text())
    assert best_settings["training"] == {"width": 16, "code_size": 4}
    assert str(best_settings["adaptation"]["ttcp"]) in output.splitlines()[1]

    training_images = open_dataset("cifar10", real_data).train_images(Preprocess(32))
    scored_images = open_dataset("cifar10", tmp_path / "held-out").clean_images(Preprocess(32), 5)
    assert np.array_equal(
        scored_images.read(np.arange(5)), training_images.read(script_globals["TRAINING_IMAGE_COUNT"] + np.arange(5))
    )


def test_reproduction_runs_every_method_per_seed_with_the_searched_settings(tmp_path, monkeypatch):
    (tmp_path / "search").mkdir()
    best_settings = {
        "training": {"width": 16, "code_size": 4},
        "adaptation": {"ttcp": {"steps": 2}, "ttcp++": {"steps": 3}},
    }
    (tmp_path / "search/chosen.json").write_text(json.dumps(best_settings))
    main = load_script("reproduce-ttcp")["main"]
    script_globals = main.callback.__globals__
    preset_paths = [tmp_path / f"preset-{index}.toml" for index in range(len(script_globals["PRESETS"]))]
    for path, preset in zip(preset_paths, script_globals["PRESETS"], strict=True):
        path.write_text(f'extends = "{preset}"\ncorruptions = ["clean", "shot_noise"]\nseverities = [5]\n')
    script_globals.update(PRESETS=preset_paths, get_default_teacher=lambda *_: "lenet")
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))  # also undoes the script's change
    flags = [str(tmp_path), "--model", "lenet", "--epochs", "0", "--limit", "1", "--trainings", "2"]
    result = CliRunner().invoke(main, flags, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    first_rows, second_rows = (bench.load(tmp_path / f"training-{seed}/results") for seed in (0, 1))
    assert first_rows.groupby("method", observed=True).size().tolist() == [2] * 11
    assert "2" in first_rows[first_rows.method == "ttcp"].overrides.iloc[0]
    assert set(first_rows.weights).isdisjoint(second_rows.weights)
    assert all(f"\n{method} " in result.stdout for method in first_rows.method)
    assert (tmp_path / "ttcp-training-1.jsonl").exists()

    conflicting_result = CliRunner().invoke(main, [str(tmp_path), "--model", "lenet", "--limit", "1"])
    assert conflicting_result.exit_code and "holds a run with --model lenet --epochs 0" in conflicting_result.output


def test_reproduction_reports_missing_test_images_before_the_search(tmp_path):
    result = CliRunner().invoke(load_script("reproduce-ttcp")["main"], [str(tmp_path), "--dataset", "cifar10-c"])
    assert result.exit_code == 1 and "CIFAR-10-C" in result.output
    assert list(tmp_path.iterdir()) == []
