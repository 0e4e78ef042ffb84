"""A code hash changes with every edit that can change a result, and with no other edit."""

import json
import linecache
import shutil
import sys
import uuid
from textwrap import dedent

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspace import run_python

from bench.api.method import METHODS
from bench.hashing import monitor
from bench.hashing.code import hash_code
from bench.hashing.functions import export_summaries
from bench.plugins import load_file, load_plugins

HEADER = """
import collections, contextlib, dataclasses, decimal, enum, functools, importlib, logging, operator, os, random, re
import types, typing
from pathlib import Path
import numpy as np
import torch
"""
USES_X = "\ndef f(): return X"

# Each source, with the old and the new replacement of its $.
EDITS = {
    "operator": ("def f(a): return a $ 2", "+", "-"),
    "type of a number": ("def f(a): return a / $", "1", "1.0"),
    "name of a keyword": ("def f(a): return a.norm($=1)", "p", "dim"),
    "default": ("def f(a=$): return a", "1", "2"),
    "keyword default": ("def f(*, a=$): return a", "1", "2"),
    "star": ("def f($a): return a", "", "*"),
    "indentation": ("def f(a):\n for b in a:\n  b.step()\n$a.zero()", " ", "  "),
    "reach of a try": (
        "def f(a):\n $\n except KeyError: pass",
        "a.b(); a.c()\n try: a.d()",
        "a.b()\n try: a.c(); a.d()",
    ),
    "comprehension": ("X = $\ndef f(a): return [X * b for b in a]", "1", "2"),
    "helper": ("def g(): return $\ndef f(): return g()", "1", "2"),
    "recursion": ("def g(): return f() + $\ndef f(): return g()", "1", "2"),
    "closure": ("def make(a):\n def f(): return a\n return f\nf = make($)", "1", "2"),
    "partial": ("f = functools.partial(lambda a: a, a=$)", "1", "2"),
    "function attribute": ("def f(): return f.scale\nf.scale = $", "1", "2"),
    "globals()": ("X = $\ndef f(): return globals()['X']", "1", "2"),
    "base class": ("class A:\n def g(self): return $\nclass X(A): pass" + USES_X, "1", "2"),
    "class attribute": ("class X: scale = $" + USES_X, "1", "2"),
    "__new__": ("class X:\n def __new__(cls): return $" + USES_X, "1", "2"),
    "static method": ("class X:\n @staticmethod\n def g(): return $" + USES_X, "1", "2"),
    "class method": ("class X:\n @classmethod\n def g(cls): return $" + USES_X, "1", "2"),
    "property": ("class X:\n @property\n def g(self): return $" + USES_X, "1", "2"),
    "cached property": ("class X:\n @functools.cached_property\n def g(self): return $" + USES_X, "1", "2"),
    "metaclass": ("class M(type):\n def __call__(cls): return $\nclass X(metaclass=M): pass" + USES_X, "1", "2"),
    "callable object": ("class A:\n def __call__(self): pass\nf = A()\nf.scale = $", "1", "2"),
    "bound method": ("class A:\n def g(self): pass\na = A()\na.scale = $\nf = a.g", "1", "2"),
    "dataclass": ("@dataclasses.dataclass\nclass X: a: int = $" + USES_X, "1", "2"),
    "slots": ("@dataclasses.dataclass(slots=True)\nclass A: a: int\nX = A($)" + USES_X, "1", "2"),
    "named tuple": ("X = collections.namedtuple('A', $)(1, 2)" + USES_X, "'a b'", "'b a'"),
    "enum": ("class A(enum.Enum): B = [$]\nX = A.B" + USES_X, "1", "2"),
    "list or tuple": ("X = $" + USES_X, "[0, 1]", "(0, 1)"),
    "order of a dict": ("X = dict($)" + USES_X, "a=1, b=2", "b=2, a=1"),
    "attribute dict": ("class A(dict): __getattr__ = dict.__getitem__\nX = A(a=$)" + USES_X, "1", "2"),
    "defaultdict": ("X = collections.defaultdict(lambda: $)" + USES_X, "1", "2"),
    "read-only dict": ("X = types.MappingProxyType({'a': $})" + USES_X, "1", "2"),
    "other mapping": ("X = collections.ChainMap({'a': $})" + USES_X, "1", "2"),
    "deque": ("X = collections.deque(maxlen=$)" + USES_X, "1", "2"),
    "set of functions": ("X = {lambda: 0, lambda: $}" + USES_X, "1", "2"),
    "namespace": ("X = types.SimpleNamespace(a=$)" + USES_X, "1", "2"),
    "pattern": ("X = re.compile('layer$')" + USES_X, "1", "2"),
    "decimal": ("X = decimal.Decimal($)" + USES_X, "1", "2"),
    "itemgetter": ("X = operator.itemgetter($)" + USES_X, "1", "2"),
    "method of a dict": ("X = {'a': $}.get" + USES_X, "1", "2"),
    "literal type": ("X = typing.Literal[$]" + USES_X, "1", "2"),
    "generator's seed": ("X = np.random.default_rng($)" + USES_X, "1", "2"),
    "torch generator's seed": ("X = torch.Generator().manual_seed($)" + USES_X, "1", "2"),
    "long array": ("X = np.zeros(9999); X[5000] = $" + USES_X, "1", "2"),
    "long tensor": ("X = torch.zeros(9999, dtype=torch.bfloat16); X[5000] = $" + USES_X, "1", "2"),
    "strided tensor": ("X = torch.tensor([[1, 2], [3, $]])[:, 1]" + USES_X, "1", "2"),
    "dtype": ("X = torch.$" + USES_X, "float16", "bfloat16"),
    "device": ("X = torch.device('$')" + USES_X, "cpu", "meta"),
    "module's weights": ("torch.manual_seed($); X = torch.nn.Sequential(torch.nn.Linear(2, 2))" + USES_X, "1", "2"),
    "module's setting": ("X = torch.nn.Sequential(torch.nn.Dropout(0.$))" + USES_X, "1", "2"),
    "library function": ("from torch.nn.functional import $ as X" + USES_X, "max_pool2d", "adaptive_max_pool2d"),
    "torch operator": ("X = torch.ops.aten.add.$" + USES_X, "Tensor", "Scalar"),
    "its library": ("from $ import tanh as X" + USES_X, "math", "torch"),
    "library class": ("from torch.optim import $ as X" + USES_X, "SGD", "Adam"),
    "library decorator": ("@torch.$()\ndef f(): yield", "no_grad", "enable_grad"),
    "under a library decorator": ("@torch.no_grad()\ndef f(): yield $", "1", "2"),
    "decorator's setting": ("@torch.autocast('cpu', enabled=$)\ndef f(): pass", "True", "False"),
    "vmap": ("X = torch.vmap(torch.sum, in_dims=$)" + USES_X, "0", "1"),
    "cache": ("@functools.cache\ndef X(): return $" + USES_X, "1", "2"),
    "context manager": ("@contextlib.contextmanager\ndef X(): yield $" + USES_X, "1", "2"),
    "single dispatch": ("X = functools.singledispatch(lambda a: 0); X.register(int, lambda a: $)" + USES_X, "1", "2"),
    "decorator class": (
        "class A:\n def __init__(self, g): functools.update_wrapper(self, g)\n"
        " def __call__(self): return $\nf = A(len)",
        "1",
        "2",
    ),
    "TorchScript": ("X = torch.jit.CompilationUnit('def g(a): return a + $\\n').g" + USES_X, "1", "2"),
}


