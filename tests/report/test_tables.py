"""Test the layouts, entries, captions and footnotes of tables."""

import subprocess
import sys

import numpy as np
import pytest
from markdown_it import MarkdownIt

from bench.schema.corruption_groups import BENCHMARK, EXTRA


def test_auto_layout_has_one_table_per_corruption_and_a_summary(store):
    for corruption, start in ("shot_noise", 70), ("gaussian_noise", 60):
        for severity in 1, 2:
            store.add(start - 10 * severity, corruption=corruption, severity=severity)
            store.add(55, method="tent", corruption=corruption, severity=severity)
    gaussian, shot, summary = store.read_tables()
    assert gaussian == {
        "1": {"natural": "50.0", "tent": "**55.0**"},
        "2": {"natural": "40.0", "tent": "**55.0**"},
        "Mean 1–2": {"natural": "45.0", "tent": "**55.0**"},
    }
    assert shot["Mean 1–2"] == {"natural": "**55.0**", "tent": "**55.0**"}
    assert summary["natural"] == {"gaussian_noise": "45.0", "shot_noise": "**55.0**", "Mean of 2": "50.0"}
    first, second = store.read_tables("--layout", "corruption", "--metric", "error")
    assert first["natural"] == {"gaussian_noise": "50.0", "shot_noise": "**40.0**", "Mean of 2": "**45.0**"}
    assert second["tent"]["Mean of 2"] == "**45.0**"


def test_equal_means_tie_regardless_of_summation_order(store):
    for method, accuracies in ("a", (90.1, 90.2, 90.4, 90.3)), ("b", (90.3, 90.4, 90.2, 90.1)):
        for severity, accuracy in enumerate(accuracies, 1):
            store.add(accuracy, method=method, severity=severity, n=1000)
    assert store.read_tables()[0]["Mean 1–4"] == {"a": "**90.2**", "b": "**90.2**"}


def test_incomplete_entries_show_status_and_reason_and_have_no_mean(store):
    for method in "a", "b", "c", "d":
        store.add(50, method=method, severity=1)
    store.add(method="a", severity=2)
    store.add(method="b", severity=2, failed="out of memory")
    store.add(method="c", severity=2, not_applicable="too small")
    (table,) = store.read_tables()
    assert table["2"] == table["Mean 1–2"] == {"a": "missing", "b": "FAILED", "c": "n/a", "d": "missing"}
    text = store.report()
    assert "failed: b at gaussian_noise 2: out of memory." in text
    assert "n/a: c at gaussian_noise 2: too small." in text
    assert "missing: d at gaussian_noise 2: not requested." in text


def test_seeds_produce_a_standard_deviation_and_a_missing_seed_prevents_the_mean(store):
    for seed, accuracy in enumerate((50, 52, 57)):
        store.add(accuracy, seed=seed)
    store.add(90, method="tent")
    (table,) = store.read_tables()
    assert table == {"natural": {"gaussian_noise": "53.0 ± 3.6"}, "tent": {"gaussian_noise": "missing"}}
    assert "tent at gaussian_noise 5 (seeds 1–2)" in store.report()
    assert store.read_tables("--seeds", "0")[0]["tent"] == {"gaussian_noise": "**90.0**"}


def test_no_mean_over_corruptions_with_unequal_severities(store):
    store.add(50, severity=1)
    store.add(40, severity=2)
    store.add(30, corruption="fog", severity=2)
    assert store.read_tables()[-1]["natural"] == {
        "gaussian_noise": "45.0",
        "fog 2": "30.0",
        "Mean of 2": "missing",
    }


@pytest.mark.parametrize("benchmark", [BENCHMARK, BENCHMARK[2:5]])
def test_clean_and_validation_corruptions_are_excluded_from_the_benchmark_mean(store, benchmark):
    store.add(100, corruption="clean", severity=0, generated=False)
    for name in (*EXTRA, *benchmark):
        store.add(40 if name in BENCHMARK else 80, corruption=name)
    (table,) = store.read_tables()
    row = table["natural"]
    assert (row["clean"], row[f"Mean of {len(benchmark)}"], row["Mean of 4"]) == ("100.0", "40.0", "80.0")
    assert len(row) == len(benchmark) + 7
    assert "Mean of 4: speckle_noise, gaussian_blur, spatter, saturate." in store.report()


