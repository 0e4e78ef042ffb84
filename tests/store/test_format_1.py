"""Test that the first stored format still opens. Never regenerate the files in format-1/."""

import lzma
from pathlib import Path

import pandas as pd
import pytest
import torch

import bench
from bench.data.catalog import open_dataset
from bench.models.source import load_source_model
from bench.report.summary import open_results
from bench.store.metrics import TASK_METRICS
from bench.store.store import Store

FIXTURE_DIRECTORY = Path(__file__).with_name("format-1")
STORE_DIRECTORY = FIXTURE_DIRECTORY / "store"


def test_every_cell_has_its_status_and_description():
    results = Store(STORE_DIRECTORY).read_results()
    assert [(result.cell.method, result.cell.corruption, result.cell.n, result.status) for result in results] == [
        ("natural", "clean", 12, "ok"),
        ("noted", "shot_noise", 12, "ok"),
        ("broken", "shot_noise", 12, "failed"),
        ("ttt++", "shot_noise", 12, "n/a"),
        ("bn", "shot_noise", 12, "missing"),
        ("tent", "various", 24, "ok"),
        ("noted", "clean", 2, "ok"),
    ]
    assert results[1].cell.overrides == {"weight": 2} and "without taking a batch" in results[2].reason


def test_every_row_and_metric_reads_back():
    loaded = bench.load(STORE_DIRECTORY)
    assert len(loaded) == 50
    for result in (result for result in Store(STORE_DIRECTORY).read_results() if result.path):
        expected = pd.read_parquet(result.path)
        rows = loaded.loc[loaded.key == result.cell.key, expected.columns].reset_index(drop=True)
        pd.testing.assert_frame_equal(rows, expected, check_dtype=False)
        recomputed = {name: TASK_METRICS[result.cell.task][name].compute(result.read_rows()) for name in result.metrics}
        assert recomputed == pytest.approx(result.metrics) and "accuracy" in recomputed


@pytest.mark.parametrize("format_name", ["markdown", "latex", "csv"])
def test_the_store_and_its_summary_render_alike(workspace, format_name):
    summary = FIXTURE_DIRECTORY / "summary.jsonl"
    texts = [
        workspace.invoke_cli("report", "--results", str(path), "--format", format_name).stdout
        for path in (STORE_DIRECTORY, summary)
    ]
    assert sorted(texts[0].splitlines()) == sorted(texts[1].splitlines())
    assert "91." in texts[0] and "33." in texts[0] and len(open_results(summary)) == 8


def test_the_checkpoint_loads_whole_and_predicts_as_it_did(workspace):
    Path("student.safetensors").write_bytes(
        lzma.decompress((FIXTURE_DIRECTORY / "student.safetensors.xz").read_bytes())
    )
    source = load_source_model("student.safetensors", open_dataset("mnist-demo", Path()).metadata)
    assert source.recipe == "ttcp++" and source.model.get_capabilities() >= {"rotation", "autoencoder", "batchnorm"}
    assert source.model.reconstruct(torch.zeros(1, 1, 28, 28)).shape == (1, 1, 28, 28)
    actual = workspace.run_sweep("natural", models="student.safetensors", corruptions="clean", limit=12)
    expected = bench.load(STORE_DIRECTORY, methods="natural")
    columns = ["weights", "sample", "label", "prediction", "confidence"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=1e-4)