def define_in_notebook(source, *, has_source=True):
    """Execute `source` as IPython does, and return its `f`."""
    namespace, file_name, source = {"__name__": "__main__"}, f"<cell-{uuid.uuid4()}>", HEADER + dedent(source)
    if has_source:
        linecache.cache[file_name] = len(source), None, source.splitlines(keepends=True), file_name
    exec(compile(source, file_name, "exec"), namespace)
    return namespace["f"]


def hash_plugin(path="plugin.py"):
    load_plugins(include_builtin=False)
    return hash_code(load_file(path).f)


@pytest.fixture(params=["notebook", "plugin"])
def hash_source(request, workspace):
    if request.param == "notebook":
        return lambda source: hash_code(define_in_notebook(source))
    return lambda source: hash_code(load_file(workspace.write_file("plugin.py", HEADER + source)).f)


@pytest.mark.parametrize("edit", EDITS)
def test_edit_changes_hash_and_repetition_does_not(hash_source, edit):
    source, old, new = EDITS[edit]
    first, repeated, edited = (hash_source(source.replace("$", text)) for text in (old, old, new))
    assert first == repeated != edited


@pytest.mark.parametrize("edit", ["operator", "type of a number", "star", "reach of a try", "helper", "comprehension"])
def test_edit_changes_hash_without_source(edit):
    source, old, new = EDITS[edit]
    functions = [define_in_notebook(source.replace("$", text), has_source=False) for text in (old, old, new)]
    first, repeated, edited = map(hash_code, functions)
    assert first == repeated != edited


