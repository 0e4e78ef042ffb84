"""A short sweep on real CIFAR-10 through the command line. CI runs it on every supported Python version."""

import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import bench
from bench.cli import main


def test_cifar10_sweep_matches_the_tent_repository_and_is_cached(
    oracle_data, checkpoints, oracles, tmp_path, monkeypatch
):
    arguments = [
        *("run", "--methods", "natural,bn,tent", "--datasets", "cifar10-c", "--device", "cpu"),
        *("--models", str(checkpoints / "cifar10-resnet20.safetensors"), "--data-dir", str(oracle_data)),
        *("--corruptions", "gaussian_noise", "--severities", "5", "--order", "file", "--limit", "2000"),
    ]

    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.parquet")}

    monkeypatch.chdir(tmp_path)
    process = subprocess.run([sys.executable, "-m", "bench", *arguments], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    table, modification_times = process.stdout, get_modification_times()
    assert len(modification_times) == 3
    rows = bench.load(tmp_path / "results")
    reference_logits = np.load(oracles / "resnet20-gaussian5.npz")
    for method, expected_accuracy in {"natural": 21.30, "bn": 57.85, "tent": 59.35}.items():
        method_rows = rows[rows.method == method]
        assert (method_rows.prediction == reference_logits[method].argmax(1)).mean() >= 0.995
        accuracy = 100 * (method_rows.prediction == method_rows.label).mean()
        assert accuracy == pytest.approx(expected_accuracy, abs=0.3)
        (table_row,) = (line for line in table.splitlines() if line.startswith(f"| {method} "))
        assert float(table_row.split("|")[2].strip(" *↓")) == pytest.approx(accuracy, abs=0.051)
    assert CliRunner().invoke(main, arguments, catch_exceptions=False).stdout == table
    assert get_modification_times() == modification_times
