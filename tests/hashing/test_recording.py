"""The inputs that a plugin really read are recorded, and a change to any of them is detected."""

import importlib
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from workspace import run_python

from bench.hashing import inputs as inputs_module
from bench.hashing.code import hash_code
from bench.hashing.inputs import CODE_HASH_SCHEME, find_changed_inputs, get_hash_scheme
from bench.hashing.origins import MAX_PACKAGE_FILE_COUNT, classify_file
from bench.hashing.recording import InputRecording
from bench.plugins import load_file, load_plugins

HEADER = "import functools, glob, importlib, json, os, tempfile\nfrom pathlib import Path\nimport numpy as np\n"


def load_function(workspace, source, path="plugin.py"):
    load_plugins(include_builtin=False)
    return load_file(workspace.write_file(path, HEADER + source)).f


def record_call(function, **parameters):
    """Return the code hash and the inputs of one call, which starts in the harness as that of a cell does."""
    code_hash = hash_code(function)
    recording = InputRecording([code_hash], parameters)
    harness_call = compile("function(**parameters)", inputs_module.__file__, "eval").replace(co_name="call")
    eval(harness_call, {"function": function, "parameters": parameters})
    return code_hash, json.loads(json.dumps(recording.collect()))


@pytest.mark.parametrize(
    "source",
    [
        "def f(): return open('prior' + str('.txt')).read()",
        "def f(): return np.genfromtxt('prior.{}'.format('txt'))",
        "def f(): return np.fromfile('prior.{}'.format('txt'))",
        "def f(): return Path(__file__).with_name('prior').with_suffix('.txt').read_text()",
        "import helper\ndef f(): return helper.read('txt')",
        "def f():\n import helper\n return helper.read('txt')",
        "X = np.loadtxt('prior.{}'.format('txt'))\ndef f(): return X",
        "def f(): return open('prior.{}'.format('txt'), 'r+').read()",
        "from concurrent.futures import ThreadPoolExecutor\n"
        "def f(): return ThreadPoolExecutor().submit(np.loadtxt, 'prior.%s' % str('txt')).result()",
        "import threading, helper\n"
        "def f(): t = threading.Thread(target=helper.read, args=['txt']); t.start(); t.join()",
    ],
)
def test_edit_of_read_file_is_detected(workspace, source):
    workspace.write_file("prior.txt", "1")
    workspace.write_file("helper.py", "def read(suffix): return open(f'prior.{suffix}').read()")
    _, inputs = record_call(load_function(workspace, source))
    assert list(inputs["files"]) == ["prior.txt"] and "modules" not in inputs
    assert find_changed_inputs(inputs) == []
    workspace.write_file("prior.txt", "22")
    assert find_changed_inputs(inputs) == ["prior.txt changed"]
    Path("prior.txt").unlink()
    assert find_changed_inputs(inputs) == ["prior.txt was removed"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["traceback.format_stack()", "inspect.stack()", "torch.manual_seed(0)"])
def test_source_that_is_read_for_a_traceback_is_not_an_input(workspace, call):
    source = f"import inspect, linecache, torch, traceback\ndef f(): linecache.clearcache(); {call}"
    _, inputs = record_call(load_function(workspace, source))
    assert inputs.keys() <= {"libraries"}


@pytest.mark.parametrize(
    "call", ["load_file(path)", "load_file(f'{path[:5]}.safetensors')", "list(map(load_file, [path]))"]
)
def test_native_reader_is_recorded(workspace, call):
    save_file({"a": np.zeros(1)}, "prior.safetensors")
    function = load_function(workspace, f"from safetensors.numpy import load_file\ndef f(path): return {call}")
    _, inputs = record_call(function, path="prior.safetensors" if "[:5]" not in call else "prior")
    assert find_changed_inputs(inputs) == [] and "safetensors" in inputs["libraries"]
    save_file({"a": np.zeros(2)}, "prior.safetensors")
    assert find_changed_inputs(inputs) == ["prior.safetensors changed"]


