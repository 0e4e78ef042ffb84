"""The example notebook runs in a Jupyter kernel."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples" / "own_objects.ipynb"


def test_the_notebook_adapts_and_then_reads_its_cells_from_the_cache(tmp_path):
    notebook = nbformat.read(NOTEBOOK_PATH, 4)
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.get("text") or output.data["text/plain"] for output in outputs)
    assert "Warning" not in text
    source_accuracy, tent_accuracy = map(float, re.search(r"source: (\S+)%, tent: (\S+)%", text).groups())
    assert tent_accuracy > max(source_accuracy + 20, 80)
    assert re.findall(r"(\d) to run, (\d) cached", text) == [("6", "0"), ("0", "6")]