@pytest.mark.parametrize(
    "change",
    [
        {"dataset": "other", "data": "e"},
        {"dataset_identity": "abcdef", "data": "e"},
        {"generated": False, "data": "e"},
        {"model": "other", "weights": "3333333333"},
        {"n": 100},
        {"order": "file"},
        {"stream": "continual"},
        {"protocol": "multi-pass", "epochs": 2},
        {"precision": "bf16"},
        {"device": "cuda"},
    ],
    ids=str,
)
def test_different_conditions_get_a_separate_table_and_caption(store, change):
    store.add(50)
    store.add(60, method="tent", **change)
    assert [list(table) for table in store.read_tables()] == [["natural"], ["tent"]]
    first, second = (
        [line for line in part.splitlines() if "|" not in line] for part in store.report().split("###")[1:]
    )
    assert "Settings as above." not in second or first[0] != second[0]


def test_recipes_share_a_table_and_state_their_weights(store):
    store.add(50)
    store.add(method="bn", weights="", not_applicable="no BatchNorm")
    store.add(60, method="jt", recipe="jt", weights="2222222222")
    (table,) = store.read_tables()
    assert list(table) == ["natural", "bn", "jt"]
    assert "training recipe natural, hash 11111111 (natural); training recipe jt, hash 22222222 (jt)." in store.report()


def test_different_weights_overrides_and_batch_sizes_are_labeled(store):
    store.add(10)
    store.add(20, weights="3333333333")
    store.add(30, method="tent", recipe="jt", parameters={"lr": 1})
    store.add(40, method="tent", recipe="jt", parameters={"lr": 2}, overrides={"lr": 2})
    store.add(50, method="tent", recipe="jt", parameters={"lr": 1}, batch_size=7)
    assert {label: row["gaussian_noise"] for label, row in store.read_tables()[0].items()} == {
        "natural (weights 11111111)": "10.0",
        "natural (weights 33333333)": "20.0",
        "tent (batch size 20)": "30.0",
        "tent lr=2 (batch size 20)": "40.0",
        "tent (batch size 7)": "**50.0**",
    }


def test_completed_cell_replaces_an_earlier_not_applicable_cell(store):
    store.add(weights="", not_applicable="no BatchNorm")
    store.add(50)
    assert store.read_tables() == [{"natural": {"gaussian_noise": "50.0"}}]


@pytest.mark.parametrize("edit", [{"method_code": "py3.11-b"}, {"parameters": {"lr": 2}}, {"model_code": "py3.11-n"}])
def test_cells_from_before_an_edit_are_outdated(store, edit):
    store.add(50, severity=1)
    store.add(50, severity=2)
    store.add(70, severity=2, **edit)
    assert [row["natural"] for row in store.read_tables()[0].values()] == ["outdated", "70.0", "outdated"]
    store.add(50, severity=2)
    assert store.read_tables()[0]["Mean 1–2"] == {"natural": "50.0"}


def test_caption_comes_from_the_description(store):
    store.add(50, generated=False, notes=["A small teacher."], dataset_defaults={"copies": 4})
    text = store.report()
    for part in (
        "n = 200, released",
        "seed 0",
        "shuffled",
        "size 20",
        "fp32",
        "copies=4 (natural)",
        "A small teacher.",
    ):
        assert part in text


def test_collapse_is_reported_for_online_methods(store):
    labels = store.make_rows(store.add(), 100)["label"]
    rows = {"prediction": np.where(np.arange(200) < 125, labels, 3)}
    store.add(100, rows=rows)
    store.add(100, rows=rows, method="tent", state="online")
    assert [line for line in store.report().splitlines() if "collapsed" in line] == [
        "- tent collapsed to one class at step 6 of gaussian_noise 5 (seed 0)."
    ]


