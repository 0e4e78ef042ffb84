"""Test display names, column groups, ablations and the LaTeX options."""

import random
from pathlib import Path

import pytest

from bench.report.comparison_groups import build_comparison_groups

SPECIAL_NAME = r"<b>\input{x} & 5% $y$"
DEFAULTS = {"lr": 0.001, "flip": True}


@pytest.fixture
def write_preset(tmp_path):
    def write(text):
        (tmp_path / "paper.toml").write_text(text, "utf-8")
        return "--preset", tmp_path / "paper.toml"

    return write


def add_variant(store, accuracy, overrides=None, **changes):
    overrides = overrides or {}
    return store.add(accuracy, method="mine", parameters=DEFAULTS | overrides, overrides=overrides, **changes)


def add_two_corruptions(store, accuracy, **changes):
    store.add(accuracy, **changes)
    store.add(accuracy + 10, corruption="fog", **changes)


def test_preset_sets_names_and_order(store, write_preset):
    add_two_corruptions(store, 60, method="mine")
    add_two_corruptions(store, 40)
    flags = write_preset("""
        methods = ["natural", "mine"]
        [report]
        order.corruptions = ["fog"]
        names.methods = { natural = "Source", mine = "Ours" }
        names.corruptions = { gaussian_noise = "Gauss.", mean = "Mean" }
        names.models.lenet = "LeNet-5"
    """)
    (table,) = store.read_tables(*flags)
    assert [(label, list(row.items())) for label, row in table.items()] == [
        ("Source", [("fog", "50.0"), ("Gauss.", "40.0"), ("Mean", "45.0")]),
        ("Ours", [("fog", "**70.0**"), ("Gauss.", "**60.0**"), ("Mean", "**65.0**")]),
    ]
    assert "on digits, LeNet-5: severity 5" in store.report(*flags)
    assert store.report(*flags, "--baseline", "Source") == store.report(*flags, "--baseline", "natural")
    assert list(store.read_tables(*flags, "--methods", "mine,natural")[0]) == ["Ours", "Source"]
    assert "Ours" not in store.report(*flags, "--format", "csv")


def test_a_variant_can_be_renamed_but_remains_an_oracle(store, write_preset):
    add_variant(store, 60, {"lr": 0.1}, tuning="a search", oracle=True)
    flags = write_preset("""
        set.mine.lr = 0.1
        report.names.methods = { mine = "Ours", "mine (oracle)" = "Best" }
        [tuning]
        budget = 2
        metric = "accuracy"
        dataset = "digits"
        model = "lenet"
        stream = "reset"
        corruptions = []
        severities = []
        split = "test"
        images = 200
        seeds = [0]
        oracle = true
        methods.mine = { chosen = { lr = "0.1" }, trials = [], space = {} }
    """)
    add_variant(store, 60, {"lr": 0.1})  # the same values from an untuned run
    assert list(store.read_tables(*flags)[0]) == ["Best (oracle)"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("names.methods = { natural = 'A', tent = 'A' }", "natural and tent the same name"),
        ("names.metods.tent = 'A'", "Did you mean 'methods'"),
        ("names.tent = 'A'", "must have the type dict[str, dict[str, str]]"),
        ("order.methods = 'tent'", "must have the type"),
        ("caption = 3", "must have the type str, got 3"),
        ("provenance = 'no'", "must have the type bool"),
        ("column-groups = 'streem'", "Did you mean 'stream'"),
        ("environment = 'tabel'", "Did you mean 'table'"),
        ("label = 'a}\\input{b'", "--label accepts"),
        ("figure-width = 240", "from 2 to 20 inches"),
        ("ablation = 'tent'", "several settings of tent"),
    ],
)
def test_invalid_report_options_are_rejected(store, write_preset, options, message):
    store.add(50)
    store.add(60, method="tent")
    assert message in store.report(*write_preset(f"[report]\n{options}"), exit_code=1)


def test_streams_are_column_groups_with_separate_means_and_ranks(store):
    add_two_corruptions(store, 40)
    add_two_corruptions(store, 60, method="tent")
    add_two_corruptions(store, 80, method="bn")
    add_two_corruptions(store, 40, stream="dirichlet:0.1")
    add_two_corruptions(store, 20, method="tent", stream="dirichlet:0.1")
    assert store.read_tables("--column-groups", "stream", "--layout", "mean") == [
        {
            "natural": {"reset": "45.0", "dirichlet:0.1": "**45.0**"},
            "tent": {"reset": "65.0", "dirichlet:0.1": "25.0↓"},
            "bn": {"reset": "**85.0**", "dirichlet:0.1": "missing"},
        }
    ]
    (table,) = store.read_tables("--column-groups", "stream")
    assert list(table["tent"].values()) == ["60.0", "70.0", "65.0", "20.0↓", "30.0↓", "25.0↓"]
    assert list(table["tent"])[-1] == "dirichlet:0.1: Mean of 2"
    assert "dirichlet:0.1: missing: bn: not requested." in store.report("--column-groups", "stream")


