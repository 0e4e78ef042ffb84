"""The decorator, and the hyperparameters that it reads from a signature."""

from textwrap import dedent
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspace import make_method_source

import bench
from bench.api.declarations import read_builtin_declarations
from bench.api.method import METHODS
from bench.api.parameters import Parameter
from bench.config.overrides import format_parameter_value, parse_settings
from bench.plugins import find_method, load_plugins


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("@bench.method\ndef adapt(model, stream): yield", "needs a name"),
        (make_method_source("my method"), "no spaces or commas"),
        (make_method_source("a,b"), "no spaces or commas"),
        (make_method_source("tent"), "built-in method named 'tent'"),
        (make_method_source("mine") + make_method_source("mine"), "exists already, in .*mine.py"),
        (make_method_source("mine", decorator_arguments="needs=['batch-norm']"), "Did you mean 'batchnorm'"),
        (make_method_source("mine", decorator_arguments="tasks='segmentaton'"), "Did you mean 'segmentation'"),
        (make_method_source("mine", decorator_arguments="state='episode'"), "Did you mean 'episodic'"),
        (make_method_source("mine", decorator_arguments="batch_size=0"), "at least 1"),
        (make_method_source("mine", decorator_arguments="defaults={'cifar-10': {}}"), "Did you mean 'cifar10'"),
        (make_method_source("mine", decorator_arguments="defaults={'lr': 1}", parameters="lr=1"), "go by dataset"),
        (
            make_method_source("mine", decorator_arguments="defaults={'mnist': {'lrr': 1}}", parameters="lr=1"),
            "Did you mean 'lr'",
        ),
        (make_method_source("mine", parameters="*, lr"), "mine.lr has no default"),
        (make_method_source("mine", parameters="**others"), "mine.others has no default"),
        (make_method_source("mine", parameters="batch_size=4"), "is the stream's"),
        (make_method_source("mine", parameters="loss=len"), "cannot be stored"),
        ("@bench.method('mine')\ndef adapt(model): yield", "two arguments"),
    ],
)
def test_invalid_declaration_is_explained(workspace, source, message):
    with pytest.raises(bench.BenchError, match=message):
        load_plugins([workspace.write_plugin(source)], include_builtin=False)


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (float, "1e-3", 0.001),
        (float, "2", 2.0),
        (int, "1e3", 1000),
        (int, np.int64(3), 3),
        (bool, "False", False),
        (str, "12", "12"),
        (float | None, "none", None),
        (int | float, "0.5", 0.5),
        (Literal["sgd", "adam"], "sgd", "sgd"),
        (Literal[1, 2], "2", 2),
        (tuple[int, ...], "[1, 2]", (1, 2)),
        (bench.Fraction, "1", 1.0),
    ],
)
def test_text_becomes_the_annotated_type(annotation, text, value):
    parsed = Parameter("mine.x", 0, annotation).parse(text)
    assert (parsed, type(parsed)) == (value, type(value))


@pytest.mark.parametrize(
    ("annotation", "text", "message"),
    [
        (float, "fast", "a number"),
        (float, "nan", "a number"),
        (float, "1e999", "a number"),
        (float, True, "a number"),
        (int, "1.5", "a whole number"),
        (bool, "1", "true or false"),
        (bench.Count, "0", "at least 1"),
        (bench.Fraction, "1.5", "from 0 to 1"),
        (Literal["sgd", "adam"], "adma", "Did you mean 'adam'"),
        (list[int], "1", "in brackets"),
    ],
)
def test_a_value_outside_the_annotation_is_refused(annotation, text, message):
    with pytest.raises(bench.BenchError, match=message):
        Parameter("mine.x", 0, annotation).parse(text)


@given(
    st.booleans()
    | st.integers(-(2**62), 2**62)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.lists(st.integers(-9, 9), max_size=3)
    | st.text("ab=. [", min_size=1).filter(lambda text: text == text.strip())
)
def test_a_stored_command_sets_the_value_that_was_used(value):
    (text,) = parse_settings([f"mine.x={format_parameter_value(value)}"])["mine.x"]
    assert Parameter("mine.x", value, type(value)).parse(text) == value


def test_each_combination_of_settings_reaches_the_method(workspace):
    body = """
        for images in stream:
            yield bench.Prediction(model(images), notes={"value": torch.full([len(images)], 10 * tens + ones)})
    """
    workspace.write_plugin(make_method_source("v1.0", body, parameters="*, tens: int = 1, ones: int = 1"))
    rows = workspace.run_sweep("v1.0", set=["v1.0.tens=1,2", "v1.0.ones=3,4"])
    expected = {"ones=3": 13, "ones=4": 14, "ones=3 tens=2": 23, "ones=4 tens=2": 24}
    assert rows.groupby("overrides").note_value.max().to_dict() == expected
    assert workspace.run_and_list_computed("v1.0", set={"v1.0": {"tens": "2.0", "ones": 3}}) == []


def test_most_specific_default_applies_unless_overridden(workspace):
    defaults = {"mnist-demo multi-pass": {"x": 3}, "mnist-demo": {"x": 2, "batch_size": 5}, "cifar10": {"x": 9}}
    workspace.write_plugin(make_method_source("mine", decorator_arguments=f"defaults={defaults}", parameters="x=1"))
    workspace.run_sweep("mine", protocol="one-pass,multi-pass", epochs=1, batch_size=None)
    workspace.run_sweep("mine", set="mine.x=1")
    cells = [result.cell for result in workspace.store.read_results()]
    assert [(cell.parameters["x"], cell.batch_size) for cell in cells] == [(2, 5), (3, 5), (1, 8)]


def test_postponed_annotations_are_checked_too(workspace):
    source = make_method_source("mine", parameters="*, steps: bench.Count = 1, other: OnlyForTypeCheckers = 2")
    load_plugins(
        [workspace.write_file("late.py", "from __future__ import annotations\nimport bench" + source)],
        include_builtin=False,
    )
    assert find_method("mine").parse_parameter("other", "3") == 3
    with pytest.raises(bench.BenchError, match="at least 1"):
        find_method("mine").parse_parameter("steps", "0")


def test_parsed_declarations_equal_registered_methods():
    load_plugins()
    registered = {name: method for name, method in METHODS.items() if method.module_name.startswith("bench.methods.")}
    listed = {
        name: (
            list(declaration["parameters"]),
            tuple(declaration.get("needs", ())),
            tuple(declaration.get("tasks", ["classification"])),
            declaration.get("paper", ""),
        )
        for name, declaration in read_builtin_declarations().items()
    }
    assert listed == {
        name: (list(method.parameters), method.needs, method.tasks, method.paper) for name, method in registered.items()
    }


@pytest.mark.parametrize("header", ["", "from __future__ import annotations"])
def test_annotation_imported_under_type_checking_registers(workspace, header):
    source = """
        from typing import TYPE_CHECKING
        import bench
        if TYPE_CHECKING:
            from collections.abc import Iterator
            from bench import Model
            from missing import Scale
        @bench.method("typed")
        def adapt(model: Model, stream, scale: Scale | None = 1, steps: bench.Count = 1) -> Iterator[Model]:
            yield
    """
    load_plugins([workspace.write_file("typed.py", header + dedent(source))], include_builtin=False)
    assert METHODS["typed"].parse_parameter("scale", "0.5") == 0.5
    with pytest.raises(bench.BenchError, match=r"typed\.steps must be at least 1"):
        METHODS["typed"].parse_parameter("steps", "0")