@pytest.mark.parametrize(
    "source",
    [
        "R = {}\ndef add(g): R[g.__name__] = g\n@add\ndef g(): return $\ndef f(): return R['g']()",
        "R = []\nR.append($)\ndef f(): return R",
        "R = {}\ndef fill(): R['a'] = $\n_ = fill()\ndef f(): return R",
        "class A: pass\nclass B(A): scale = $\ndef f(): return A.__subclasses__()",
        "try:\n X = $\nexcept KeyError:\n X = 0" + USES_X,
        "X = 0\nX += $" + USES_X,
    ],
)
def test_effect_of_module_statement_changes_hash(workspace, source):
    first, edited = (hash_plugin(workspace.write_file("plugin.py", source.replace("$", text))) for text in "12")
    assert first != edited


def test_script_block_and_import_order_do_not_count(workspace):
    source = "import {}\ndef f(): return os, re\nif __name__ == '__main__':\n print({})"
    first, edited = (
        hash_plugin(workspace.write_file("plugin.py", source.format(*texts)))
        for texts in [("os, re", 1), ("re, sys, os", 2)]
    )
    assert first == edited


def test_unknown_object_never_repeats_a_hash():
    function = define_in_notebook("X = (number for number in range(3))" + USES_X)
    assert hash_code(function) != hash_code(function)


def test_file_edited_after_import_does_not_lend_its_hash(workspace):
    function = load_file(workspace.write_file("plugin.py", "def f(): return 1")).f
    expected = hash_code(function)
    workspace.write_file("plugin.py", "def f(): return 2")
    assert hash_code(function) == expected != hash_plugin()


def test_digest_is_equal_on_all_python_versions(workspace):
    source = """
        import math
        from os import path as paths
        type Scale = float | None
        class A[T](dict, metaclass=type):
            def g(self, /, a: T, *b, c=b"1", **d) -> None:
                match a:
                    case [1, *rest] | {"k": rest} if rest: return {key: 1j for key in b}
                    case None: yield f"{a!r:>{c}} é", ..., a[1:, ::2]
        def f(a: Scale = 0.0):
            try:
                with open(a) as file: return [A, lambda: -math.pi, paths, (b := file)]
            except* OSError as error: raise
    """.replace("return [A", "print([A").replace("file)]", "file)])")
    assert hash_plugin(workspace.write_file("plugin.py", source)) == "ast1-81f139ac5f2212a920bd"
    assert (
        hash_code(define_in_notebook("X = 2\ndef f(a):\n return [math.pi * X for b in a]"))
        == "ast1-ed24007212b11841b09c"
    )


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("$def f(): return 1", "", "# A comment\n\n"),
        ("def f(a):\n $\n return a.norm(p=1)", "", "'A docstring'"),
        ("def f():\n def g():\n  $\n  return 1\n return g", "", "'A docstring'"),
        ("def f():\n $\n class A:\n  $\n  b = 1\n return A", "", "'A docstring'"),
        ("class X:\n $\n b = 1" + USES_X, "", "'A docstring'"),
        ("def f(a):\n for b in a:\n  try:$b()\n  except KeyError: a()", " ", "\n   "),
        ("def g(): return $\ndef f(): return 1", "1", "2"),
        ("X = $\ndef f(a): return a.X", "1", "2"),
    ],
)
def test_layout_and_unused_definitions_do_not_count(hash_source, source, old, new):
    assert hash_source(source.replace("$", old)) == hash_source(source.replace("$", new))


def test_library_state_does_not_count(monkeypatch):
    f = define_in_notebook("""
        from os import environ
        from random import choice, random as draw
        from sys import stderr
        from numpy.random import rand
        from torch import default_generator
        LOG = logging.getLogger("mine")
        SOLVE = torch.ops.aten.linalg_solve_ex
        twice = functools.cache(lambda a: 2 * a)
        @torch.no_grad()
        def f():
            LOG.info("", environ, stderr, SOLVE.default, SOLVE.out)
            return choice([1, 2]), draw(), rand(), torch.rand(1, generator=default_generator), twice(1)
    """)
    before = hash_code(f)
    monkeypatch.setenv("SOMETHING", "new")
    f()
    assert hash_code(f) == before


