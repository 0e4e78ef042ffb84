import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch

import bench

TEST_DIRECTORY = Path(__file__).parent


@pytest.fixture
def sweep_options(request, one_epoch_models, tmp_path, monkeypatch):
    """Options of four small cells, in a working directory that contains the plugin and the module that it imports.

    An indirect parameter replaces the method bn. With an optimizer, each worker takes two more seconds for imports.
    """
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TEST_DIRECTORY / "plugin", "my plugin")
    return {
        "methods": [getattr(request, "param", "bn"), "faulty"],
        "plugins": ["my plugin/faulty.py"],
        "corruptions": ["gaussian_noise"],
        "severities": [3, 5],
        "limit": 48,
        "batch_size": 16,
        "device": "cpu",
    }


@pytest.fixture
def serial_rows(sweep_options):
    """The rows of a serial run on two threads. Workers must use that thread count instead of their default."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    yield bench.run(**sweep_options, results="serial")
    torch.set_num_threads(thread_count)


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """The directory of mock SLURM commands, which run job scripts on this machine and record their state in it."""
    if os.name == "nt":
        pytest.skip("SLURM's job scripts need a POSIX shell")
    directory = tmp_path / "slurm"
    directory.mkdir()
    for command in ("sbatch", "srun", "sacct", "squeue", "scancel"):
        (directory / command).write_text(f"#!{sys.executable} -S\n{(TEST_DIRECTORY / 'fake_slurm.py').read_text()}")
        (directory / command).chmod(0o755)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    return directory


@pytest.fixture
def wait_until():
    def poll_condition(condition):
        for _ in range(6000):
            if condition():
                return
            time.sleep(0.05)
        pytest.fail("the condition was still false after 300 seconds")

    return poll_condition
