"""Time each workload, and print and save one row of a Markdown table as soon as it ends."""

import os
import tempfile
import traceback
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from multiprocessing import get_context
from pathlib import Path

import click
import torch

from bench.runtime.devices import choose_device, describe_hardware, lacks_bf16
from benchmarks.inputs import write_inputs
from benchmarks.table import TableFile, get_default_path
from benchmarks.timing import Timing, Trial, configure_baseline_process, load_baselines
from benchmarks.variants import VARIANTS, configure_ttabench_process
from benchmarks.workloads import WORKLOADS

FAILED = "failed"


def start_ttabench_process(trial: Trial, variant: str | None = None) -> ProcessPoolExecutor:
    """Return a new process, which keeps a crash, a CUDA error or the allocator's settings from affecting others."""
    return ProcessPoolExecutor(1, get_context("spawn"), configure_ttabench_process, (trial.device, variant))


def report_failure(error: Exception) -> str:
    """Print the traceback of `error`, and return its table entry."""
    traceback.print_exception(error)
    return f"{FAILED}: {type(error).__name__}"


def format_comparison(seconds: float, timings: list[Timing]) -> str:
    """Return another implementation's time in milliseconds, and the speedup of each of `timings` over it."""
    return f"{seconds * 1000:.3g}: {', '.join(f'{seconds / timing.seconds:.2f}×' for timing in timings)}"


def compare_baselines(trial: Trial, precisions: list[str], peers_file: str | None, repeat_count: int) -> list[str]:
    """Return a workload's table entries: the time in each precision, the overhead, and each baseline's time."""
    baselines, baseline_times, timings = load_baselines(peers_file), defaultdict(list), defaultdict(list)
    with (
        ProcessPoolExecutor(1, get_context("spawn"), configure_baseline_process) as baseline_process,
        start_ttabench_process(trial) as ttabench_process,
    ):
        for _ in range(repeat_count):
            for name in (name for name in baselines if trial.workload.method in baselines[name]):
                baseline_times[name].append(baseline_process.submit(trial.time_baseline, name, peers_file).result())
            for precision in precisions:
                timings[precision].append(ttabench_process.submit(trial.time_ttabench, precision).result())
    best_timings = [min(timings[precision]) for precision in precisions]
    return [
        *map(str, best_timings),
        f"{min(best_timings).overhead:.0%}",
        *(format_comparison(min(times), best_timings) if (times := baseline_times[name]) else "" for name in baselines),
    ]


def compare_variants(trial: Trial, precisions: list[str], variants: list[str], repeat_count: int) -> list[str]:
    """Return a workload's table entries: the time with all kernels, and the time of each variant."""

    def time_variant(variant: str | None) -> list[Timing]:
        with start_ttabench_process(trial, variant) as process:
            return [min(process.map(trial.time_ttabench, [precision] * repeat_count)) for precision in precisions]

    timings = time_variant(None)
    entries = [*map(str, timings)]
    for variant in variants:
        try:
            pairs = zip(time_variant(variant), timings, strict=True)
            entries.append("; ".join(f"{other}: {other.seconds / timing.seconds:.2f}×" for other, timing in pairs))
        except Exception as error:
            entries.append(report_failure(error))
    return entries


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--device", "device_name", help="cpu, cuda, cuda:N or mps. Default: CUDA, else MPS, else the CPU.")
@click.option("--precision", "precisions", type=click.Choice(["fp32", "bf16"]), multiple=True, help="Default: both.")
@click.option("--peers", "peers_file", metavar="FILE", help="Defines PEERS = {name: {method: function}} to time too.")
@click.option("--kernels", "compares_kernels", is_flag=True, help="Compare with every variant, not with the baseline.")
@click.option("--variant", "variants", type=click.Choice(list(VARIANTS)), multiple=True, help="Compare with this one.")
@click.option("--repeats", "repeat_count", type=click.IntRange(1), default=1, help="Report the best of N runs.")
@click.option("--scale", type=click.FloatRange(0, 1, min_open=True), default=1.0, help="Shorten every stream.")
@click.option("--cpu-time", "uses_cpu_time", is_flag=True, help="Measure CPU time, as a busy machine requires.")
@click.option("--output", "output_path", type=click.Path(dir_okay=False, path_type=Path), help="The table's file.")
def main(
    patterns: tuple[str, ...],
    device_name: str | None,
    precisions: list[str],
    peers_file: str | None,
    compares_kernels: bool,
    variants: list[str],
    repeat_count: int,
    scale: float,
    uses_cpu_time: bool,
    output_path: Path | None,
) -> None:
    """Time all workloads, or those that match PATTERNS such as 'tent/*'. The table is saved in docs/benchmarks."""
    workloads = [entry for entry in WORKLOADS if any(fnmatch(entry.name, pattern) for pattern in patterns or ["*"])]
    if not workloads:
        raise click.UsageError(f"No workload matches. Choose from: {', '.join(entry.name for entry in WORKLOADS)}.")
    device, has_failed = choose_device(device_name), False
    precisions = list(precisions or (["fp32"] if lacks_bf16(device) else ["fp32", "bf16"]))
    variants = list(variants or (VARIANTS if compares_kernels else []))
    title = describe_hardware(device) + (": kernels" if variants else "")
    caption = (
        f"Milliseconds of {'CPU' if uses_cpu_time else 'wall'} time per image, and ttabench's speedups. "
        f"Measured with torch {torch.__version__} and `--repeats {repeat_count} --scale {scale:g}`."
    )
    columns = ["Workload", *precisions, *(variants or ["Outside cells", *load_baselines(peers_file)])]
    output_path = output_path or get_default_path(title)
    table = TableFile(output_path, title, caption, columns)
    click.echo(f"Writing {output_path}", err=True)
    click.echo(table.header, nl=False)
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= {"BENCH_CACHE": f"{directory}/cache", "BENCH_OFFLINE": "1"}
        for workload in workloads:
            trial = Trial(workload, workload.get_size(device.type, scale), Path(directory), device, uses_cpu_time)
            try:
                write_inputs(workload, trial.size, trial.data_directory)
                if variants:
                    entries = compare_variants(trial, precisions, variants, repeat_count)
                else:
                    entries = compare_baselines(trial, precisions, peers_file, repeat_count)
            except Exception as error:
                entries = [report_failure(error)]
            has_failed |= any(entry.startswith(FAILED) for entry in entries)
            click.echo(table.save_row(workload.name, entries))
    raise SystemExit(int(has_failed))


if __name__ == "__main__":
    main()
