import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from workspace import format_flags, make_method_source

import bench
from bench.tuning.search import warn_about_boundary_values
from bench.tuning.space import select_trials

# The network is untrained, so the flatter its output, the lower its NLL.
SHARPEN_BODY = "for images in stream:\n    yield lr * 1000 * model(images)"
SCALE_BODY = "for images in stream:\n    yield scale * model(images)"
CANDIDATES_IMPORTS = "from typing import Annotated\nfrom bench.api.candidates import Candidates"


@pytest.fixture
def invoke_tune(workspace):
    workspace.write_plugin(
        CANDIDATES_IMPORTS,
        make_method_source("sharpen", SHARPEN_BODY, parameters="lr=0.1, unused=None"),
        make_method_source("scale", SCALE_BODY, parameters="scale: Annotated[float, Candidates(50, 20, 1)] = 20.0"),
    )

    def invoke(methods, *arguments, **overrides):
        options = workspace.build_options(methods, **{"budget": 3, "on": "impulse_noise", "metric": "nll"} | overrides)
        return workspace.invoke_cli("tune", *format_flags(**options), *arguments)

    return invoke


def read_tuned_preset():
    return tomllib.loads(Path("tuned.toml").read_text("utf-8"))


def test_every_method_gets_the_budget_and_the_best_trial_is_run(workspace, invoke_tune):
    result = invoke_tune("sharpen,scale,natural")
    assert "natural has nothing to search" in result.stderr
    assert "bench run --preset tuned.toml" in result.stdout
    assert "scale.scale=1.0 is the smallest value of its search range" in result.stderr
    record = read_tuned_preset()["tuning"]
    assert {name: len(search["trials"]) for name, search in record["methods"].items()} == {"sharpen": 3, "scale": 3}
    assert record["methods"]["sharpen"]["trials"][0]["values"] == {"lr": "0.1"}
    tuning_rows = bench.load("results/tuning", methods="sharpen")
    assert record["methods"]["sharpen"]["trials"][0]["score"] == pytest.approx(
        tuning_rows.nll[tuning_rows.overrides == ""].mean()
    )

    rows = bench.run(preset="tuned.toml", device="cpu")
    assert set(rows.overrides) == {"lr=0.0316", "scale=1.0", ""}
    assert set(tuning_rows["sample"]).isdisjoint(rows["sample"])
    assert set(tuning_rows.corruption).isdisjoint(rows.corruption)
    report = workspace.invoke_cli("report", "--preset", "tuned.toml").stdout
    assert "sharpen (tuned)" in report
    assert "best nll of 3 trials on 20 test images past the first 20" in report
    assert "oracle" not in report.lower()
    assert "impulse" not in workspace.invoke_cli("report", "--format", "csv").stdout.split("best nll")[0]


def test_several_streams_are_tuned_together_with_equal_weight(invoke_tune):
    result = invoke_tune("scale", stream="reset,continual", on="impulse_noise,fog", budget=2, set="scale.scale=9,1")
    assert "the reset and continual streams" in result.stdout
    preset, rows = read_tuned_preset(), bench.load("results/tuning")
    assert preset["stream"] == ["reset", "continual"]
    expected = rows[rows.overrides == "scale=9.0"].groupby("stream").nll.mean()
    assert len(expected) == 2
    assert preset["tuning"]["methods"]["scale"]["trials"][0]["score"] == pytest.approx(expected.mean())


@pytest.mark.parametrize(
    ("selected", "candidates", "expected"),
    [
        ("1e-05", ["0.001", "1e-05", "0.1"], "smallest"),
        ("100", ["100", "none", "20"], "largest"),
        ("20", ["1", "20", "100"], None),
        ("0", ["0", "1"], None),
        ("true", ["false", "true"], None),
    ],
)
def test_a_value_at_the_boundary_of_its_range_prints_a_warning(capsys, selected, candidates, expected):
    warn_about_boundary_values("mine", {"rate": selected}, {"rate": candidates})
    message = capsys.readouterr().err
    assert f"mine.rate={selected} is the {expected} value" in message if expected else not message


