"""Help, listings, suggestions and output streams of the command line."""

import click
import pytest
from workspace import make_method_source, run_python

from bench.cli import COMMANDS, main

LIST_KINDS = ("methods", "datasets", "models", "corruptions", "presets", "recipes")
IMPORT_CHECK_SCRIPT = """
    import sys
    from bench.cli import main

    for command_line in sys.argv[1:]:
        main(command_line.split(), standalone_mode=False)
        assert "torch" not in sys.modules, command_line
"""


def test_help_list_and_report_never_import_torch(workspace):
    workspace.run_sweep("natural")
    commands = ["--help", *(f"{name} --help" for name in COMMANDS), *(f"list {kind}" for kind in LIST_KINDS)]
    commands += [f"report --format {name}" for name in ("markdown", "latex", "csv")]
    assert "natural,mnist-demo,network:tiny,gaussian_noise,5,0,20" in run_python(IMPORT_CHECK_SCRIPT, *commands)


@pytest.mark.parametrize("name", sorted(COMMANDS))
def test_help_describes_the_command_and_the_default_of_every_option(name):
    command = main.get_command(None, name)
    assert command.help
    for option in command.params:
        if isinstance(option, click.Option):
            assert option.help and (option.is_flag or "Default:" in option.help), option.name


@pytest.mark.parametrize(
    ("kind", "name"),
    list(zip(LIST_KINDS, ["ttcp++", "cifar10-c", "resnet26", "shot_noise", "demo", "jt"], strict=True)),
)
def test_list_starts_each_line_with_a_name(workspace, kind, name):
    assert name in [line.split()[0] for line in workspace.invoke_cli("list", kind).stdout.splitlines()]


def test_a_plugin_is_listed_with_its_needs_and_parameters(workspace):
    workspace.write_plugin(
        make_method_source("mine", decorator_arguments="needs=['batchnorm'], paper='Ours 2027'", parameters="lr=0.1")
    )
    last_line = workspace.invoke_cli("list", "methods", "--plugin", "mine.py").stdout.splitlines()[-1]
    assert last_line.split(maxsplit=1) == ["mine", "needs BatchNorm layers; Ours 2027; parameters: lr=0.1"]


def test_the_list_shows_the_defaults_of_built_in_methods(workspace):
    lines = dict(line.split(maxsplit=1) for line in workspace.invoke_cli("list", "methods").stdout.splitlines())
    assert lines["tent"].endswith("parameters: lr=0.001, optimizer=adam, steps=1")


def test_one_methods_help_has_its_docstring_values_and_scoped_defaults(workspace):
    output = workspace.invoke_cli("list", "methods", "tent").stdout
    for text in "Wang et al. 2021", "steps: The number of steps", "steps=1  (a whole number, at least 1)", "large: ":
        assert text in output
    assert "Did you mean 'tent'" in workspace.invoke_cli("list", "methods", "tnet").stderr


@pytest.mark.parametrize(
    ("command_line", "suggestion"),
    [("rnu", "run"), ("list method", "methods"), ("run --mehtods bn", "--methods"), ("check tnet", "tent")],
)
def test_mistyped_argument_gets_a_suggestion(workspace, command_line, suggestion):
    result = workspace.invoke_cli(*command_line.split())
    assert result.exit_code != 0 and suggestion in result.stderr.partition("Did you mean")[2].partition("?")[0]


@pytest.mark.parametrize(("arguments", "message"), [(["--limit"], "requires an argument"), (["--seeds", ","], "empty")])
def test_option_without_a_value_is_a_usage_error(workspace, arguments, message):
    result = workspace.invoke_cli("run", *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_run_prints_the_report_to_stdout_and_status_to_stderr(workspace):
    result = workspace.invoke_run("natural,bn", severities="4,5")
    assert result.exit_code == 0 and "4 to run" in result.stderr
    assert result.stdout == workspace.invoke_cli("report").stdout and "| natural" in result.stdout


def test_report_without_results_names_the_run_command(workspace):
    result = workspace.invoke_cli("report")
    assert result.exit_code == 1 and "`bench run`" in result.stderr
