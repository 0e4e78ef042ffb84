"""Presets that declare trainings (`[[train]]`), a cache directory, and parts that run together."""

import csv
import os
import re
from pathlib import Path

import pytest

import bench
from bench.config.sweep_config import build_sweep_config
from bench.config.training_config import TrainingConfig
from bench.presets import expand_run_parts

ROOT = Path(__file__).parents[2]
PRESET = """
corruptions = "gaussian_noise"
severities = 5
limit = 8
cache = "private-cache"
run-parts = ["file", "cached"]
parts.file = { models = "first.safetensors", methods = "natural,tent", set.tent.lr = 0.01 }
parts.cached = { models = "lenet-bn", methods = "bn" }
parts.larger.limit = 12

[[train]]
epochs = 1
limit = 16
batch-size = 8
out = "first.safetensors"

[[train]]
init = "first.safetensors"
epochs = 0
"""


@pytest.fixture(autouse=True)
def small_accuracy_checks(monkeypatch):
    monkeypatch.setattr("bench.training.job.MAX_HELD_OUT_IMAGES", 8)
    monkeypatch.setattr("bench.models.accuracy_check.SAMPLE_SIZES", (8,))


def test_preset_trains_once_and_runs_its_parts_together(workspace):
    workspace.write_file("experiment.toml", PRESET)
    user_cache = os.environ["BENCH_CACHE"]
    dry_run = workspace.invoke_cli("run", "--preset", "experiment.toml", "--dry-run")
    assert dry_run.exit_code == 0 and "planned after first.safetensors is trained" in dry_run.output
    assert list(Path().rglob("*.safetensors")) == []

    rows = bench.run(preset="experiment.toml")
    assert rows.groupby("method", observed=True).size().to_dict() == {"natural": 8, "tent": 8, "bn": 8}
    assert rows.weights.nunique() == 1  # The second training imported the first one's weights.
    assert len(list(Path("private-cache").rglob("lenet-bn-natural.safetensors"))) == 1
    assert os.environ["BENCH_CACHE"] == user_cache

    signatures = workspace.get_file_signatures()
    repeated_run = workspace.invoke_cli("run", "--preset", "experiment.toml")
    assert "Trained" not in repeated_run.output and workspace.get_file_signatures() == signatures
    assert "tent" in repeated_run.stdout and re.search(r"\| bn\b", repeated_run.stdout)

    workspace.run_sweep("lame", limit=8, models="first.safetensors")  # not in the preset
    for flags, expected_methods in [((), {"natural", "tent", "bn"}), (("--methods", "bn"), {"bn"})]:
        report = workspace.invoke_cli("report", "--preset", "experiment.toml", "--format", "csv", *flags)
        assert {row["method"] for row in csv.DictReader(report.stdout.splitlines())} == expected_methods


@pytest.mark.parametrize(
    ("selection", "expected_selections"),
    [("", [":file", ":cached"]), (":cached", [":cached"]), (":larger", [":larger:file", ":larger:cached"])],
)
def test_selecting_a_run_part_runs_only_that_part(workspace, selection, expected_selections):
    workspace.write_file("experiment.toml", PRESET)
    assert expand_run_parts(f"experiment.toml{selection}") == [f"experiment.toml{part}" for part in expected_selections]


def test_training_table_accepts_every_flag_of_bench_train(workspace):
    from bench.cli.train import command

    flags = {parameter.opts[0].lstrip("-").replace("-", "_") for parameter in command.params}
    assert flags - {"device", "data_dir", "epochs", "lr", "batch_size"} == set(TrainingConfig.__dataclass_fields__)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("epochs = 0", "epoch = 0", "Did you mean 'epochs'"),
        ("epochs = 0", "size = 4", "train.size must be from 16 to 2048"),
        ("epochs = 0", 'recipe = "jtt"', "Unknown recipe"),
        ("epochs = 0", "set = 1", "train.set must be a table"),
        ('methods = "bn"', 'methods = "bnn"', "Unknown method"),
        ('"file", "cached"', '"file", "cashed"', "Did you mean 'cached'"),
    ],
)
def test_invalid_preset_is_rejected_before_any_training(workspace, old_text, new_text, expected_message):
    workspace.write_file("experiment.toml", PRESET.replace(old_text, new_text))
    with pytest.raises(bench.BenchError, match=expected_message):
        bench.run(preset="experiment.toml")
    assert list(Path().rglob("*.safetensors")) == []


def test_tuning_rejects_a_preset_with_trainings(workspace):
    workspace.write_file("experiment.toml", PRESET)
    result = workspace.invoke_cli("tune", "--preset", "experiment.toml:file")
    assert result.exit_code == 1 and "[[train]]" in result.output


@pytest.mark.parametrize("path", sorted(ROOT.glob("results/*.toml")), ids=lambda path: path.stem)
def test_reference_preset_is_valid_and_isolated_from_the_user_cache(path):
    for spec in expand_run_parts(path):
        config = build_sweep_config(spec)
        assert (config.results, config.cache) == (Path("results/reference", path.stem), Path("results/reference/cache"))
