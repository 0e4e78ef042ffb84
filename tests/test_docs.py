"""The manual's links resolve, its examples run, and its reference tables are complete."""

import inspect
import re
import shlex
from annotationlib import Format
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import bench
from bench.api.declarations import read_builtin_declarations
from bench.cli import COMMANDS, main
from bench.config.sweep_config import build_sweep_config

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read_page(page):
    return (ROOT / page).read_text("utf-8")


def extract_example(page, language):
    return next(
        code for block_language, code in CODE_BLOCK_PATTERN.findall(read_page(page)) if block_language == language
    )


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", CODE_BLOCK_PATTERN.sub("", read_page(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    broken_links = []
    for relative_path, anchor in re.findall(
        r"\]\(([^:#)\s]*)(?:#([^)]*))?\)", CODE_BLOCK_PATTERN.sub("", read_page(page))
    ):
        target = page.parent / relative_path if relative_path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in list_anchors(target)):
            broken_links.append(f"{relative_path}#{anchor}")
    assert broken_links == []


def test_example_method_runs_with_the_documented_commands(workspace, one_epoch_models):
    workspace.write_file("mine.py", extract_example("docs/writing-a-method.md", "python"))
    for line in extract_example("docs/writing-a-method.md", "sh").splitlines():
        _, *arguments = shlex.split(line)
        result = workspace.invoke_cli(*arguments, *(["--limit", "100"] if arguments[0] == "run" else []))
        assert result.exit_code == 0, result.output
    assert "self-training" in Path("table.tex").read_text("utf-8")


def test_example_preset_resolves_to_the_documented_options(tmp_path):
    (tmp_path / "mine.toml").write_text(extract_example("docs/cli.md", "toml"))
    options = build_sweep_config(f"{tmp_path / 'mine.toml'}:continual:quick")
    assert (options.limit, options.stream, options.set) == (200, ["continual"], {"tent.lr": [1e-4, 1e-3]})


def test_every_command_and_run_flag_is_documented():
    flags = [flag for option in main.get_command(None, "run").params for flag in option.opts]
    names = [*(f"bench {name}" for name in COMMANDS), *flags]
    assert [name for name in names if f"`{name}" not in read_page("docs/cli.md")] == []


def test_method_table_lists_exactly_the_built_in_methods():
    overview = read_page("docs/methods.md").partition("\n## ")[0]
    documented_names = re.findall(r"^\| \[?`([^`]+)`", overview, re.MULTILINE)
    assert sorted(documented_names) == sorted(read_builtin_declarations())


def test_tutorial_produces_the_table(workspace, capsys):
    blocks = CODE_BLOCK_PATTERN.findall(read_page("docs/tutorial.md"))
    method_source, analysis_source = (code for language, code in blocks if language == "python")
    workspace.write_file("mine.py", method_source)
    workspace.write_file("paper.toml", extract_example("docs/tutorial.md", "toml"))
    size_flags = {"train": ["--limit", "256"], "run": ["--limit", "60"]}
    outputs = {}
    for command in "".join(code for language, code in blocks if language == "sh").splitlines():
        _, *arguments = shlex.split(command)
        result = workspace.invoke_cli(*arguments, *size_flags.get(arguments[0], []))
        assert result.exit_code == 0, result.output
        outputs[command] = result.output
    assert re.search(r"24 cells.* 6 cached", outputs["bench run --preset paper.toml --dry-run"])
    assert re.search(r"confident-tent.*\\pm", Path("table.tex").read_text("utf-8"))
    exec(analysis_source, {})
    assert "confident-tent" in capsys.readouterr().out


def read_api_entries(heading):
    """Return the parameter names of each entry under `heading`, or None for an entry without a signature."""
    section = read_page("docs/api.md").partition(f"\n## `{heading}`\n")[2].partition("\n## ")[0]
    first_column = " ".join(re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE))
    return {
        name: re.findall(r"(?:\(|, )\**(\w+)", signature) if signature else None
        for name, signature in re.findall(r"`([\w.]+)(\(.*?\))?`", first_column)
    }


def list_public_members(instance, inherited_names=()):
    return {name for name in dir(instance) if not name.startswith("_")} - set(inherited_names)


def list_public_names(heading):
    """Return the object that `heading` documents, and the names that its section must list."""
    if heading == "bench":
        return bench, set(bench.__all__)
    if heading == "bench.Model":
        model = bench.Model(torch.nn.Identity(), preprocess=None)
        return model, list_public_members(model, dir(torch.nn.Module())) | {"forward"}
    if heading == "bench.Stream":
        sizes = dict.fromkeys(["classes", "size", "batch_size", "batches", "epochs", "seed"], 1)
        stream = bench.Stream(augmentation=SimpleNamespace(flips=False), **sizes)
        return stream, list_public_members(stream)
    if heading == "bench.Prediction":
        prediction = bench.Prediction(torch.zeros(1, 2))
        return prediction, list_public_members(prediction)
    module, names = import_module(heading), set()
    for name in list_public_members(module):
        if getattr(value := getattr(module, name), "__module__", None) == module.__name__:
            members = list_public_members(value) if inspect.isclass(value) else ()
            names |= {name, *(f"{name}.{member}" for member in members)}
    return module, names


@pytest.mark.parametrize(
    "heading",
    [
        *("bench", "bench.Model", "bench.Stream", "bench.Prediction", "bench.optimizers"),
        *(f"bench.methods.shared.{name}" for name in ("norms", "losses", "copies")),
    ],
)
def test_api_reference_lists_every_public_name_with_its_parameters(heading):
    owner, expected_names = list_public_names(heading)
    entries = read_api_entries(heading)
    assert set(entries) == expected_names
    for name, parameter_names in entries.items():
        if parameter_names is not None:
            parameters = inspect.signature(attrgetter(name)(owner), annotation_format=Format.FORWARDREF).parameters
            assert parameter_names == [parameter for parameter in parameters if parameter != "self"], name


def test_example_preset_with_trainings_is_planned(workspace):
    section = read_page("docs/cli.md").partition("### Presets that train models")[2]
    workspace.write_file("mine.toml", CODE_BLOCK_PATTERN.search(section)[2])
    result = workspace.invoke_cli("run", "--preset", "mine.toml", "--dry-run")
    assert result.exit_code == 0 and "jt, ttcp are planned after rotation.safetensors" in result.output
