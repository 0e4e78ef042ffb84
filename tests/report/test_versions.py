"""Test the rule that decides which results are current, on synthetic cells."""

import random
import shutil
from pathlib import Path

import pytest

import bench
from bench.hashing.inputs import hash_file
from bench.store.store import Store

NEW_CODE = {"method_code": "py3.11-b"}


def get_values(store):
    """Return each table of one column as {row label: text}."""
    return [{label: next(iter(row.values())) for label, row in table.items()} for table in store.read_tables()]


def get_statuses(directory):
    return [(result.status, result.reason.partition(";")[0]) for result in Store(directory).read_results()]


def merge_store(source, destination, subdirectory=""):
    shutil.copytree(source.directory / subdirectory, destination.directory / subdirectory, dirs_exist_ok=True)


def make_command(model="net.pt", dataset="folder:digits", limit=None):
    return ["bench", "run", "--models", model, "--datasets", dataset, *(["--limit", str(limit)] if limit else [])]


@pytest.mark.parametrize(
    ("edit", "expected_reason"),
    [
        (NEW_CODE, "the method's code changed"),
        ({"parameters": {"lr": 2}}, "the method's parameters changed"),
        ({"model_code": "py3.11-n"}, "the model's code changed"),
        ({"weights": "2222222222"}, "the model's weights changed"),
        ({"dataset_identity": "edited", "data": "e"}, "the dataset's files changed"),
        ({"images": "edited", "data": "e"}, "the images changed"),
    ],
    ids=str,
)
def test_an_edit_replaces_its_slot_and_outdates_other_tables(store, edit, expected_reason):
    store.add(50, n=100, command=make_command(limit=100))
    store.add(50, command=make_command(limit=200))
    current_cell = store.add(70, command=make_command(limit=200), **edit)
    assert get_values(store) == [{"natural": "outdated"}, {"natural": "70.0"}]
    assert f"outdated: natural: {expected_reason};" in store.report()
    assert set(bench.load(store.directory).key) == {current_cell.key}
    reasons = bench.load(store.directory, all_versions=True).groupby("key").outdated.first()
    assert sorted(reason.partition(";")[0] for reason in reasons) == ["", expected_reason, expected_reason]


def test_filtered_summary_preserves_outdated_statuses(store, tmp_path):
    store.add(50, n=100)
    store.add(70, **NEW_CODE)
    store.report("--limit", 100, "--out", tmp_path / "summary.jsonl")
    assert store.invoke_cli("report", "--results", tmp_path / "summary.jsonl") == store.report("--limit", 100)


def test_an_added_image_replaces_the_table(store):
    store.add(50, n=100, dataset_identity="before", command=make_command())
    store.add(70, n=200, dataset_identity="after", command=make_command())
    assert get_values(store) == [{"natural": "70.0"}]


def test_an_overwritten_checkpoint_outdates_every_method_and_dataset(store):
    store.add(50, method="tent", command=make_command())
    store.add(50, dataset="other", data="e", command=make_command(dataset="other"))
    store.add(70, weights="2222222222", command=make_command())
    assert [status for status, _ in get_statuses(store.directory)] == ["outdated", "outdated", "ok"]


def test_an_architecture_has_weights_per_recipe_and_dataset(store):
    store.add(50, command=make_command("lenet"))
    store.add(50, method="jt", recipe="jt", weights="2", command=make_command("lenet"))
    store.add(50, dataset="other", weights="3", command=make_command("lenet", "other"))
    assert get_statuses(store.directory) == [("ok", "")] * 3


def test_different_datasets_with_one_name_are_named_by_path(store):
    for directory in "a", "b":
        command = make_command(dataset=f"folder:{directory}/digits")
        store.add(50, dataset_identity=directory, data=directory, command=command)
    assert list(bench.load(store.directory, datasets="digits").dataset.unique()) == [
        "digits (folder:a/digits)",
        "digits (folder:b/digits)",
    ]


def test_hash_schemes_are_neither_compared_nor_averaged(store):
    store.add(50, severity=1)
    store.add(70, severity=2, method_code="py3.12-b", model_code="py3.12-n", harness_code="py3.12-i")
    (table,) = store.read_tables()
    assert [list(row.values()) for row in table.values()] == [["50.0", "missing"], ["missing", "70.0"], ["missing"] * 2]
    assert all(label.startswith("natural (version ") for label in table["1"])


