"""The package works outside the checkout when installed from a wheel or a git URL."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from workspace import format_flags, make_method_source

ROOT = Path(__file__).parents[2]
INSTALLED_PATHS = {"bench": "bench", "methods": "bench/methods"}
PIP_INSTALL_FLAGS = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")


def run_process(*arguments, **options):
    process = subprocess.run(list(map(str, arguments)), capture_output=True, encoding="utf-8", **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def list_files(directory):
    return {path.relative_to(directory) for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("checkout")
    for name in INSTALLED_PATHS:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory)
    return directory


def build_wheel(source_directory):
    """Build the sdist, build the wheel from it, and return the wheel's path."""
    run_process(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", source_directory)
    return next(Path("dist").glob("*.whl"))


def create_git_repository(source_directory):
    git_options = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"
    for arguments in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run_process("git", *git_options, *arguments, cwd=source_directory)
    return f"git+{source_directory.as_uri()}"


@pytest.mark.parametrize("make_requirement", [build_wheel, create_git_repository])
def test_installed_package_is_complete_and_is_not_shadowed_by_a_methods_directory(
    workspace, source_directory, make_requirement
):
    site_directory = Path("site-packages").resolve()
    requirement = make_requirement(source_directory)
    run_process(sys.executable, "-m", "pip", "install", *PIP_INSTALL_FLAGS, "--target", site_directory, requirement)
    expected_files = {
        Path(installed_path) / file
        for name, installed_path in INSTALLED_PATHS.items()
        for file in list_files(source_directory / name)
    }
    assert {Path("bench") / file for file in list_files(site_directory / "bench")} == expected_files
    assert not (site_directory / "methods").exists()

    workspace.write_file("methods/__init__.py", "")
    workspace.write_file("methods/tent.py", "FACTOR = 2")
    body = f"""
        assert bench.__file__.startswith({str(site_directory)!r})
        for images in stream:
            yield FACTOR * model(images)
    """
    workspace.write_plugin("from methods.tent import FACTOR", make_method_source("mine", body))
    script = shutil.which("bench", path=site_directory / "bin")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", str(site_directory)])}
    assert "| mine" in run_process(
        script, "run", *format_flags(**workspace.build_options("tent,mine")), env=environment
    )
    assert "tent" in run_process(script, "report", "--published", env=environment)
    assert workspace.get_statuses() == [("tent", "ok"), ("mine", "ok")]
