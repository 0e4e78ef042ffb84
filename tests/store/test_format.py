"""Test the stored format, and that pandas_rows pandas can read it."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sklearn import metrics
from workspace import make_method_source

import bench
from bench.store.cell_file import FORMAT_VERSION


def test_plain_pandas_opens_a_cell_and_a_whole_store(workspace):
    rows = workspace.run_sweep("bn,natural", severities="4,5")
    pandas_rows = pd.read_parquet("results/cells")
    cell_columns = ["method", "dataset", "model", "corruption", "severity", "seed", "recipe", "weights"]
    assert set(pandas_rows) >= {*cell_columns, "sample", "step", "label", "prediction", "confidence"}
    assert pandas_rows.equals(rows[pandas_rows.columns]) and rows.equals(bench.load())
    description = json.loads(pq.read_metadata(min(workspace.get_file_signatures())).metadata[b"bench"])
    assert (description["format"], description["cell"]["method"], description["cell"]["n"]) == (
        FORMAT_VERSION,
        "bn",
        20,
    )
    run = description["run"]
    assert run["seconds"] > 0 and run["peak_memory_mb"] > 0 and "CPU" in run["hardware"] and run["versions"]["torch"]


def test_the_rows_give_scikit_learn_s_metrics_without_a_rerun(workspace):
    body = """
        for images in stream:
            logits = 9 * model(images)
            columns = logits.double().softmax(1).T
            yield bench.Prediction(logits, notes={str(label): column for label, column in enumerate(columns)})
    """
    workspace.write_plugin(make_method_source("mine", body))
    rows = workspace.run_sweep("mine", limit=100)
    probabilities, classes = rows.filter(like="note_").to_numpy(), {"labels": range(10)}
    expected = {
        "accuracy": 100 * metrics.accuracy_score(rows.label, probabilities.argmax(1)),
        "top5": 100 * metrics.top_k_accuracy_score(rows.label, probabilities, k=5, **classes),
        "nll": metrics.log_loss(rows.label, probabilities, **classes),
        "brier": np.square(probabilities - np.eye(10)[rows.label]).sum(1).mean(),
    }
    (result,) = workspace.store.read_results()
    assert {name: result.get_metric(name) for name in expected} == pytest.approx(expected, rel=1e-5)
    assert rows.confidence.tolist() == pytest.approx(probabilities.max(1), rel=1e-5)


def test_stores_merge_by_copying_and_a_cell_outranks_its_failure(workspace, monkeypatch):
    workspace.write_plugin(make_method_source("mine", "os.environ['LICENSE']\nyield from map(model, stream)"))
    with pytest.raises(bench.CellsFailed):
        workspace.run_sweep("natural,mine,ttt", results="one")
    monkeypatch.setenv("LICENSE", "1")
    workspace.run_sweep("mine,tent", results="other")
    for store in ("other", "one"):
        shutil.copytree(store, "results", dirs_exist_ok=True)
    assert workspace.get_statuses() == [("natural", "ok"), ("mine", "ok"), ("ttt", "n/a"), ("tent", "ok")]
    assert workspace.run_and_list_computed("natural,mine,tent") == []


def test_cell_files_alone_are_a_store(workspace):
    rows = workspace.run_sweep("natural,tent")
    shutil.copytree("results/cells", "bare/cells")
    assert bench.load("bare").equals(rows)


def test_a_later_format_asks_for_an_upgrade_and_is_not_overwritten(workspace, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("bench.store.cell_file.FORMAT_VERSION", FORMAT_VERSION + 1)
        workspace.run_sweep("natural")
    files_before = workspace.get_file_signatures()
    for action in (bench.load, lambda: workspace.run_sweep("natural")):
        with pytest.raises(bench.BenchError, match="Upgrade ttabench"):
            action()
    assert workspace.get_file_signatures() == files_before


def test_any_name_stays_text_and_inside_the_store(workspace):
    names = ["../up", "Ünï/c:ode", "CON", "Mine", "mine", "[bold]$(x)"]
    workspace.write_plugin(*map(make_method_source, names))
    assert workspace.run_sweep(names).method.unique().tolist() == names
    assert len(list(workspace.store.directory.glob("cells/*/*.parquet"))) == len(names)
