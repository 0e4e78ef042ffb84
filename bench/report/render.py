"""Render results in one of the report formats."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.report.ablation import add_parameter_columns, select_ablation_groups
from bench.report.column_groups import collect_column_groups, join_column_groups, join_datasets
from bench.report.comparison_groups import ComparisonGroup, build_comparison_groups
from bench.report.config import ReportConfig
from bench.report.csv_export import render_csv
from bench.report.dataset_means import add_mean_columns
from bench.report.latex import render_latex
from bench.report.markdown import render_markdown
from bench.report.summary import render_summary
from bench.report.table import Table
from bench.report.tabulation import build_tables
from bench.store.store import Result
from bench.utils.errors import BenchError, make_unknown_name_error

FORMAT_BY_SUFFIX = {
    **dict.fromkeys(("", ".md", ".markdown", ".txt"), "markdown"),
    **{".tex": "latex", ".csv": "csv", ".html": "html", ".htm": "html", ".jsonl": "summary"},
}
FORMATS = tuple(dict.fromkeys(FORMAT_BY_SUFFIX.values()))
_BINARY_SUFFIXES = (".pdf", ".png", ".jpg", ".jpeg", ".svg", ".eps", ".xls", ".xlsx", ".ods", ".docx", ".parquet")


def select_format(format: str | None, output_path: Path | None) -> str:
    """Return `format`, or else the format that the suffix of `output_path` stands for."""
    suffix = output_path.suffix.lower() if output_path else ""
    if suffix in _BINARY_SUFFIXES or not (format or suffix in FORMAT_BY_SUFFIX):
        raise BenchError(
            f"--out {output_path}: bench report cannot write a {suffix} file. Use .md, .tex, .html, .jsonl, or .csv "
            "for a spreadsheet. For PDF and PNG figures, use --figures DIR."
            + " To use this suffix anyway, pass --format."
            * (suffix not in _BINARY_SUFFIXES)
        )
    return format or FORMAT_BY_SUFFIX[suffix]


def build_report_groups(results: list[Result], config: ReportConfig) -> list[ComparisonGroup]:
    """Return the comparison groups of `results` that `config` selects, with its display names and order."""
    groups = build_comparison_groups(results, config.display_names)
    if config.baseline and not any(group.find_method(config.baseline) for group in groups):
        labels = dict.fromkeys(method.label for group in groups for method in group.methods)
        raise make_unknown_name_error("baseline", config.baseline, labels)
    return select_ablation_groups(groups, config.ablation, config.baseline) if config.ablation else groups


def render_report(results: list[Result], *, format: str = "markdown", **options: Any) -> str:
    """Return the text of a report.

    Args:
        results: The results to show.
        format: "markdown", "latex", "csv", "html" or "summary".
        **options: The fields of `ReportConfig`.
    """
    if format not in FORMATS:
        raise make_unknown_name_error("format", format, FORMATS)
    groups = build_report_groups(results, config := ReportConfig(**options))
    if format == "summary":
        return render_summary(results)
    if format == "csv":
        return render_csv(groups)
    if format == "html":
        from bench.report.leaderboard import render_html  # imported late, because it loads matplotlib

        return render_html(groups, config)
    if not (tables := list(_build_printed_tables(groups, config))):
        raise BenchError("--layout stream needs a stream that measures visits, forgetting or missed images. Omit it.")
    if config.caption:  # the generated title remains if it is needed to tell several tables apart
        tables = [replace(table, title=config.caption + f" ({table.title})" * (len(tables) > 1)) for table in tables]
    return render_latex(tables, config) if format == "latex" else render_markdown(tables, config)


def _build_printed_tables(groups: list[ComparisonGroup], config: ReportConfig) -> Iterator[Table]:
    is_by_dataset = config.layout == "datasets"
    for members in collect_column_groups(groups, ["dataset"] if is_by_dataset else config.column_groups):
        tables_by_header = {header: list(build_tables(group, config)) for header, group in members.items()}
        if is_by_dataset:
            tables = [add_mean_columns(table, members, config.means) for table in join_datasets(tables_by_header)]
        else:
            tables = join_column_groups(tables_by_header)
        for table in tables:
            yield add_parameter_columns(table, list(members.values()), config.ablation) if config.ablation else table
