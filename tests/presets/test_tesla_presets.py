"""The presets for the tables and ablations of the TeSLA paper."""

import re
from itertools import product
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from PIL import Image

from bench.cli import inspect, run
from bench.cli import report as report_command
from bench.config.sweep_config import build_sweep_config
from bench.data.catalog import open_dataset
from bench.engine import source_data
from bench.presets import describe
from bench.report.presets import get_report_options, select_preset_results
from bench.report.published import read_published_records
from bench.report.render import render_report
from bench.schema.corruption_groups import BENCHMARK
from bench.store.cell import Cell
from bench.store.store import Result
from bench.sweep import plan_sweep
from bench.training.job import TrainingJob

TABLE_PRESETS = [name for name, _ in describe() if name.startswith("tesla-paper:")]
ABLATION_PRESETS = [name for name, _ in describe() if name.startswith("tesla-ablations:")]
PUBLISHED_RECORDS = [
    record
    for record in read_published_records()
    if (record["source"], record["table"]) == ("tomar2023", "classification")
]


@pytest.fixture(scope="module", autouse=True)
def small_models(tmp_path_factory, checkpoint_installer):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(source_data, "MAX_STATISTICS_IMAGES", 200)
        dataset = open_dataset("mnist-demo", Path())
        for recipe in "natural", "contrastive":
            checkpoint_installer(TrainingJob("lenet-bn", recipe, dataset, torch.device("cpu")))
        yield


def invoke_command(module, *arguments):
    result = CliRunner().invoke(module.command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_tables(markdown):
    """Return each table as a dictionary from row label to last column."""
    blocks = [block.splitlines()[2:] for block in markdown.replace("\\", "").split("\n\n") if block.startswith("|")]
    return [{row.split("|")[1].strip(): row.split("|")[-2].strip() for row in block} for block in blocks]


def build_planned_results(preset):
    """Yield the full-size preset's cells as missing results: the quick cells with the real dataset and model."""
    options = build_sweep_config(preset)
    plan = plan_sweep(build_sweep_config(f"{preset}:quick", device="cpu", set=options.set))
    (dataset,), (model,) = options.datasets, options.models
    shifts = [(name, *options.severities) for name in BENCHMARK] if options.corruptions == ["all"] else [("clean", 0)]
    for spec, (corruption, severity), seed in product(plan.cell_specs, shifts, options.seeds):
        replacements = {"dataset": open_dataset(dataset, Path()).metadata.name, "model": model, "generated": False}
        replacements |= {"corruption": corruption, "severity": severity, "seed": seed, "epochs": options.epochs or 0}
        yield Result(Cell(**plan.build_job(spec).cell.to_json() | replacements), "missing", requested_at="")


@pytest.mark.parametrize("preset", TABLE_PRESETS)
def test_report_shows_every_published_value(preset):
    (table,) = parse_tables(
        render_report(
            select_preset_results(preset, list(build_planned_results(preset)), {}), **get_report_options(preset)
        )
    )
    actual = {(label.split()[0], entry) for label, entry in table.items() if "Tomar" in label}
    dataset, multi_pass_suffix, _ = preset.partition(":")[2].partition("-multi-pass")
    protocols = ("none", "N-M", "Y-M") if multi_pass_suffix else ("none", "N-O", "Y-O")
    expected_records = [
        record
        for record in PUBLISHED_RECORDS
        if record["dataset"].startswith(f"{dataset}-") and record["protocol"] in protocols
    ]
    assert expected_records and actual == {(record["method"], f"{record['value']}†") for record in expected_records}


def test_each_dataset_has_both_protocols():
    assert len(TABLE_PRESETS) == 2 * len({record["dataset"] for record in PUBLISHED_RECORDS})


def test_protocols_are_ranked_separately_and_needs_are_marked(tmp_path):
    for part in "cifar10", "cifar10-multi-pass":
        invoke_command(run, "--preset", f"tesla-paper:{part}:quick", "--limit", 20, "--results", tmp_path)
    report = invoke_command(report_command, "--results", tmp_path)
    one_pass, multi_pass = parse_tables(report)
    assert report.index("; one-pass;") < report.index("; multi-pass with unscored passes: 5;")
    for table in one_pass, multi_pass:
        values = {label: float(entry.strip("*↓")) for label, entry in table.items()}
        assert all(("**" in table[label]) == (value == max(values.values())) for label, value in values.items())
        marks = {label.split()[0]: "".join(re.findall("[‡§]", label)) for label in table}
        unmarked = dict.fromkeys(("natural", "bn", "tent", "shot", "adacontrast", "tesla"), "")
        assert marks == unmarked | {"ttt++": "‡§", "ttac": "‡", "tesla-s": "‡"}
    (preset_table,) = parse_tables(
        invoke_command(report_command, "--preset", "tesla-paper:quick", "--limit", 20, "--results", tmp_path)
    )
    assert list(preset_table) == list(one_pass)


@pytest.mark.parametrize("preset", ABLATION_PRESETS)
def test_ablation_run_and_report_show_the_same_variants(preset, tmp_path):
    flags = ["--preset", f"{preset}:quick", "--limit", 16, "--results", tmp_path]
    (run_table,) = parse_tables(invoke_command(run, *flags))
    assert parse_tables(invoke_command(report_command, *flags)) == [run_table]
    assert sum(label.startswith("tesla") for label in run_table) >= 3


def test_the_learning_rate_is_plotted(tmp_path):
    flags = ["--preset", "tesla-ablations:lr:quick", "--methods", "tent", "--limit", 16, "--results", tmp_path]
    invoke_command(run, *flags)
    invoke_command(report_command, *flags, "--figures", tmp_path)
    assert sorted(path.suffix for path in tmp_path.glob("*-by-lr.*")) == [".pdf", ".png"]


@pytest.mark.parametrize(("method", "figure_names"), [("tesla", ["augmentations", "features"]), ("tent", ["features"])])
def test_inspect_writes_the_figures_that_apply_to_the_method(method, figure_names, tmp_path):
    invoke_command(inspect, method, "--limit", 30, "--out", tmp_path)
    files = sorted(tmp_path.glob("*.png"))
    assert [file.stem for file in files] == [f"mnist-demo-{method}-{name}" for name in figure_names]
    assert all(len(Image.open(file).getcolors(1 << 20)) > 100 for file in files)