@pytest.mark.parametrize("change", [{"protocol": "multi-pass"}, {"n": 100}, {"stream": "mixed"}], ids=str)
def test_column_groups_differ_only_in_the_requested_axes(store, change):
    store.add(50)
    store.add(60, model="other", weights="2", **change)
    assert len(store.read_tables("--column-groups", "model")) == 2


def test_column_groups_match_rows_by_settings_and_state_different_corruptions(store):
    store.add(50)
    store.add(40, batch_size=1)
    add_two_corruptions(store, 60, model="other", weights="2")
    flags = "--column-groups", "model", "--layout", "mean"
    assert store.read_tables(*flags)[0] == {
        "natural (batch size 20)": {"lenet: gaussian_noise": "**50.0**", "other: Mean of 2": "65.0"},
        "natural (batch size 1)": {"lenet: gaussian_noise": "40.0", "other: Mean of 2": "missing"},
    }
    assert "lenet covers gaussian_noise 5." in store.report(*flags, "--no-provenance")


def test_rows_are_selected_by_hyperparameter(store):
    store.add(40)
    for overrides in {}, {"lr": 0.01}, {"lr": 0.01, "flip": False}:
        add_variant(store, 50, overrides)

    def select_labels(*settings):
        return list(store.read_tables(*(f"--set=mine.{setting}" for setting in settings))[0])

    assert select_labels("lr=1e-2") == ["natural", "mine lr=0.01", "mine flip=False lr=0.01"]
    assert select_labels("lr=1e-2", "flip=true") == ["natural", "mine lr=0.01"]
    assert select_labels("lr=1e-3") == select_labels("lr=default") == ["natural", "mine"]
    assert "one of: 0.001, 0.01" in store.report("--set", "mine.lr=5", exit_code=1)
    assert "Did you mean 'flip'" in store.report("--set", "mine.flop=true", exit_code=1)
    assert "Did you mean 'mine'" in store.report("--set", "mien.lr=5", exit_code=1)


def test_ablation_has_one_sorted_column_per_varied_parameter(store):
    store.add(40)
    add_variant(store, 70, {"lr": 0.01})
    add_variant(store, 60)
    add_variant(store, None, {"flip": False})
    lines = [line for line in store.report("--ablation", "mine").splitlines() if line.startswith("|")]
    assert [line.replace("|", " ").split() for line in lines[:1] + lines[2:]] == [
        ["lr", "flip", "gaussian_noise"],
        ["0.001", "–", "missing"],
        ["0.001", "✓", "60.0"],
        ["0.01", "✓", "**70.0**"],
    ]


@pytest.mark.parametrize("corruption", ["fog", "spatter"], ids=["reported", "not reported"])
def test_an_ablation_on_one_corruption_leaves_the_main_table_unchanged(store, corruption):
    for name in "gaussian_noise", "fog":
        store.add(40, corruption=name)
        add_variant(store, 60, corruption=name)
    (expected,) = store.read_tables()
    add_variant(store, 60, corruption=corruption)
    add_variant(store, 70, {"lr": 0.01}, corruption=corruption)
    add_variant(store, 50, corruption=corruption, batch_size=5)
    main_table, ablation = store.read_tables("--set", "mine.flip=true")
    assert [list(row.values()) for row in main_table.values()] == [list(row.values()) for row in expected.values()]
    assert [row[corruption] for label, row in ablation.items() if "mine" in label] == ["60.0", "**70.0**", "50.0"]
    assert "missing" not in store.report()
    assert len(store.report("--format", "csv").splitlines()) == 1 + len(store.read_results())


@pytest.mark.parametrize("seed", range(10))
def test_every_cell_appears_in_a_table(store, seed):
    generator = random.Random(seed)
    for _ in range(12):
        overrides = generator.choice([{}, {"lr": 1}, {"lr": 2}])
        method, severity = generator.choice("ab"), generator.randint(1, 3)
        store.add(method=method, severity=severity, parameters={"lr": 0} | overrides, overrides=overrides)
    results = store.read_results()
    actual = {result.cell.key for group in build_comparison_groups(results) for result in group.results}
    assert actual == {result.cell.key for result in results}


def test_a_method_tuned_to_its_defaults_appears_once(store):
    add_variant(store, 60)
    add_variant(store, 60, tuning="a search")
    assert list(store.read_tables()[0]) == ["mine (tuned)"]
    add_variant(store, 60, severity=1)
    assert store.read_tables() == [{"1": {"mine": "60.0"}, "5": {"mine": "60.0"}, "Mean 1, 5": {"mine": "60.0"}}]


