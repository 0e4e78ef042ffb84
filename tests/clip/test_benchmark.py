"""`python -m benchmarks.clip` runs every workload."""

import runpy
from pathlib import Path


def test_benchmark_fills_its_table(tiny_clip, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))  # the benchmark overwrites it
    benchmark, path = runpy.run_module("benchmarks.clip"), tmp_path / "table.md"
    arguments = ["--model", tiny_clip, "--scale", "0.01", "--images", "2", "--device", "cpu", "--output", str(path)]
    benchmark["main"](arguments, standalone_mode=False)
    rows = [line.strip("| ").split(" | ") for line in path.read_text("utf-8").splitlines()[-3:]]
    assert [(name, goal) for name, goal, _ in rows] == [
        (entry.name, f"{entry.goal}×") for entry in benchmark["WORKLOADS"]
    ]
    assert all(float(milliseconds.replace(",", "")) > 0 for _, _, milliseconds in rows)
