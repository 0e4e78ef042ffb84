"""The pinned versions, and the script that installs them."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text("utf-8").splitlines() if line[0] != "#"]


def test_every_requirement_has_a_pin_that_satisfies_it():
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        name = canonicalize_name(requirement.name)
        versions = [specifier.version for pin in PINS if pin.name == name for specifier in pin.specifier]
        assert versions, f"constraints.txt has no pin for {requirement}. Run scripts/pin."
        assert all(map(requirement.specifier.contains, versions)), (
            f"{requirement} excludes {versions}. Run scripts/pin."
        )


def test_pins_are_exact_versions_without_urls():
    for pin in PINS:
        assert [specifier.operator for specifier in pin.specifier] == ["=="], pin
    assert "://" not in (ROOT / "constraints.txt").read_text("utf-8")


def test_the_default_python_is_the_oldest_supported_version():
    assert PROJECT["requires-python"] == ">=" + (ROOT / ".python-version").read_text("utf-8").strip()


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n", "utf-8")
    path.chmod(0o755)


class Checkout:
    """A copy of scripts/venv whose PATH holds only mock interpreters, which log each `-m` call."""

    def __init__(self, directory):
        self.root, self.bin_directory, self.log_path = directory / "a checkout", directory / "bin", directory / "log"
        (self.root / "scripts").mkdir(parents=True)
        for name in ("scripts/venv", "pyproject.toml", "constraints.txt"):
            shutil.copy(ROOT / name, self.root / name)
        self.bin_directory.mkdir()
        for name in ("bash", "cat", "cksum", "cp", "dirname", "mkdir", "rm"):
            (self.bin_directory / name).symlink_to(shutil.which(name))

    def add_interpreter(self, path, minor_version, prelude=""):
        patch = (
            "import collections, sys; sys.executable = sys.argv[2]; "
            f"sys.version_info = collections.namedtuple('V', 'major minor')(3, {minor_version}); exec(sys.argv[1])"
        )
        body = f"""{prelude}
            case "$1 $2" in
                -c*) exec "{sys.executable}" -IS -c "{patch}" "$2" "{self.bin_directory / path}.real" ;;
                "-m venv") rm -rf .venv; mkdir -p .venv/bin; cp "$0" .venv/bin/python ;;
            esac
            echo "3.{minor_version} $2" >>"{self.log_path}"
        """
        write_script(self.bin_directory / path, body)
        write_script(self.bin_directory / f"{path}.real", body.removeprefix(prelude))

    def install(self, **environment):
        """Run scripts/venv, and return the version and module of each call that creates or fills .venv."""
        self.log_path.write_text("", "utf-8")
        environment["PATH"] = str(self.bin_directory)
        subprocess.run([self.root / "scripts/venv"], env=environment, check=True, capture_output=True, text=True)
        return [line for line in self.log_path.read_text("utf-8").splitlines() if line.endswith((" venv", " uv"))]


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


@pytest.mark.parametrize(
    ("interpreters", "expected"),
    [
        ({"python3": 14}, "3.14"),
        ({"python3": 15}, "3.15"),
        ({"python3": 15, "python3.14": 14}, "3.14"),
        ({"python3": 11, "python3.15": 15}, "3.15"),
    ],
)
def test_install_selects_an_interpreter_and_runs_once(checkout, interpreters, expected):
    for name, minor_version in interpreters.items():
        checkout.add_interpreter(name, minor_version)
    assert checkout.install() == [f"{expected} venv", f"{expected} uv"]
    assert checkout.install() == []


def test_install_uses_a_shim_that_rejects_the_python_version_file(checkout):
    (checkout.root / ".python-version").touch()
    checkout.add_interpreter("python3", 15, prelude="[ -f .python-version ] && exit 1")
    assert checkout.install() == ["3.15 venv", "3.15 uv"]


def test_install_replaces_an_environment_of_another_python(checkout):
    checkout.add_interpreter(checkout.root / ".venv/bin/python", 11)
    checkout.add_interpreter("python3.14", 14)
    checkout.add_interpreter("python3.15", 15)
    assert checkout.install() == ["3.14 venv", "3.14 uv"]
    assert checkout.install(PYTHON="python3.15") == ["3.15 venv", "3.15 uv"]
    assert checkout.install() == []


def test_install_repeats_after_a_pin_changes_or_the_checkout_moves(checkout):
    checkout.add_interpreter("python3", 14)
    checkout.install()
    (checkout.root / "constraints.txt").write_text("uv==1.0\n", "utf-8")
    assert checkout.install() == ["3.14 uv"]
    checkout.root = checkout.root.rename(checkout.root.with_name("moved"))
    assert checkout.install() == ["3.14 uv"]


def test_install_names_the_required_version_and_keeps_the_old_environment(checkout):
    checkout.add_interpreter("python3", 13)
    checkout.add_interpreter(checkout.root / ".venv/bin/python", 11)
    with pytest.raises(subprocess.CalledProcessError) as error:
        checkout.install()
    assert "needs Python 3.14 or later" in error.value.stderr
    assert (checkout.root / ".venv/bin/python").exists()