@pytest.mark.parametrize(
    "body",
    [
        "return Path('prior.txt').exists()",
        "return os.path.isfile('prior.txt')",
        "try: open('prior.txt')\n except OSError: pass",
        "return os.listdir()",
        "return list(Path().iterdir())",
        "return list(os.walk('.'))",
        "return glob.glob('*.txt')",
        "return list(Path(__file__).parent.rglob('*.txt'))",
    ],
)
def test_file_that_appears_later_is_detected(workspace, body):
    _, inputs = record_call(load_function(workspace, f"def f():\n {body}"))
    assert find_changed_inputs(inputs) == []
    workspace.write_file("prior.txt", "1")
    assert len(find_changed_inputs(inputs)) == 1


@pytest.mark.parametrize("expression", ["glob.glob('*.txt')", "list(Path().glob('*.txt'))"])
def test_glob_ignores_other_names(workspace, expression):
    _, inputs = record_call(load_function(workspace, f"def f(): return {expression}"))
    workspace.write_file("notes.md", "")
    assert find_changed_inputs(inputs) == []


@pytest.mark.parametrize(
    "body",
    [
        "with open('log.txt', 'a') as log: print('ran', file=log)",
        "Path('log.txt').write_text(str(os.urandom(4))); Path('log.txt').read_text()",
        "import torch; torch.save(torch.rand(2), 'log.txt')",
        "with tempfile.TemporaryDirectory() as d: np.save(d + '/a.npy', 1); np.load(d + '/a.npy')",
        "os.path.exists('logs') or os.makedirs('logs')",
    ],
)
def test_output_is_not_an_input(workspace, body):
    function = load_function(workspace, f"def f():\n {body}")
    first, second = (record_call(function)[1] for _ in range(2))
    assert find_changed_inputs(first) == find_changed_inputs(second) == []


def test_file_that_carries_state_between_runs_is_an_input(workspace):
    workspace.write_file("count.txt", "1")
    function = load_function(workspace, "def f(): Path('count.txt').write_text(Path('count.txt').read_text() + '1')")
    assert find_changed_inputs(record_call(function)[1]) == ["count.txt changed"]


def test_cached_read_counts_for_every_later_call(workspace):
    workspace.write_file("prior.txt", "1")
    workspace.write_file("helper.py", "import functools\n@functools.cache\ndef read(path): return open(path).read()")
    function = load_function(workspace, "import helper\ndef f(): return helper.read('prior.' + str('txt'))")
    first, second = (record_call(function)[1] for _ in range(2))
    assert first == second and "prior.txt" in second["files"]
    workspace.write_file("prior.txt", "22")
    # The call still computes with the old content, so its result must not count as that of the new content.
    assert find_changed_inputs(record_call(function)[1]) == ["prior.txt changed"]


@pytest.mark.parametrize(
    "expression",
    ["importlib.import_module('hel' + str('per'))", "__import__('runpy').run_path('helper.py')"],
)
def test_dynamic_import_is_recorded_without_its_comments(workspace, expression):
    workspace.write_file("helper.py", "import inner")
    workspace.write_file("inner.py", "X = 1")
    _, inputs = record_call(load_function(workspace, f"def f(): return {expression}"))
    workspace.write_file("inner.py", "X = 1  # a comment")
    assert find_changed_inputs(inputs) == []
    workspace.write_file("inner.py", "X = 2")
    assert find_changed_inputs(inputs) == ["inner.py changed"]


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
@pytest.mark.parametrize(
    "source", ["lazy import helper\ndef f(): return helper.g()", "lazy from helper import g\ndef f(): return g()"]
)
def test_lazy_import_counts(workspace, source):
    results = []
    for value in (1, 1, 2):
        workspace.write_file("helper.py", f"def g(): return {value}")
        function = load_function(workspace, source)
        results.append(hash_code(function))
        assert function() == value
    assert results[0] == results[1] != results[2]


def test_environment_variable_is_recorded(workspace, monkeypatch):
    _, inputs = record_call(load_function(workspace, "X = os.getenv('SHIFT')\ndef f(): return X, os.environ.copy()"))
    assert inputs["environment"] == {"SHIFT": None}
    monkeypatch.setenv("SHIFT", "3")
    assert find_changed_inputs(inputs) == ["the environment variable SHIFT changed"]
    assert find_changed_inputs(inputs, for_report=True) == []


