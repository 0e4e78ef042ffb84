"""Preset files, and the tables of the TTCP paper."""

import io
import subprocess
import sys
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from PIL import Image

import bench
from bench.cli import report, run, show
from bench.config.sweep_config import build_sweep_config
from bench.data.catalog import open_dataset
from bench.presets import describe, read_preset
from bench.sweep import plan_sweep
from bench.training.job import TrainingJob
from bench.training.recipes import RECIPES
from bench.utils.errors import BenchError

TTCP_PRESETS = [name for name, _ in describe() if name.startswith("ttcp-paper")]


def invoke_command(module, *arguments):
    return CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False).stdout


def write_text(path, text):
    path.write_text(text, "utf-8")
    return path


@pytest.mark.parametrize("name", [name for name, _ in describe()])
def test_every_preset_has_valid_options(name):
    assert build_sweep_config(name).methods


@pytest.fixture(scope="module")
def sweep_directory(tmp_path_factory):
    """A directory with a minimally trained model of each recipe, and one store so that each cell is computed once."""
    directory, dataset = tmp_path_factory.mktemp("quick"), open_dataset("mnist-demo", Path())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(directory / "cache"))
        for recipe in RECIPES:
            TrainingJob("lenet-bn", recipe, dataset, torch.device("cpu"), limit=64, overrides={"epochs": 1}).run()
    return directory


@pytest.mark.parametrize("name", TTCP_PRESETS)
def test_quick_table_reports_every_method_and_corruption(name, sweep_directory, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(sweep_directory / "cache"))
    flags = ["--preset", f"{name}:quick", "--limit", 2, "--severities", 5, "--results", sweep_directory / "results"]
    invoke_command(run, *flags, "--device", "cpu")
    cells = pd.read_csv(io.StringIO(invoke_command(report, *flags, "--format", "csv")))
    preset = read_preset(name)
    assert sorted(zip(cells.method, cells.corruption, strict=True)) == sorted(
        product(preset["methods"], preset["corruptions"])
    )
    assert cells.accuracy.notna().all()


@pytest.mark.parametrize("name", TTCP_PRESETS)
def test_full_tables_are_applicable_to_their_architectures(name, real_data, tmp_path, monkeypatch):
    """The clean datasets replace the released corrupted ones, which the test data does not include."""
    monkeypatch.setattr("bench.models.shipped.WEIGHTS_DIRECTORY", tmp_path)  # else a recipe without weights is n/a
    (dataset,) = read_preset(name)["datasets"]
    options = build_sweep_config(name, datasets=dataset.removesuffix("-c"), data_dir=real_data, limit=2, device="cpu")
    plan = plan_sweep(options)
    assert plan.cell_specs and not any(spec.skip_reason for spec in plan.cell_specs)


def test_parts_and_quick_override_the_extended_preset(tmp_path):
    write_text(
        tmp_path / "base.toml",
        'methods = ["tent", "bn"]\nlimit = 9\n[set]\ntent.lr = 1\nbn.prior = 2\n[quick]\nlimit = 3\n'
        '[parts.one]\nmethods = ["tent"]\nlimit = 5\nset.tent.steps = 4\n',
    )
    preset_path = write_text(tmp_path / "mine.toml", 'extends = "base.toml"\nbatch-size = 7\n')
    expected = {"methods": ["tent"], "limit": 3, "set": {"tent": {"lr": 1, "steps": 4}}, "batch_size": 7}
    assert read_preset(f"{preset_path}:one:quick") == read_preset(f"{preset_path}:quick:one") == expected
    assert read_preset(preset_path)["limit"] == 9


@pytest.mark.parametrize(
    ("text", "suffix", "message"),
    [
        ('extends = "mine.toml"', "", "extends itself"),
        ('extends = "ttcp-papr"', "", "ttcp-paper"),
        ('extends = "ttcp-paper"', ":tabel1", "table1"),
        ("limit = 1", ":quick", "quick"),
        ("quick = 1", ":quick", "is a table"),
        ("[quik]\nlimit = 1", "", "quik"),
        ("limit =", "", "not TOML"),
        ("# later", "", "is empty"),
    ],
)
def test_invalid_preset_error_names_the_cause(text, suffix, message, tmp_path):
    with pytest.raises(BenchError, match=message):
        build_sweep_config(f"{write_text(tmp_path / 'mine.toml', text)}{suffix}")


def test_a_report_shows_the_presets_cells_only_and_imports_no_torch(one_epoch_models, tmp_path):
    preset = write_text(
        tmp_path / "mine.toml",
        f"methods = ['natural', 'tent']\ncorruptions = ['shot_noise']\nseverities = [5]\nlimit = 8\n"
        f"results = '{tmp_path}'\nset.tent.lr = [1e-3, 0.5]\n[report]\nmetric = 'error'\nmark-state = true\n",
    )
    bench.run(preset=preset)
    bench.run(preset=preset, methods="tent,bn", corruptions="shot_noise,fog", set={"tent.lr": 0.25})
    text = invoke_command(report, "--preset", preset)
    assert "Error" in text and "natural" in text and "lr=0.5" in text
    assert "tent keeps state" in text and "natural keeps state" not in text
    assert "lr=0.25" not in text and "fog" not in text and "| bn" not in text
    assert "Error" not in invoke_command(report, "--preset", preset, "--metric", "accuracy")
    script = "import sys; from bench.cli.report import command as c; c(sys.argv[1:], standalone_mode=False)"
    subprocess.run(
        [sys.executable, "-c", script + "; assert 'torch' not in sys.modules", "--preset", preset], check=True
    )


def test_a_table_from_named_checkpoints_shows_the_published_values(checkpoints, real_data, tmp_path):
    model = checkpoints / "cifar10-resnet26-jt.safetensors"
    options = {"datasets": "cifar10", "models": str(model), "methods": "jt", "limit": 4, "results": tmp_path}
    bench.run(preset="ttcp-paper:table10", data_dir=real_data, **options)
    arguments = [argument for name, value in options.items() for argument in (f"--{name}", value)]
    assert "91.9†" in invoke_command(report, "--preset", "ttcp-paper:table10", *arguments, "--published", "resnet26")


def test_figure_3_has_a_reconstruction_under_each_image(one_epoch_models, tmp_path):
    def measure_height(*flags):
        invoke_command(show, "--reconstruct", "lenet-bn", "--severities", "5", "--out", tmp_path / "a.png", *flags)
        with Image.open(tmp_path / "a.png") as sheet:
            return sheet.height

    assert measure_height() - measure_height("--corruptions", "shot_noise") >= 6 * 28
    with pytest.raises(BenchError, match="no autoencoder"):
        measure_height("--reconstruct", "lenet")