@pytest.mark.parametrize("subdirectory", ["", "cells"], ids=["whole store", "cell files"])
@pytest.mark.parametrize("edit", [NEW_CODE, {"parameters": {"lr": 2}}, {"weights": "2222222222"}], ids=str)
def test_a_merged_version_has_a_separate_row_from_the_local_version(store, other_store, subdirectory, edit):
    for severity in 1, 2:
        store.add(50, severity=severity, command=make_command())
    other_store.add(70, severity=2, command=make_command(), **edit)
    merge_store(other_store, store, subdirectory)
    for _ in range(2):
        (table,) = store.read_tables()
        assert {label.rpartition(", ")[2]: text for label, text in table["Mean 1–2"].items()} == {
            "local)": "50.0",
            "merged)": "missing",
        }
        assert "outdated" not in store.report() and "**70.0**" in table["2"].values()
        assert bench.load(store.directory).groupby("version").key.nunique().sort_values().tolist() == [1, 2]
        store.add(50, severity=1, command=make_command())  # a later local run does not outdate it either


def test_a_merged_cell_of_the_same_version_joins_the_local_row(store, other_store):
    store.add(50, severity=1)
    other_store.add(50, severity=1)
    other_store.add(70, severity=2)
    merge_store(other_store, store)
    assert store.read_tables()[0]["Mean 1–2"] == {"natural": "60.0"}
    assert len(bench.load(store.directory)) == 400


def test_a_copied_store_continues_its_history_without_outdating_the_original(store, other_store):
    store.add(50, n=100)
    merge_store(store, other_store)
    other_store.add(70, **NEW_CODE)
    assert get_values(other_store) == [{"natural": "outdated"}, {"natural": "70.0"}]
    merge_store(other_store, store)
    assert get_statuses(store.directory) == [("ok", "")] * 2


def test_recorded_inputs_are_part_of_the_version(store, other_store):
    def make_run_record(version):
        return {"inputs": {"libraries": {"some-library": version}}}

    store.add(50, severity=1, run=make_run_record("1"))
    store.add(50, severity=2, run=make_run_record("2"))
    assert get_statuses(store.directory) == [("outdated", "the version of some-library changed"), ("ok", "")]
    other_store.add(50, severity=3, run=make_run_record("3"))
    merge_store(other_store, store)
    outdated, local, merged = store.read_results()
    assert (local.status, merged.status) == ("ok", "ok")
    assert outdated.cell.version == local.cell.version != merged.cell.version


def test_a_changed_input_file_is_a_cache_miss_until_it_is_restored(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("config.json").write_text("1")
    cell = store.add(50, run={"inputs": {"files": {"config.json": hash_file("config.json")}}})
    assert store.is_cached(cell)
    Path("config.json").write_text("22")
    assert not store.is_cached(cell) and bench.load(store.directory).empty
    assert get_statuses(store.directory) == [("outdated", "config.json changed")]
    store.add(failed="bad value")
    assert get_statuses(store.directory) == [("failed", "bad value")]
    Path("config.json").write_text("1")
    store.add()
    assert store.is_cached(cell) and get_statuses(store.directory) == [("ok", "")]


@pytest.mark.parametrize("seed", range(3))
def test_only_the_latest_version_of_each_store_is_current(store, other_store, seed):
    generator, latest_codes = random.Random(seed), {}
    for source in [store, other_store, *generator.choices([store, other_store], k=10)]:
        code = latest_codes[source] = f"py3.11-{generator.choice('abc')}"
        source.add(50, method_code=code, n=generator.choice([20, 40]), severity=generator.choice([1, 2]))
    local_keys = set(bench.load(store.directory).key)
    merged_keys = set(bench.load(other_store.directory).key)
    merge_store(other_store, store)
    assert set(bench.load(store.directory).key) == local_keys | merged_keys
    current_cells = [result.cell for result in store.read_results() if result.status == "ok"]
    assert {cell.method_code for cell in current_cells} == set(latest_codes.values())
    assert len({cell.version for cell in current_cells}) == len(set(latest_codes.values()))
