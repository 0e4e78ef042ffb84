"""A user's working directory for end-to-end tests, with a plugin file, a tiny model and a result store."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent, indent

import pytest
from click.testing import CliRunner
from forking import ForkedProcess, fork_local_workers

import bench
from bench.cli import main
from bench.plugins import load_plugins
from bench.store.store import Store

NETWORK_SOURCE = """
import torch
from torch import nn

def tiny():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 5, stride=4), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10)
    return nn.Sequential(*layers)
"""
PLAIN_METHOD_BODY = "for images in stream:\n    yield model(images)"
SMALL_SWEEP_OPTIONS = {
    "models": "network.py:tiny",
    "corruptions": "gaussian_noise",
    "severities": 5,
    "limit": 20,
    "batch_size": 8,
    "device": "cpu",
}


def make_method_source(name, body=PLAIN_METHOD_BODY, *, decorator_arguments="", parameters=""):
    """Return the source of a method that is registered as `name`."""
    header = f"\n@bench.method({name!r}, {decorator_arguments})\ndef adapt(model, stream, {parameters}):\n"
    return header + indent(dedent(body).strip("\n"), "    ") + "\n"


def format_flags(**options):
    """Return `options` as command-line arguments, omitting those that are None."""
    pairs = ((f"--{name.replace('_', '-')}", str(value)) for name, value in options.items() if value is not None)
    return [argument for pair in pairs for argument in pair]


class Workspace:
    """Write files and run sweeps in the current directory. `overrides` replace the options in SMALL_SWEEP_OPTIONS."""

    def __init__(self):
        self.write_file("network.py", NETWORK_SOURCE)
        self.write_plugin()
        self.store = Store("results")

    def write_file(self, name, text):
        path = Path(name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(dedent(text), "utf-8")
        return path

    def write_plugin(self, *sources):
        return self.write_file(
            "mine.py", "import os, sys\nimport torch\nimport bench\n" + "\n".join(map(dedent, sources))
        )

    def build_options(self, methods, **overrides):
        return SMALL_SWEEP_OPTIONS | {"methods": methods, "plugin": "mine.py"} | overrides

    def run_sweep(self, methods, **overrides):
        return bench.run(**self.build_options(methods, **overrides))

    def run_and_list_computed(self, methods, **overrides):
        """Run a sweep, and return the method name of each cell file that it wrote."""
        previous_signatures = self.get_file_signatures()
        self.run_sweep(methods, **overrides)
        return sorted(path.parent.name for path, _ in self.get_file_signatures().items() - previous_signatures.items())

    def get_file_signatures(self):
        return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path("results").rglob("*.parquet")}

    def get_statuses(self):
        return [(result.cell.method, result.status) for result in self.store.read_results()]

    def invoke_cli(self, *arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def invoke_run(self, methods, **overrides):
        return self.invoke_cli("run", *format_flags(**self.build_options(methods, **overrides)))

    def start_run_process(self, methods, *, input="", **overrides):
        """Start `bench run` in another process, and return that ForkedProcess."""
        flags = format_flags(**self.build_options(methods, **overrides))
        return ForkedProcess("-m", "bench", "run", *flags, input=input)


def run_python(source, *arguments, **environment):
    """Run `source` in a new interpreter, and return its standard output."""
    command = [sys.executable, "-c", dedent(source), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fork_local_workers(monkeypatch)
    yield Workspace()
    load_plugins(include_builtin=False)