def test_oracle_is_marked_and_never_bold(workspace, invoke_tune):
    assert invoke_tune("scale,natural", "--oracle", "--set", "scale.scale=0.001,9", on=None).exit_code == 0
    assert set(bench.load("results/tuning").corruption) == {"gaussian_noise"}
    bench.run(preset="tuned.toml", device="cpu")
    lines = workspace.invoke_cli("report", "--metric", "nll").stdout.splitlines()
    assert "**" not in next(line for line in lines if line.startswith("| scale (oracle)"))


@pytest.mark.parametrize("overrides", [{"limit": 21}, {"corruptions": "impulse_noise"}])
def test_reporting_the_tuning_data_marks_the_rows_as_oracle(invoke_tune, overrides):
    invoke_tune("scale")
    assert not bench.run(preset="tuned.toml", device="cpu").oracle.any()
    assert bench.run(preset="tuned.toml", device="cpu", **overrides).oracle.all()


def test_defaults_without_limit_are_training_images_and_unreported_corruptions(invoke_tune):
    invoke_tune("scale", limit=None, on=None, images=10, corruptions="gaussian_noise,speckle_noise,spatter", budget=2)
    record = read_tuned_preset()["tuning"]
    assert (record["split"], record["corruptions"]) == ("training", ["gaussian_blur", "saturate"])


def test_failed_trial_uses_budget_and_fixed_values_are_kept(invoke_tune):
    result = invoke_tune(
        "sharpen", "--set", "sharpen.lr=1e300,0.01", "--set", "sharpen.unused=[1,2]", stream="continual"
    )
    assert result.exit_code == 0
    first, second = read_tuned_preset()["tuning"]["methods"]["sharpen"]["trials"]
    assert "non-finite" in first["failed"]
    assert "score" in second
    assert set(bench.run(preset="tuned.toml", device="cpu").overrides) == {"lr=0.01 unused=[1, 2]"}
    assert "already tuned" in invoke_tune("sharpen", preset="tuned.toml").stderr


@pytest.mark.parametrize(
    ("methods", "overrides", "message"),
    [
        ("scale", {"on": "noise"}, "--on includes gaussian_noise"),
        ("scale", {"split": "after:19"}, "contains reported images"),
        ("scale", {"split": "test"}, "--oracle"),
        ("scale", {"split": "valid"}, "got 'valid'"),
        ("scale", {"images": 10**6}, "Ask for fewer"),
        ("scale", {"protocol": "one-pass,multi-pass"}, "one --protocol value, got 2"),
        ("scale", {"metric": "acuracy"}, "accuracy"),
        ("scale", {"set": "scale.scal=1,2"}, "scale"),
        ("scale", {"set": "scale.scale=1,big"}, "must be a number"),
        ("scale", {"out": "mine.py"}, "did not write it"),
        ("natural", {}, "No method has anything to search"),
    ],
)
def test_invalid_input_is_rejected_before_any_trial(workspace, invoke_tune, methods, overrides, message):
    result = invoke_tune(methods, **overrides)
    assert result.exit_code == 1
    assert message in result.stderr
    assert not workspace.get_file_signatures()
    assert not Path("tuned.toml").exists()


def test_built_in_methods_declare_search_spaces(workspace, invoke_tune):
    result = invoke_tune("tent,lame,t3a,tta", "--dry-run", budget=7)
    assert result.stderr.count("7 of 7 trials") == 4
    assert not workspace.get_file_signatures()


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.integers(2, 30))
def test_trials_are_distinct_fill_the_budget_and_start_with_the_defaults(sizes, budget):
    space = {str(axis): list(range(size)) for axis, size in enumerate(sizes)}
    defaults = {name: values[-1] for name, values in space.items()}
    trials = select_trials(space, defaults, budget)
    assert trials[0] == defaults
    assert (
        len({tuple(trial.values()) for trial in trials})
        == len(trials)
        == min(budget, len(select_trials(space, defaults, 10**4)))
    )