def test_copied_project_uses_its_own_files(workspace, monkeypatch):
    source = "def f(): return (Path(__file__).parent / 'prior.txt').read_text()"
    workspace.write_file("first/prior.txt", "1")
    root = Path.cwd()
    monkeypatch.chdir("first")
    code_hash, inputs = record_call(load_function(workspace, source))
    monkeypatch.chdir(shutil.copytree(root / "first", root / "second"))
    assert hash_code(load_function(workspace, source)) == code_hash and find_changed_inputs(inputs) == []
    workspace.write_file("prior.txt", "22")
    assert find_changed_inputs(inputs) == ["prior.txt changed"]
    monkeypatch.chdir(root)
    assert find_changed_inputs(inputs, for_report=True) == []
    monkeypatch.chdir("first")
    assert hash_code(load_function(workspace, source, "../second/plugin.py")) == code_hash
    assert find_changed_inputs(inputs) == ["the code that read files beside it is no longer in ."]


@pytest.fixture
def install_package(workspace, monkeypatch):
    """Return a function that installs `toolkit` into a directory on `sys.path`, as `pip install --target` does."""
    root = Path("target").absolute()
    root.mkdir()
    monkeypatch.syspath_prepend(root)

    def install(source, *, version="1.0", direct_url=None):
        shutil.rmtree(root)
        workspace.write_file(root / "toolkit/__init__.py", source)
        if version:
            directory = root / f"toolkit-{version}.dist-info"
            workspace.write_file(directory / "METADATA", f"Name: toolkit\nVersion: {version}\n")
            workspace.write_file(directory / "RECORD", "toolkit/__init__.py,,\n")
            if direct_url:
                workspace.write_file(directory / "direct_url.json", json.dumps(direct_url))
        sys.modules.pop("toolkit", None)
        importlib.invalidate_caches()
        importlib.metadata.MetadataPathFinder.invalidate_caches()
        for cached_function in (inputs_module.get_library_version, inputs_module.hash_package, classify_file):
            cached_function.cache_clear()

    yield install
    sys.modules.pop("toolkit", None)


USES_TOOLKIT = "import toolkit\ndef f(): return toolkit.g()"


def test_library_upgrade_is_detected(workspace, install_package):
    install_package("def g(): return 1")
    code_hash, inputs = record_call(load_function(workspace, USES_TOOLKIT))
    install_package("def g(): return 2", version="1.1")
    assert find_changed_inputs(inputs) == ["toolkit 1.0 -> 1.1"]
    assert hash_code(load_function(workspace, USES_TOOLKIT)) == code_hash


@pytest.mark.parametrize("direct_url", [{"url": "file:///toolkit", "dir_info": {}}, {"url": "ssh://a", "vcs_info": {}}])
def test_package_installed_from_source_counts_by_source(workspace, install_package, direct_url):
    hashes = []
    for source in ("def g(): return 1", "def g(): return 1  # a comment", "def g(): return 2"):
        install_package(source, direct_url=direct_url)
        hashes.append(hash_code(load_function(workspace, USES_TOOLKIT)))
    assert hashes[0] == hashes[1] != hashes[2]


def test_large_package_outside_site_packages_is_not_parsed(workspace, install_package):
    install_package("def g(): return 1", version=None)
    for index in range(MAX_PACKAGE_FILE_COUNT):
        Path(f"target/toolkit/model_{index}.py").touch()
    function = load_function(workspace, USES_TOOLKIT)
    _, inputs = record_call(function)
    assert list(inputs["packages"]) == ["target/toolkit"] and find_changed_inputs(inputs) == []
    workspace.write_file("target/toolkit/model_7.py", "X = 1")
    inputs_module.hash_package.cache_clear()
    assert find_changed_inputs(inputs) == ["target/toolkit changed"]


def test_scheme_is_read_from_the_hash():
    assert [get_hash_scheme(text) for text in (hash_code(os), "py3.11-0a1b", "")] == [CODE_HASH_SCHEME, "py3.11", ""]


def test_import_works_beside_another_monitoring_tool():
    source = "import sys; sys.monitoring.use_tool_id(4, 'other'); import bench; print(sys.monitoring.get_tool(3))"
    assert run_python(source).strip() == "bench.hashing.monitor"