def test_costs_from_two_machines_are_not_ranked(store):
    store.add(50)
    store.add(50, method="tent", run={"seconds": 3.0})
    assert [row["gaussian_noise"] for row in store.read_tables("--metric", "time")[0].values()] == [
        "**5.000**",
        "15.000",
    ]
    store.add(50, method="bn", run={"hardware": "another"})
    assert "**" not in store.report("--metric", "memory")


def test_mce_is_a_mean_of_ratios_of_sums(store):
    errors = {("fog", 1): (10, 10), ("fog", 2): (30, 10), ("snow", 1): (50, 50), ("snow", 2): (50, 40)}
    for (name, severity), (reference, error) in errors.items():
        store.add(100 - error, method="tent", state="online", corruption=name, severity=severity)
        store.add(100 - reference, corruption=name, severity=severity)
    (table,) = store.read_tables("--metric", "mce")
    assert table["tent"] == {"snow": "**90.0**", "fog": "**50.0**", "Mean of 2": "**70.0**"}
    assert "--baseline" in store.report("--metric", "mce", "--methods", "tent", exit_code=1)


def test_mce_on_imagenet_c_is_relative_to_alexnet_and_needs_five_severities(store):
    for severity in range(1, 6):
        store.add(50, dataset="imagenet-c", generated=False, corruption="brightness", severity=severity)
    assert store.read_tables("--metric", "mce")[0]["natural"] == {"brightness": f"{50 / 0.564592:.1f}"}
    assert store.read_tables("--metric", "mce", "--severities", "5")[0]["natural"] == {"brightness": "n/a"}


def test_names_are_escaped_in_markdown(store):
    name = r"_a|*b*<i>[c](d)`e`\&amp;~~f~~_"
    store.add(method=name, failed="line\n# next \x1b[31m")
    text = store.report()
    tokens = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text"}
    assert name in [child.content for child in inline]
    assert "\x1b" not in text


def test_filters_accept_groups_and_ranges(store):
    for name in "shot_noise", "speckle_noise", "fog":
        for severity in 1, 2, 3:
            store.add(50, corruption=name, severity=severity)
    (table,) = store.read_tables("--corruptions", "noise", "--severities", "2-3")
    assert list(table) == ["2", "3", "Mean 2–3"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--methods natral", "Did you mean 'natural'"),
        ("--corruptions nois", "Did you mean 'noise'"),
        ("--severities 4", "Choose from: 5"),
        ("--seeds x", "non-negative integers"),
        ("--metric acuracy", "Did you mean 'accuracy'"),
        ("--format latx", "Did you mean 'latex'"),
        ("--layout severty", "Did you mean 'severity'"),
        ("--baseline natral", "Did you mean 'natural'"),
        ("--published resnet62", "Did you mean 'resnet26'"),
        ("--paired-ties --metric ece", "mean over images"),
        ("--methods tent --corruptions noise", "Leave one out"),
    ],
)
def test_invalid_flags_raise_an_error_and_preserve_the_output_file(store, tmp_path, flags, message):
    store.add(50)
    store.add(50, method="tent", corruption="fog")
    (tmp_path / "table.md").write_text("earlier")
    assert message in store.report(*flags.split(), "--out", tmp_path / "table.md", exit_code=1)
    assert (tmp_path / "table.md").read_text() == "earlier"


def test_text_report_imports_no_slow_library(store):
    store.add(50, state="online")
    script = (
        "import sys; from bench.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "sys.exit(' '.join({'torch', 'pandas', 'matplotlib', 'scipy.ndimage'} & set(sys.modules)) or 0)"
    )
    completed = subprocess.run(
        [sys.executable, "-c", script, "report", "--results", store.directory], capture_output=True
    )
    assert (completed.returncode, completed.stderr) == (0, b"")
    assert b"50.0" in completed.stdout
