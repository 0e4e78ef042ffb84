"""Methods from files, installed packages and notebooks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from workspace import make_method_source

import bench
from bench.api.method import METHODS
from bench.plugins import load_plugins

SOURCE = "import bench\n" + make_method_source("mine")


@pytest.fixture
def install_package(workspace, monkeypatch):
    """Return a function that installs a package with an entry point, as pip would."""

    def install_package(package, source):
        workspace.write_file(f"site/{package}.py", source)
        workspace.write_file(
            f"site/{package}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {package}\nVersion: 1\n"
        )
        workspace.write_file(
            f"site/{package}-1.dist-info/entry_points.txt", f"[ttabench.plugins]\n{package} = {package}\n"
        )
        monkeypatch.syspath_prepend("site")

    yield install_package
    sys.modules.pop("installed_methods", None)
    METHODS.pop("installed", None)


def test_the_built_in_methods_load_without_the_slow_imports():
    script = "import sys, bench.sweep, bench.plugins; bench.plugins.load_plugins(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "bench.methods.deyo" in modules
    assert not {"torchvision", "timm", "numba", "torch._dynamo"} & set(modules)


def test_an_entry_point_needs_no_flag_and_a_broken_one_stops_nothing(workspace, install_package, capsys):
    install_package("installed_methods", "import bench\n" + make_method_source("installed"))
    install_package("broken_methods", "import absent_library")
    assert len(workspace.run_sweep("installed", plugin=None)) == 20
    assert "'broken_methods' is left out" in capsys.readouterr().err
    assert "\ninstalled " in workspace.invoke_cli("list", "methods").stdout


def test_a_package_installed_after_a_run_is_found(install_package, monkeypatch):
    Path("site").mkdir()
    os.utime("site", (0, 0))  # the clock of the file system is too coarse for this test
    monkeypatch.syspath_prepend("site")
    load_plugins(include_builtin=False)
    import_path = list(sys.path)
    install_package("installed_methods", "import bench\n" + make_method_source("installed"))
    monkeypatch.setattr(sys, "path", import_path)
    load_plugins(include_builtin=False)
    assert "installed" in METHODS


def test_a_notebook_may_define_its_method_again(workspace):
    def run_with_factor(factor):
        exec(
            "import bench\n" + make_method_source("cell", f"for x in stream:\n    yield {factor} * model(x)"), notebook
        )
        return workspace.run_and_list_computed("cell")

    notebook = {"__name__": "__main__"}
    try:
        assert list(map(run_with_factor, (1, 1, 2))) == [["cell"], [], ["cell"]]
    finally:
        del METHODS["cell"]


def test_plugin_is_unloaded_by_a_run_that_does_not_name_it(workspace):
    workspace.write_plugin(make_method_source("mine"))
    workspace.run_sweep("mine")
    with pytest.raises(bench.BenchError, match=r"Unknown method 'mine'.*--plugin"):
        workspace.run_sweep("mine", plugin=None)


@pytest.mark.parametrize(
    "content",
    [
        SOURCE.encode("utf-8-sig"),
        SOURCE.replace("\n", "\r\n").encode(),
        SOURCE.replace("    ", "\t").rstrip().encode(),
        f"# -*- coding: latin-1 -*-\n# é\n{SOURCE}".encode("latin-1"),
        f"{SOURCE}if __name__ == '__main__':\n    raise SystemExit".encode(),
    ],
    ids=["bom", "crlf", "tabs", "latin-1", "main guard"],
)
def test_encoding_and_line_endings_do_not_recompute(workspace, content):
    workspace.run_sweep("mine", plugin=workspace.write_file("clean.py", SOURCE))
    (other := workspace.write_file("my méthodes, new/v1.0.py", "")).write_bytes(content)
    assert workspace.run_and_list_computed("mine", plugin=other) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [("\ndef f(:", r"SyntaxError.*line 2"), ("\nimport absent", r"mine.py, line 2: ModuleNotFoundError")],
)
def test_a_file_that_does_not_run_is_named_with_its_line(workspace, source, message):
    with pytest.raises(bench.BenchError, match=message):
        load_plugins([workspace.write_file("mine.py", source)], include_builtin=False)


def test_run_during_plugin_import_is_refused(workspace):
    workspace.write_plugin(make_method_source("mine"), "bench.run(methods='mine', plugin='mine.py')")
    with pytest.raises(bench.BenchError, match="__main__"):
        workspace.run_sweep("mine")


def test_shadowed_sibling_module_is_refused(workspace):
    files = [workspace.write_file(f"{directory}/plugin.py", "import utils") for directory in ("one", "other")]
    for directory in ("one", "other"):
        workspace.write_file(f"{directory}/utils.py", "")
    with pytest.raises(bench.BenchError, match=r"imports 'utils'.* Rename one"):
        load_plugins(files, include_builtin=False)


def test_one_file_may_hold_the_model_and_the_method(workspace):
    workspace.write_plugin(workspace.store.directory.with_name("network.py").read_text(), make_method_source("mine"))
    assert workspace.run_and_list_computed("mine", models="mine.py:tiny") == ["mine"]
    assert workspace.run_and_list_computed("mine", models="mine.py:tiny") == []
