"""Time the harness on a large store: `python -m benchmarks.scale DIRECTORY`."""

import os
import subprocess
import sys
from pathlib import Path

import click

METHODS = (
    *("natural", "bn", "tent", "eta", "eata", "rdumb", "sar", "rpl", "lame", "deyo"),
    *("roid", "cmf", "rotta", "cotta", "pl", "t3a", "note", "tesla", "memo", "tta"),
)
ROW_COUNT = 100
CELLS_PER_SEED = len(METHODS) * 15 * 5  # every method under each benchmark corruption and severity
MODEL_FILENAME = "model.safetensors"


def get_sweep_options(seed_count: int) -> dict[str, str]:
    """Return the options of the sweep, with paths relative to the benchmark's directory."""
    return {
        "methods": ",".join(METHODS),
        "models": MODEL_FILENAME,
        "corruptions": "all",
        "seeds": ",".join(map(str, range(seed_count))),
        "limit": str(ROW_COUNT),
        "device": "cpu",
    }


def write_store(seed_count: int) -> None:
    """Write the sweep's store in the working directory. The keys are real, and all cells copy the rows of the first."""
    from bench.config.sweep_config import build_sweep_config
    from bench.data.mnist import MnistDemo
    from bench.engine.scheduler import compute_jobs
    from bench.planning.plan import build_jobs
    from bench.store.store import Store
    from bench.sweep import plan_sweep
    from bench.training.job import CPU, TrainingJob

    TrainingJob("lenet-bn", "natural", MnistDemo(), CPU, overrides={"epochs": 1}).run(Path(MODEL_FILENAME))
    config = build_sweep_config(None, **get_sweep_options(seed_count))
    store = Store(config.results)
    jobs = build_jobs(plan_sweep(config), store)
    pending = [job for _, job in jobs.pending]
    for outcome in compute_jobs(pending[:1], CPU, lambda _: None, lambda _: True):
        for index, job in enumerate(pending):
            rows = outcome.rows | {"prediction": outcome.rows["prediction"].copy()}
            rows["prediction"][: index % 41] = 0  # so that the metrics differ between cells
            store.write_cell(job.cell, rows, outcome.run | {"seconds": outcome.run["seconds"] * (1 + index % 97 / 97)})
    store.record_request(jobs.requests, jobs.cached_keys)


def measure_python(*arguments: str) -> tuple[float, float]:
    """Run Python with `arguments`, and return its CPU seconds and its peak memory in GB. This needs Linux."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise click.ClickException(f"python {' '.join(arguments)} exited with status {process.returncode}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9


@click.command()
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--seeds", type=click.IntRange(1), default=20, help=f"Seeds, of {CELLS_PER_SEED:,} cells. Default: 20.")
def main(directory: Path, seeds: int) -> None:
    """Fill a store in DIRECTORY with synthetic cells, unless it has them, and time the commands that read it."""
    directory.mkdir(parents=True, exist_ok=True)
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent.parent)
    os.chdir(directory)
    # A child's peak memory includes its parent's, so this process does not import torch.
    measure_python("-c", f"from benchmarks.scale import write_store; write_store({seeds})")
    flags = [f"--{name}={value}" for name, value in get_sweep_options(seeds).items()]
    click.echo(f"| {seeds * CELLS_PER_SEED:,} cells | CPU seconds | Peak memory (GB) |\n|---|--:|--:|")
    for title, arguments in {
        "`bench run`, all cached": ["-m", "bench", "run", *flags],
        "`bench.load`": ["-c", "import bench; bench.load()"],
        "`bench report`": ["-m", "bench", "report"],
        "The HTML page": ["-m", "bench", "report", "--out", "page.html"],
    }.items():
        seconds, gigabytes = measure_python(*arguments)
        click.echo(f"| {title} | {seconds:.1f} | {gigabytes:.2f} |")
    click.echo(f"\nThe HTML page has {Path('page.html').stat().st_size / 1e6:.1f} MB.")


if __name__ == "__main__":
    main()
