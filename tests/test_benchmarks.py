"""The speed benchmark runs, at the smallest sizes."""

import multiprocessing
import os
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from bench.data.catalog import open_dataset
from bench.models.build import build_model


@pytest.fixture(autouse=True)
def importable_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])


def test_crashed_workload_does_not_stop_the_next(workspace, monkeypatch):
    from benchmarks.__main__ import main
    from benchmarks.workloads import Size, Workload

    size = Size(4, 1, 4)
    workloads = [Workload(method, "resnet20", 2, size, size) for method in ("crash", "natural")]
    monkeypatch.setattr("benchmarks.__main__.WORKLOADS", workloads)
    context = multiprocessing.get_context("forkserver")  # imports torch once for the three processes
    context.set_forkserver_preload(["bench.sweep"])
    monkeypatch.setattr("benchmarks.__main__.get_context", lambda _: context)
    monkeypatch.setenv("BENCH_CACHE", os.environ["BENCH_CACHE"])  # undoes the benchmark's change
    peers_path = workspace.write_file("peers.py", 'import os\nPEERS = {"peer": {"crash": lambda *_: os._exit(1)}}')
    arguments = ["--device", "cpu", "--peers", str(peers_path), "--output", "table.md"]
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert Path("table.md").read_text("utf-8") == result.stdout
    failed_row, timed_row = result.stdout.splitlines()[-2:]
    assert failed_row == "| crash/resnet20 | failed: BrokenProcessPool |"
    assert re.fullmatch(r"\| natural/resnet20 (\| [\d.e+]+ )+\| \d+% \| [\d.e+]+: [\d.×, ]+ \|  \|", timed_row)
    assert result.exit_code == 1


def test_table_keeps_the_other_rows_of_a_run_with_the_same_header(tmp_path):
    from benchmarks.table import TableFile

    def save_rows(caption, **rows):
        table = TableFile(tmp_path / "table.md", "CPU", caption, ["Workload", "fp32"])
        for name, entry in rows.items():
            table.save_row(name, [entry])
        return (tmp_path / "table.md").read_text("utf-8").removeprefix(table.header)

    save_rows("torch 2", bn="1", tent="2")
    assert save_rows("torch 2", bn="3") == "| bn | 3 |\n| tent | 2 |\n"
    assert save_rows("torch 3", bn="4") == "| bn | 4 |\n"


def test_every_baseline_predicts_one_label_per_image(monkeypatch):
    from benchmarks.baseline import BASELINES

    monkeypatch.setattr("benchmarks.baseline.WORKER_COUNT", 0)
    images = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
    metadata = open_dataset("cifar10", Path()).metadata
    for method in sorted(BASELINES.keys() - {"train"}):
        model = build_model("lenet-bn", metadata, pretext_task_count=1).eval()
        labels = BASELINES[method](model, images, 2)
        assert len(labels) == 2 and set(labels) <= set(range(10)), method