@pytest.mark.parametrize(
    "source",
    [
        "import helper\ndef f(): return helper.g()",
        "from helper import g\ndef f(): return g()",
        "from helper import *\ndef f(): return g()",
        "def f():\n import helper\n return helper.g()",
        "def f():\n import helper as h\n return [h.g() for _ in ()]",
        "def f():\n from helper import X, g as h\n return h(X)",
        "import kit.helper\ndef f(): return kit.helper.g()",
        "def f():\n import kit.helper\n return kit.helper.g()",
        "def f():\n import kit.helper as h\n return h.g()",
        "def f():\n import kit.other\n return kit.late()",
        "def f():\n from kit import helper\n return helper.g()",
        "from kit import late\ndef f(): return late()",
        "def f():\n import loose.helper\n return loose.helper.g()",
    ],
)
def test_imported_helper_counts_and_unused_function_does_not(workspace, source):
    def hash_with_helper(used, unused):
        for name in ("helper.py", "kit/helper.py", "loose/helper.py"):
            workspace.write_file(name, f"X = 0\ndef g(): return {used}\ndef unused(): return {unused}")
        return hash_plugin()

    workspace.write_file("kit/__init__.py", "def late():\n from .helper import g\n return g()")
    workspace.write_file("kit/other.py", "")
    workspace.write_file("plugin.py", source)
    assert hash_with_helper(1, 1) == hash_with_helper(1, 2) != hash_with_helper(2, 2)


@pytest.mark.parametrize(
    "source",
    [
        "import helper\ndef rate(config): return config.X\ndef f(): return rate(helper)",
        "import helper\ndef f(name): return getattr(helper, name)",
        "import helper\ndef f(config=helper): return config.X",
        "from importlib import import_module\ndef f(): return import_module('helper').X",
        "import importlib\ndef f(): return importlib.import_module('helper').X",
    ],
)
def test_module_passed_as_value_counts_whole(workspace, source):
    workspace.write_file("plugin.py", source)
    first, repeated, edited = (
        workspace.write_file("helper.py", f"X = {value}") and hash_plugin() for value in (1, 1, 2)
    )
    assert first == repeated != edited


def test_moved_directory_keeps_hash(workspace):
    workspace.write_file("first/helper.py", "class A:\n def g(self): return 1")
    workspace.write_file("first/prior.txt", "1")
    source = """
        import helper
        HERE, LOG = Path(__file__).parent, logging.getLogger(__name__)
        @dataclasses.dataclass
        class B: a: int = 1
        @torch.no_grad()
        def entropy(a: torch.Tensor) -> torch.Tensor: return -(a.softmax(1) * a.log_softmax(1)).sum(1)
        def f(): return helper.A(), B(), LOG, entropy, (HERE / "prior.txt").read_text(), __file__
    """
    before = hash_plugin(workspace.write_file("first/plugin.py", HEADER + dedent(source)))
    shutil.move("first", "second")
    assert hash_plugin(shutil.move("second/plugin.py", "second/renamed.py")) == before


def test_failing_local_import_is_hashed_without_error(workspace):
    workspace.write_file("plugin.py", "def f():\n import helper\n return helper.X")
    broken, fixed = (workspace.write_file("helper.py", text) and hash_plugin() for text in ("X = 1 / 0", "X = 1"))
    assert broken != fixed


def test_a_library_is_not_imported_for_its_hash(monkeypatch):
    monkeypatch.delitem(sys.modules, "tabnanny", raising=False)
    hash_code(define_in_notebook("def f():\n import tabnanny"))
    assert "tabnanny" not in sys.modules


def test_a_long_chain_needs_no_deep_stack():
    chain = "X = $\nfor _ in range(5000): X = [X]" + USES_X
    assert hash_code(define_in_notebook(chain.replace("$", "1"))) != hash_code(
        define_in_notebook(chain.replace("$", "2"))
    )


