"""The `bench report` command."""

from pathlib import Path
from typing import Any

import click

from bench.cli import flags
from bench.cli.flags import list_option, option
from bench.utils.console import format_count, print_status
from bench.utils.errors import BenchError
from bench.utils.files import write_atomically

_FILTER_DESCRIPTIONS = {
    "--methods": "methods",
    "--datasets": "datasets",
    "--models": "models",
    "--corruptions": "corruptions or corruption groups",
    "--severities": "severities, such as 1,3-5",
    "--seeds": "seeds",
    "--limit": "numbers of images",
    "--batch-size": "batch sizes",
    "--order": "image orders",
    "--stream": "streams",
    "--protocol": "protocols",
    "--precision": "precisions",
    "--device": "device types",
    "--recipes": "training recipes",
}
# The formats to which a flag applies, if not all. A preset may set these options for any format.
_FORMATS_BY_OPTION = {
    "caption": ("latex", "markdown"),
    "column_groups": ("latex", "markdown"),
    "label": ("latex",),
    "environment": ("latex",),
}

add_filter_flags = flags.combine_options(
    *(
        list_option(f"{flag} A,B", f"Include only these {description}. Default: all.")
        for flag, description in _FILTER_DESCRIPTIONS.items()
    )
)


@click.command("report")
@option("--results DIR", "The store directory or summary file to read. Default: the preset's, or results.")
@option("--preset NAME|FILE.toml", "Use this preset's cells and options. Flags override them. Default: none.")
@option("--format NAME", "markdown, latex, csv, html or summary. Default: from the --out suffix, or markdown.")
@flags.path_option("--out FILE", "The output file: .md, .tex, .csv, .html or .jsonl. Default: stdout.", type=flags.FILE)
@option(
    "--metric NAME",
    "accuracy, error, class-error, top5, mce, ece, nll, brier, dice, dice-std, miou, time or memory. "
    "Default: the dataset's standard metric.",
)
@option("--layout NAME", "The layout: auto, severity, corruption, summary, mean, datasets or stream. Default: auto.")
@list_option("--column-groups A,B", "Join tables that differ in dataset, model, stream or protocol. Default: none.")
@option("--ablation METHOD", "Show only METHOD, with one column per parameter that varies. Default: all methods.")
@option("--baseline METHOD", "Add tables of paired gains and changed predictions against METHOD. Default: none.")
@option("--paired-ties", "Also bold values statistically tied with the best. Default: off.", default=None)
@option("--published [MODEL]", "Add the values that papers report. Default: off.", is_flag=False, flag_value="")
@option("--caption TEXT", "The caption of the table, as plain text. Default: the metric, dataset and model.")
@option("--label KEY", "The LaTeX \\label of the table. Further tables get KEY-2, KEY-3 and so on. Default: none.")
@option("--environment NAME", "The LaTeX environment: table, table* or the bare tabular. Default: table.")
@option("--provenance/--no-provenance", "Print the settings below tables and figures. Default: on.", default=None)
@flags.path_option("--figures DIR", "Also write PNG and PDF figures to DIR. Default: none.", type=flags.DIRECTORY)
@option("--figure-titles/--no-figure-titles", "Print a title above each figure. Default: on.", default=None)
@option("--figure-width INCHES", "The printed width of figures, such as 3.3. Default: a size for screens.", type=float)
@option("--set METHOD.NAME=A,B", "Include only these hyperparameter values. Repeatable. Default: all.", multiple=True)
@add_filter_flags
def command(
    results: str | None, preset: str | None, format: str | None, out: Path | None, figures: Path | None, **values: Any
) -> None:
    """Render tables, figures or a leaderboard from stored results."""
    from bench.config.overrides import parse_settings
    from bench.presets import read_preset
    from bench.report.config import ReportConfig
    from bench.report.hyperparameter_filter import filter_by_hyperparameters
    from bench.report.presets import get_filter_order, get_report_options, select_preset_results
    from bench.report.render import build_report_groups, render_report, select_format
    from bench.report.summary import open_results
    from bench.store.filters import FILTERS, filter_results

    format = select_format(format, out)
    for name, formats in _FORMATS_BY_OPTION.items():
        if values[name] is not None and format not in formats:
            flag, choices = "--" + name.replace("_", "-"), " or ".join(formats)
            raise BenchError(f"{flag} does not apply to the format {format}. Omit it, or use --format {choices}.")
    filters, settings = {name: values.pop(name) for name in FILTERS}, parse_settings(list(values.pop("set")))
    options = get_report_options(preset) if preset else {}
    options |= {name: value for name, value in values.items() if value is not None}
    options["order"] = options.get("order", {}) | get_filter_order(filters)
    results = results or str((read_preset(preset) if preset else {}).get("results", "results"))
    if out and out.resolve() == Path(results).expanduser().resolve():
        raise BenchError(f"--out would overwrite the input {results}. Choose a different output file.")
    stored = open_results(results)
    # Colors are assigned before filtering, so that a method has the same color in every report on this store.
    options["color_order"] = list(dict.fromkeys(result.cell.method for result in stored))
    selected = select_preset_results(preset, stored, filters, settings) if preset else filter_results(stored, **filters)
    selected = filter_by_hyperparameters(selected, settings)
    content = render_report(selected, format=format, **options).encode()  # a terminal's encoding may lack ±
    if figures:
        from bench.report.figures import write_figures

        config = ReportConfig(**options)
        figure_paths = write_figures(build_report_groups(selected, config), figures, config)
        print_status(f"Wrote {format_count(len(figure_paths), 'file')} to {figures}.")
    if out is None:
        click.echo(content, nl=False)
    else:
        with write_atomically(out) as temporary_path:
            temporary_path.write_bytes(content)
