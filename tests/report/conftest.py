"""Fixtures that fill a store with synthetic cells, and compile LaTeX."""

import shutil
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner

from bench.cli import main
from bench.store.cell import Cell
from bench.store.store import Store

DOCUMENT = r"\documentclass[%s]{article}\usepackage{%s}\begin{document}\input{tables}\end{document}"
CELL_DEFAULTS = {
    "method": "natural",
    "parameters": {},
    "method_code": "py3.11-a",
    "model_code": "py3.11-m",
    "harness_code": "py3.11-h",
    "weights": "1111111111",
    "data": "d",
    "corruption": "gaussian_noise",
    "severity": 5,
    "seed": 0,
    "n": 200,
    "batch_size": 20,
    "order": "shuffled",
    "stream": "reset",
    "protocol": "one-pass",
    "epochs": 0,
    "precision": "fp32",
    "device": "cpu",
    "dataset": "digits",
    "model": "lenet",
    "recipe": "natural",
    "classes": 10,
    "state": "none",
    "generated": True,
}


class SyntheticStore(Store):
    """A store with helpers that add cells of known accuracy and run commands on them."""

    def add(self, accuracy=None, *, failed="", not_applicable="", rows=None, run=None, **changes):
        """Add a cell whose lowest sample indices are correct. If `accuracy` is None, the cell is missing."""
        cell = Cell(**CELL_DEFAULTS | changes)
        self.record_request([(cell, not_applicable)])
        if failed:
            self.record_failure(cell, failed)
        elif accuracy is not None:
            run_record = {
                "seconds": 1.0,
                "peak_memory_mb": 300.0,
                "versions": {"torch": "2"},
                "hardware": "a CPU",
            }
            self.write_cell(cell, self.make_rows(cell, accuracy) | (rows or {}), run_record | (run or {}))
        return cell

    @staticmethod
    def make_rows(cell, accuracy):
        sample = np.random.default_rng(cell.seed).permutation(cell.n)
        is_correct = sample < round(accuracy * cell.n / 100)
        return {
            "sample": sample,
            "step": np.arange(cell.n) // cell.batch_size,
            "label": sample % 10,
            "prediction": (sample + ~is_correct) % 10,
            "confidence": np.full(cell.n, 0.75, np.float32),
            "label_rank": (~is_correct).astype(np.int32),
            "nll": np.where(is_correct, 0.25, 2).astype(np.float32),
            "brier": np.where(is_correct, 0.125, 1).astype(np.float32),
        }

    def report(self, *flags, exit_code=0):
        return self.invoke_cli("report", "--results", self.directory, *flags, exit_code=exit_code)

    @staticmethod
    def invoke_cli(*arguments, exit_code=0):
        completed = CliRunner().invoke(main, [str(part) for part in arguments], catch_exceptions=False)
        assert completed.exit_code == exit_code, completed.output
        return completed.stderr if exit_code else completed.stdout

    def read_tables(self, *flags):
        """Return each Markdown table as {row: {column: text}}."""
        tables = []
        for block in self.report(*flags).split("\n\n"):
            if block.startswith("|"):
                lines = [[text.strip() for text in line[2:-2].split(" | ")] for line in block.splitlines()]
                tables.append({line[0]: dict(zip(lines[0][1:], line[1:], strict=True)) for line in lines[2:]})
        return tables


@pytest.fixture
def store(tmp_path):
    return SyntheticStore(tmp_path / "results")


@pytest.fixture
def other_store(tmp_path):
    return SyntheticStore(tmp_path / "other")


@pytest.fixture
def compile_latex(tmp_path):
    """A function that compiles a document that includes tables.tex in `tmp_path`, and returns its log and its text."""
    if not (shutil.which("pdflatex") and shutil.which("pdftotext")):
        pytest.skip("needs pdflatex and pdftotext")

    def compile_document(options="", packages="booktabs,graphicx"):
        (tmp_path / "paper.tex").write_text(DOCUMENT % (options, packages))
        process = subprocess.run(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, capture_output=True, input=b"")
        assert process.returncode == 0, process.stdout[-1500:]
        text = subprocess.check_output(["pdftotext", "paper.pdf", "-"], cwd=tmp_path).decode()
        return process.stdout.decode("latin-1"), text

    return compile_document
