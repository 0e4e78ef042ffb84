"""Update policies, and the reports on a whole stream."""

import io

import numpy as np
import pandas as pd
import pytest
from support import compute_accuracy
from workspace import make_method_source

import bench

TWO_DOMAINS = {"corruptions": "gaussian_noise,impulse_noise", "limit": 24}
# Predicts the number of batches that it has learned from, up to 9.
COUNTING = """
update_count = 0
predict = stream.probe = lambda images: 5 * torch.eye(10)[min(update_count, 9)].expand(len(images), 10)
for images in stream:
    for _ in range(passes):
        model(images)
    logits = predict(images)
    update_count += 1
    yield logits
"""
DEEP = """
from torch import nn

def deep():
    layers = nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 10, 28), nn.Flatten()
    return nn.Sequential(*layers)
"""
COLLAPSING = """
for step, images in enumerate(stream):
    if step == 20:
        model.head.bias.data[3] = 1000
    yield model(images) if step >= 20 else torch.rand(len(images), 10)
"""


@pytest.fixture
def counting(workspace):
    workspace.write_plugin(make_method_source("counting", COUNTING, parameters="passes=1"))
    return lambda stream, **changes: workspace.run_sweep("counting", stream=stream, **TWO_DOMAINS | changes)


@pytest.mark.parametrize(
    ("stream", "expected_labels"),
    [("reset", [0, 1, 2, 0, 1, 2]), ("continual", [0, 1, 2, 3, 4, 5]), ("continual+episodic", [0] * 6)],
)
def test_state_persists_according_to_the_stream(counting, stream, expected_labels):
    assert counting(stream).prediction.tolist() == np.repeat(expected_labels, 8).tolist()


def test_a_window_adapts_when_all_its_images_are_new(workspace, counting):
    rows = counting("continual+window:5")
    assert rows.step.tolist() == list(range(48))
    assert rows.prediction[4:].tolist() == [step // 5 for step in range(4, 48)]
    source = workspace.run_sweep("natural", stream="continual", **TWO_DOMAINS)
    assert rows.confidence[:4].tolist() == pytest.approx(source.confidence[:4].tolist())


def test_a_window_normalizes_an_image_with_those_before_it(workspace):
    windowed = workspace.run_sweep("bn", stream="window:8", limit=24).confidence.to_numpy()
    assert windowed[7::8] == pytest.approx(workspace.run_sweep("bn", limit=24).confidence.to_numpy()[7::8])
    assert windowed[15] != pytest.approx(workspace.run_sweep("natural", limit=24).confidence[15])


@pytest.mark.parametrize(("passes", "budget", "period"), [(1, 1, 1), (3, 1, 3), (4, 2, 2), (2, 8, 1)])
def test_a_slow_method_misses_batches(counting, passes, budget, period):
    rows = counting(f"continual+timed:{budget}", set={"counting.passes": passes})
    assert rows.missed[::8].tolist() == [step % period > 0 for step in range(6)]
    assert rows.prediction[::8].tolist() == [-(-step // period) for step in range(6)]


def test_tent_costs_two_passes_and_bn_one(workspace):
    workspace.write_file("deep.py", DEEP)
    rows = workspace.run_sweep("bn,tent", models="deep.py:deep", stream="timed", limit=32)
    assert rows.groupby("method", observed=True).missed.mean().to_dict() == {"bn": 0, "tent": 0.5}


def test_measuring_forgetting_changes_no_prediction(workspace):
    measured, plain = (
        workspace.run_sweep("tent,rotta", stream=stream, limit=80) for stream in ("forgetting:30", "reset")
    )
    assert measured.confidence.tolist() == plain.confidence.tolist()


def test_tables_by_shift_collapse_and_forgetting_come_from_the_rows(workspace):
    workspace.write_plugin(make_method_source("collapsing", COLLAPSING))
    rows = workspace.run_sweep("collapsing", stream="recurring:2", **TWO_DOMAINS | {"limit": 80})
    table = pd.read_csv(io.StringIO(workspace.invoke_cli("report", "--format", "csv").stdout))
    for name, group in rows.groupby("corruption", observed=True):
        assert table.accuracy[table.corruption == name].item() == pytest.approx(compute_accuracy(group), abs=0.01)
    assert set(bench.load(corruptions="impulse_noise").corruption) == {"impulse_noise"}

    clean = workspace.run_sweep("natural", corruptions="clean", limit=80, results="clean")
    before, after = compute_accuracy(clean), 100 * (clean.label == 3).mean()
    report = workspace.invoke_cli("report").stdout
    table_row = [line for line in report.replace("*", "").splitlines() if line.startswith("| collapsing")][-1]
    expected = [compute_accuracy(rows[:160]), compute_accuracy(rows[160:]), before, after, before - after]
    assert [float(text.strip(" ↓↑")) for text in table_row.split("|")[2:-1]] == pytest.approx(expected, abs=0.051)
    assert "step 20" in report
    workspace.invoke_cli("report", "--out", "summary.jsonl")
    assert workspace.invoke_cli("report", "--results", "summary.jsonl").stdout == report


def test_memory_stays_flat_along_a_stream(workspace):
    """Count live objects, because the resident size also depends on the allocator."""
    watching = """
    for step, images in enumerate(stream):
        if step == 0:
            tracemalloc.start()
        logits = model(images)
        if step in (256, 896):
            gc.collect()
            tensors = sum(value.nbytes for value in gc.get_objects() if type(value) is torch.Tensor)
            live_bytes = tensors + tracemalloc.get_traced_memory()[0]
        note = torch.full((len(images),), live_bytes if step >= 256 else 0)
        yield bench.Prediction(logits, notes={"live_bytes": note})
    tracemalloc.stop()
    """
    workspace.write_plugin("import gc, tracemalloc", make_method_source("watching", watching))
    rows = workspace.run_sweep("watching", stream="recurring:180", limit=1000, batch_size=200)
    early, late = (rows.note_live_bytes[rows.step == step].max() for step in (256, 896))
    assert late - early < 500_000 < early  # the rows in between take 6 MB
