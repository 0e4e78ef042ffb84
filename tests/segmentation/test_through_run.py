"""Test segmentation end to end, from the command line to the report."""

import io
from itertools import product

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from data.samples import save_image

import bench
from bench.cli import main
from bench.diagnostics.contract import check_method
from bench.presets import describe, read_preset
from bench.report.published import read_published_records
from bench.utils.errors import BenchError

METHODS = ["natural", "bn", "tent", "pl", "cotta", "opttta", "tesla"]
PRESET_NAMES = [name for name, _ in describe() if name.startswith("tesla-segmentation:")]
FAST_HYPERPARAMETERS = {
    "cotta": {"views": 3},
    "opttta": {"operations": 6, "steps": 1, "views": 1},
    "tesla": {"views": 1},
}
THRESHOLD_MODEL_SOURCE = """
from torch import nn

def make_model():
    layer = nn.Conv2d(1, 2, 1).requires_grad_(False)
    layer.weight[:, 0, 0, 0], layer.bias[:] = layer.weight.new([-9, 9]), layer.bias.new([4.5, -4.5])
    return nn.Sequential(nn.BatchNorm2d(1), layer)
"""


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(THRESHOLD_MODEL_SOURCE)
    return tmp_path


def invoke_cli(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.stderr if exit_code else result.stdout


def read_cells(*flags):
    return pd.read_csv(io.StringIO(invoke_cli("report", "--format", "csv", *flags)))


@pytest.fixture
def scan_options(working_directory):
    """Options for slices whose top two rows are bright. Patient a's masks mark both; b's are wider and mark one."""
    for patient, slice_count, mask_height, width in ("a", 3, 2, 8), ("b", 2, 1, 12):
        for index in range(slice_count):
            row_indices = np.arange(8)[:, None].repeat(width, 1)
            save_image(working_directory / f"scans/images/{patient}/{index}.png", np.uint8(255 * (row_indices < 2)))
            save_image(
                working_directory / f"scans/masks/{patient}/{index}.png",
                np.uint8(np.where(row_indices == 7, 9, row_indices < mask_height)),
            )
    return {"datasets": "masks:scans:ignore=9", "models": "net.py:make_model", "device": "cpu"}


def test_pixel_counts_reach_parquet_and_every_report_format(scan_options, working_directory):
    rows = bench.run(methods="natural,tent,shot,ttt", **scan_options).query("method == 'natural'")
    sums = rows.groupby("volume")[["labelled_0", "labelled_1", "predicted_1", "correct_1"]].sum()
    assert sums.to_numpy().tolist() == [[120, 48, 48, 48], [144, 24, 48, 24]]
    assert pd.read_parquet(next(working_directory.glob("results/cells/natural/*"))).correct_1.sum() == 72
    table = read_cells().set_index("method")
    assert table.loc["natural", ["dice", "dice_std"]].tolist() == pytest.approx([250 / 3, 50 / 3])
    assert table.miou["natural"] == pytest.approx(50 * (240 / 264 + 72 / 96))
    assert table.reason[["shot", "ttt"]].tolist() == ["does not support segmentation"] * 2
    invoke_cli("report", "--out", "summary.jsonl")
    for results, format in product(["results", "summary.jsonl"], ["markdown", "latex"]):
        assert "83.3" in invoke_cli("report", "--results", results, "--format", format)
    assert "The slices have 2 sizes" in invoke_cli("report")
    assert 'alt="Figure: overlay"' in invoke_cli("report", "--format", "html")
    assert "83.3" in invoke_cli("report", "--format", "html", "--results", "summary.jsonl")
    assert "Volumes better / worse against natural" in invoke_cli("report", "--baseline", "natural")
    assert "on the 2 volumes in common" in invoke_cli("diff", "results", "results")
    assert "has no ece" in invoke_cli("report", "--metric", "ece", exit_code=1)


@pytest.mark.parametrize("stream", ["continual+recurring:2", "mixed", "episodic", "window:2", "timed", "volumes"])
def test_every_stream_reports_dice_per_corruption(stream, scan_options):
    corruption_options = {"corruptions": "clean,contrast", "severities": 5}
    bench.run(methods="natural,tent", stream=f"reset,{stream}", **corruption_options, **scan_options)
    dice = read_cells("--methods", "natural").groupby("corruption").dice.agg(list)
    assert dice["clean"] == pytest.approx([250 / 3] * 2) and dice["contrast"] == [0, 0]
    assert "tent" in invoke_cli("report")


def test_stream_for_the_other_task_is_rejected(scan_options):
    with pytest.raises(BenchError, match="sorted is for classification"):
        bench.run(methods="natural", stream="sorted", **scan_options)
    with pytest.raises(BenchError, match="volumes is for segmentation"):
        bench.run(methods="natural", stream="volumes")


def test_image_level_logits_are_rejected(scan_options, working_directory):
    (working_directory / "invalid.py").write_text(
        "import bench\n@bench.method('invalid', tasks=['segmentation'])\n"
        "def adapt(model, stream):\n    for images in stream:\n        yield model(images).mean((2, 3))\n"
    )
    with pytest.raises(bench.CellsFailed, match=r"yield \(\d, 2, 8, \d+\)"):
        bench.run(methods="invalid", plugin="invalid.py", **scan_options)


def test_training_requires_one_image_size_and_then_converges(scan_options):
    train = "train", "--dataset", scan_options["datasets"], "--model", "unet8", "--epochs", 40, "--lr", 0.01
    assert "2 sizes. Give `bench train` a --size" in invoke_cli(*train, exit_code=1)
    invoke_cli(*train, "--size", 32)
    bench.run(methods="natural", **scan_options | {"models": "unet8"})
    assert read_cells().dice[0] > 70


@pytest.mark.parametrize("method", METHODS)
def test_method_passes_contract_checks(method, digit_unet, monkeypatch):
    monkeypatch.setattr("bench.diagnostics.contract.IMAGE_COUNT", 8)  # a full batch, and a last one with one image
    overrides = {method: FAST_HYPERPARAMETERS[method]} if method in FAST_HYPERPARAMETERS else {}
    assert [result for result in check_method(method, datasets="mnist-masks", set=overrides) if result.failure] == []


@pytest.mark.parametrize("preset_name", PRESET_NAMES)
def test_every_quick_preset_runs(preset_name, digit_unet):
    flags = "--preset", f"{preset_name}:quick", "--limit", 2
    invoke_cli("run", *flags, "--device", "cpu")
    preset, table = read_preset(preset_name), read_cells(*flags)
    assert len(table) == len(preset["methods"]) * len(preset.get("protocol", [1])) and table.miou.notna().all()


def test_presets_cover_every_published_cell():
    preset_cells = {
        cell
        for preset in map(read_preset, PRESET_NAMES)
        for cell in product(preset["datasets"], preset["methods"], preset.get("protocol", ["one-pass"]))
    }
    protocols = {"N-O": "one-pass", "N-M": "multi-pass"}
    records = [record for record in read_published_records() if record["metric"] in ("dice", "miou")]
    assert len(records) == 30
    assert {(record["dataset"], record["method"], protocols[record["protocol"]]) for record in records} <= preset_cells


def test_published_dice_appears_in_the_report(working_directory):
    nibabel = pytest.importorskip("nibabel")
    for site, name in product(["UCL", "BIDMC", "HK"], ["Case00", "Case00_segmentation"]):
        (working_directory / "prostate" / site).mkdir(parents=True, exist_ok=True)
        voxels = np.eye(2, dtype=np.int16)[..., None].repeat(2, 2)
        nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), working_directory / "prostate" / site / f"{name}.nii.gz")
    rows = bench.run(
        methods="bn", datasets="prostate", models="net.py:make_model", stream="volumes", data_dir=working_directory
    )
    assert rows.groupby("step").volume.agg(set).map(len).tolist() == [1, 1, 1]
    (line,) = (line for line in invoke_cli("report", "--published", "unet").splitlines() if "Tomar" in line)
    assert "72.1†" in line and "15.2†" in line
