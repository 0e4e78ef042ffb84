"""Test the LaTeX, CSV and summary formats, and `bench.load`."""

import csv
import io
import shutil
from dataclasses import replace

import pytest

import bench
from bench.report.latex import escape_latex
from bench.schema.corruption_groups import BENCHMARK, EXTRA
from bench.store.data_frame import build_data_frame


@pytest.mark.parametrize("options", ["", "twocolumn"])
def test_wide_latex_with_special_characters_compiles_and_fits(store, tmp_path, compile_latex, options):
    for name in (*BENCHMARK, *EXTRA):
        store.add(50, corruption=name, model="my_net 100%")
        store.add(60, corruption=name, model="my_net 100%", method=r"[x]\input{no}$&#^~é字λ")
    store.add(model="my_net 100%", method="*b", failed="a\n\n} \\end{table} " + "long/path" * 40)
    store.report("--out", tmp_path / "tables.tex")
    log, text = compile_latex(options)
    assert "Overfull" not in log
    assert r"[x]\input{no}$&#" in text and "[U+5B57]" in text and "FAILED" in text
    assert r"\textbf{60.0}" in (tmp_path / "tables.tex").read_text()


def test_oversized_table_is_split_without_losing_entries(store, tmp_path, compile_latex):
    cell = store.add()
    store.record_request(
        (replace(cell, method=f"m{number}", method_code=str(number), corruption=f"a_long_name_{index}"), "")
        for number in range(60)
        for index in range(12)
    )
    store.report(
        "--corruptions", ",".join(f"a_long_name_{index}" for index in range(12)), "--out", tmp_path / "tables.tex"
    )
    log, text = compile_latex()
    assert "too large" not in log and "part 4 of 4" in text
    assert (tmp_path / "tables.tex").read_text().count(r"\textit{missing}") == 60 * 13


def test_any_character_compiles(tmp_path, compile_latex):
    code_points = [*range(0x500), *range(0x1E00, 0x2200), 0x5B57, 0x1F600]
    (tmp_path / "tables.tex").write_text(
        " ".join(escape_latex(chr(code_point)) for code_point in code_points), encoding="ascii"
    )
    log, text = compile_latex()
    assert "Missing character" not in (tmp_path / "paper.log").read_text("latin-1") + log
    assert "[U+1F600]" in text


def test_many_tables_compile_with_booktabs_alone(store, tmp_path, compile_latex):
    for number in range(70):
        store.add(model=f"net{number}", weights=str(number))
    store.report("--out", tmp_path / "tables.tex")
    assert "Table 70" in compile_latex(packages="booktabs")[1]


def test_csv_has_one_row_per_cell_and_metrics_only_for_completed_cells(store):
    store.add(50, severity=1)
    store.add(62.5, method_code="py3.11-b")
    store.add(method='=HYPERLINK("x",1)')
    store.add(method="b", failed="-1\r\nnext")
    store.add(method="c", not_applicable="@why", weights="")
    rows = list(csv.DictReader(io.StringIO(store.report("--format", "csv"))))
    assert list(rows[0])[:8] == [
        "method",
        "dataset",
        "model",
        "corruption",
        "severity",
        "seed",
        "n",
        "accuracy",
    ]
    assert [(row["method"], row["status"], row["accuracy"]) for row in rows] == [
        ("natural", "outdated", ""),
        ("natural", "ok", "62.5"),
        ("""'=HYPERLINK("x",1)""", "missing", ""),
        ("b", "failed", ""),
        ("c", "n/a", ""),
    ]
    assert [row["reason"] for row in rows[3:]] == ["'-1  next", "'@why"]


def test_summary_renders_the_same_reports_as_its_store(store, tmp_path):
    for seed in 0, 1:
        for severity in 1, 2:
            store.add(50 + seed, seed=seed, severity=severity)
            store.add(60, method="tént", seed=seed, severity=severity, state="online", failed="an error" * seed)
            store.add(70, method="bn", seed=seed, severity=severity)
    store.add(method="ttt", severity=1, weights="", not_applicable="no rotation head")
    path = tmp_path / "summary.jsonl"
    store.report("--out", path)
    expected = {format: store.report("--format", format) for format in ("markdown", "csv", "html", "summary")}
    shutil.rmtree(store.directory)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))  # as Windows may save it
    for format, text in expected.items():
        assert store.invoke_cli("report", "--results", path, "--format", format) == text
    assert "a summary has none" in store.invoke_cli("report", "--results", path, "--baseline", "natural", exit_code=1)
    assert "overwrite" in store.invoke_cli("report", "--results", path, "--out", path, exit_code=1)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text.replace(b"50.0", b"90.0"),
        lambda text: b"\n".join(text.splitlines()[:-1]),
        lambda text: b"",
        lambda text: b"\xff\x00",
        lambda text: b"[1]",
    ],
)
def test_corrupted_summary_is_rejected(store, tmp_path, corrupt):
    store.add(50)
    path = tmp_path / "summary.jsonl"
    path.write_bytes(corrupt(store.report("--format", "summary").encode()))
    assert "not a summary" in store.invoke_cli("report", "--results", path, exit_code=1)


def test_load_returns_one_row_per_prediction_with_the_requested_names(store):
    store.add(50, model="old")
    store.add(model="renamed")  # a cache hit for the same cell
    store.add(75, method="tent", model="renamed", rows={"note_selected": [True] * 200})
    store.add(method="bn", model="renamed", failed="an error")
    rows = bench.load(store.directory, models="renamed")
    assert set(rows.model) == {"renamed"}
    assert (rows.label == rows.prediction).groupby(rows.method).mean().to_dict() == {
        "natural": 0.5,
        "tent": 0.75,
    }
    assert rows.note_selected.notna().sum() == 200
    assert build_data_frame([]).empty and set(build_data_frame([])) <= set(rows)
    with pytest.raises(bench.BenchError, match="Did you mean 'methods'"):
        bench.load(store.directory, method="tent")


def test_load_returns_earlier_versions_on_request(store):
    store.add(50)
    store.add(60, method_code="py3.11-b")
    assert bench.load(store.directory).key.nunique() == 1
    assert bench.load(store.directory, all_versions=True).key.nunique() == 2
