"""Test a store, a summary and a checkpoint that commit 5663068 wrote on Python 3.11. Never regenerate these files."""

import io
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from workspace import make_method_source

import bench

FIXTURE_DIRECTORY = Path(__file__).with_name("commit-5663068")
STORE_DIRECTORY = FIXTURE_DIRECTORY / "store"
SUMMARY_PATH = FIXTURE_DIRECTORY / "summary.jsonl"


def run_command(workspace, *arguments):
    result = workspace.invoke_cli(*map(str, arguments))
    assert result.exit_code == 0, result.output
    return result.stdout


def test_load_returns_every_stored_row():
    predictions = bench.load(STORE_DIRECTORY)
    assert predictions.groupby("method").size().to_dict() == {"natural": 20, "scaled": 20, "tent": 40, "bn": 4}
    for path in STORE_DIRECTORY.glob("cells/*/*.parquet"):
        expected = pd.read_parquet(path)
        actual = predictions.loc[predictions.key == path.stem.rpartition("-")[2], expected.columns]
        pd.testing.assert_frame_equal(actual.reset_index(drop=True), expected, check_dtype=False)


@pytest.mark.parametrize("source", [STORE_DIRECTORY, SUMMARY_PATH], ids=["store", "summary"])
def test_csv_has_every_value_of_the_original_report(workspace, source):
    expected = pd.read_csv(FIXTURE_DIRECTORY / "report.csv", keep_default_na=False)
    actual = pd.read_csv(
        io.StringIO(run_command(workspace, "report", "--results", source, "--format", "csv")), keep_default_na=False
    )
    assert set(expected.status) == {"ok", "failed", "n/a"}
    pd.testing.assert_frame_equal(actual[expected.columns], expected)


@pytest.mark.parametrize("format_name", ["markdown", "latex", "html", "summary"])
def test_store_and_summary_render_in_every_format(workspace, format_name):
    sources = [STORE_DIRECTORY] if format_name == "html" else [STORE_DIRECTORY, SUMMARY_PATH]  # figures are slow
    texts = {run_command(workspace, "report", "--results", source, "--format", format_name) for source in sources}
    if format_name == "summary":  # The stored summary has no curves of notes, which also changes its digest.
        texts = {re.sub(r',"digest":"\w+"|,"notes":\{[^{}]*\}', "", text) for text in texts}
    assert len(texts) == 1
    (text,) = texts
    for expected in "scaled", "expected failure", "needs a rotation head", "continual", "mnist-masks", "60.0":
        assert expected in text


def test_diff_pairs_every_finished_cell(workspace):
    assert run_command(workspace, "diff", STORE_DIRECTORY, STORE_DIRECTORY).count(" 0 of ") == 4
    assert run_command(workspace, "diff", STORE_DIRECTORY, SUMMARY_PATH).count("No setting differs.") == 4


def test_checkpoint_reproduces_the_stored_predictions(workspace):
    shutil.copy(FIXTURE_DIRECTORY / "digits.safetensors", ".")
    actual = workspace.run_sweep("natural", models="digits.safetensors", batch_size=10)
    expected = bench.load(STORE_DIRECTORY, methods="natural")
    columns = ["model", "recipe", "weights", "sample", "label", "prediction", "confidence"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4)


def test_a_new_run_extends_the_store(workspace):
    shutil.copy(FIXTURE_DIRECTORY / "digits.safetensors", ".")
    shutil.copytree(STORE_DIRECTORY, "results")
    workspace.write_plugin(make_method_source("mine"))
    workspace.run_sweep("natural,mine", models="digits.safetensors", batch_size=10)
    row_counts = bench.load().groupby("method").size().to_dict()
    assert row_counts == {"natural": 20, "scaled": 20, "tent": 40, "bn": 4, "mine": 20}