LEAVES = st.none() | st.booleans() | st.integers(0, 2) | st.sampled_from([0.0, 1.0, "", "1", ";", "(1", b"1"])
DATA = st.recursive(
    LEAVES,
    lambda children: (
        st.lists(children) | st.lists(children).map(tuple) | st.dictionaries(st.sampled_from("ab"), children)
    ),
    max_leaves=4,
)


@given(st.lists(DATA, min_size=20, max_size=20))
def test_values_have_equal_hashes_exactly_when_equal(values):
    texts = {repr(value) for value in values}
    assert len({hash_code(eval(repr(value))) for value in values}) == len(texts)


HASH_ALL_CODE = """
    import importlib, json, pkgutil, sys
    import bench
    from bench.api.method import METHODS
    from bench.hashing.code import hash_code
    from bench.plugins import load_plugins

    def compute_hashes():
        from bench.engine.cell_runner import CellRunner
        load_plugins(["mine.py"])
        order = sorted(METHODS, reverse=sys.argv[1] == "used")
        return {name: METHODS[name].compute_code_hash() for name in order} | {"": hash_code(CellRunner)}

    if sys.argv[1] == "used":
        import torch.nn.attention.varlen  # adds to torch's own registries
        for package in ("bench.report", "bench.cli", "bench.training", "bench.models"):
            for module in pkgutil.iter_modules(importlib.import_module(package).__path__, package + "."):
                importlib.import_module(module.name)
        bench.run(methods="natural,bn,tent,tesla", models="network.py:tiny", corruptions="shot_noise", severities=1,
                  limit=8, device="cpu", stream="reset,timed")
    print(json.dumps(compute_hashes()))
"""


def test_hashes_are_equal_in_fresh_and_used_process(workspace):
    workspace.write_plugin("""
        KINDS = {"a", "b", "c", torch.nn.ReLU, frozenset("xyz"), lambda: 1, lambda: 2}
        @bench.method("sets")
        def adapt(model, stream):
            yield KINDS, model in {"p", "q", "r"}
    """)
    fresh = json.loads(run_python(HASH_ALL_CODE, "fresh", PYTHONHASHSEED="1"))
    used = json.loads(run_python(HASH_ALL_CODE, "used", PYTHONHASHSEED="2"))
    assert fresh == used and {"sets", "tent", ""} <= set(fresh)


def test_edit_of_builtin_method_changes_only_its_users(monkeypatch):
    load_plugins()
    before = {name: method.compute_code_hash() for name, method in METHODS.items()}
    file, read_source = METHODS["tent"].file, monitor.read_source

    def read_edited_source(path, *, is_imported):
        source = read_source(path, is_imported=is_imported)
        return source.replace(b"in stream:", b"in iter(stream):") if path == file else source

    monkeypatch.setattr(monitor, "read_source", read_edited_source)
    assert [name for name, method in METHODS.items() if method.compute_code_hash() != before[name]] == ["tent"]


def test_patch_of_harness_changes_hash(monkeypatch):
    load_plugins()
    tent = METHODS["tent"]
    before = tent.compute_code_hash()
    monkeypatch.setattr(sys.modules[tent.adapt.__module__], "entropy", lambda logits: logits.sum())
    assert tent.compute_code_hash() != before


def test_worker_computes_the_hash_of_a_notebook_function(tmp_path):
    function = define_in_notebook("@dataclasses.dataclass\nclass X:\n a: int = 1\n def g(self): return self.a" + USES_X)
    expected = hash_code(function)
    (path := tmp_path / "payload").write_bytes(cloudpickle.dumps((export_summaries(), function)))
    worker = """
        import pathlib, pickle, sys
        from bench.hashing.code import hash_code
        from bench.hashing.functions import import_summaries
        summaries, function = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        import_summaries(summaries)
        print(hash_code(function))
    """
    assert run_python(worker, path).strip() == expected


@pytest.mark.skipif(sys.version_info < (3, 15), reason="lazy imports require Python 3.15")
def test_lazy_import_in_notebook_counts(workspace, monkeypatch):
    hashes = []
    for index, value in enumerate((1, 1, 2)):
        monkeypatch.syspath_prepend(workspace.write_file(f"{index}/lazy_helper.py", f"def g(): return {value}").parent)
        hashes.append(hash_code(define_in_notebook("lazy import lazy_helper\ndef f(): return lazy_helper.g()")))
        del sys.modules["lazy_helper"]
    assert hashes[0] == hashes[1] != hashes[2]