def test_preset_shows_the_cells_of_all_its_run_parts(store, write_preset):
    store.add(40)
    store.add(45, batch_size=5)
    store.add(50, method="tent", batch_size=5)
    flags = write_preset("""
        run-parts = ["source", "adapted"]
        parts.source = { methods = ["natural"], batch-size = 20 }
        parts.adapted = { methods = ["tent"], batch-size = 5 }
    """)
    assert list(store.read_tables(*flags)[0]) == ["natural", "tent"]
    assert list(store.read_tables(*flags, "--batch-size", 20)[0]) == ["natural"]
    assert "Did you mean 'tent'" in store.report(*flags, "--methods", "tnet", exit_code=1)


def test_preset_excludes_the_cells_of_other_runs(store, write_preset):
    store.add(40)
    add_variant(store, 60)
    flags = write_preset("methods = ['natural', 'mine']")
    expected = store.report(*flags)
    add_variant(store, 60, corruption="fog", tuning="a search")
    add_variant(store, 60, stream="continual")
    add_variant(store, 60, seed=1)
    add_variant(store, 70, {"lr": 0.01})
    assert store.report(*flags) == expected
    assert list(store.read_tables(*flags, "--set", "mine.lr=0.01")[0]) == ["natural", "mine lr=0.01"]
    assert "continual stream" in store.report(*flags, "--stream", "continual")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("table.pdf", "cannot write a .pdf file"),
        ("table.xlsx", "cannot write a .xlsx file"),
        ("table.PNG --format latex", "--figures DIR"),
        ("table.json", "pass --format"),
        ("table.md --label a", "--label does not apply to the format markdown"),
    ],
)
def test_output_file_of_another_format_is_rejected(store, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    store.add(50)
    assert message in store.report("--out", *flags.split(), exit_code=1)
    assert not list(Path().glob("table.*"))


def test_custom_caption_and_bare_tabular_select_one_table(store):
    clean_rows = {"clean_before": [90.0] * 200, "clean_after": [80.0] * 200}
    store.add(50, stream="continual", clean_images=100, rows=clean_rows)
    metric_table, stream_table = store.read_tables()
    assert store.read_tables("--caption", "Ours") == [metric_table]
    assert store.read_tables("--caption", "Ours", "--layout", "stream") == [stream_table]
    assert store.report("--format", "latex", "--environment", "tabular").count(r"\begin{tabular}") == 1
    store.add(50)
    assert "Omit it" in store.report("--layout", "stream", "--stream", "reset", exit_code=1)


def test_paper_tables_compile_in_two_columns_and_names_stay_text(store, write_preset, tmp_path, compile_latex):
    for stream in "reset", "dirichlet:0.1":
        for overrides in {}, {"flip": False}:
            for name in "gaussian_noise", "fog":
                add_variant(store, 50, overrides, stream=stream, corruption=name)
    names = {"methods": "mine", "streams": "reset", "parameters": "flip", "corruptions": "fog", "models": "lenet"}
    lines = [f"report.names.{axis}.{name} = '{SPECIAL_NAME}'" for axis, name in names.items()]
    preset_flags = write_preset("\n".join(["set.mine.flip = [true, false]", *lines]))
    flags = *preset_flags, "--stream", "reset,dirichlet:0.1", "--format", "latex"
    caption_flags = "--caption", f"Our {SPECIAL_NAME}.", "--label", "tab:main_1", "--no-provenance"
    wide = store.report(*flags, *caption_flags, "--column-groups", "stream", "--environment", "table*")
    bare = store.report(*flags, "--ablation", "mine", "--environment", "tabular")
    assert r"\begin{table*}" in wide and r"\cmidrule(lr){2-4}\cmidrule(lr){5-7}" in wide
    assert r"\caption" not in bare and r"\begin{table}" not in bare
    (tmp_path / "tables.tex").write_text(rf"{wide} See \ref{{tab:main_1}}.\onecolumn {bare}", "utf-8")
    compile_latex("twocolumn")  # the second run resolves \ref
    log, text = compile_latex("twocolumn")
    assert "Overfull" not in log and "See 1." in text and "shuffled" not in text
    assert r"Table 1: Our <b>\input{x} & 5% $y$." in text
    numbered = store.report(*flags, *caption_flags)
    assert r"\label{tab:main_1}" in numbered and r"\label{tab:main_1-2}" in numbered
    html = store.report(*preset_flags, "--format", "html")
    assert "<b>" not in html and "&lt;b&gt;" in html
