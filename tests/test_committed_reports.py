"""The committed reports match the committed summaries."""

import re
import runpy
from pathlib import Path

import bench
from bench.report.render import render_report
from bench.store.store import Store

ROOT = Path(__file__).parent.parent


def read_pages(directory):
    return {path.name: path.read_text("utf-8") for path in directory.glob("*.md")}


def render_reports(results_directory, reports_directory):
    command = runpy.run_path(str(ROOT / "scripts/render-reports"))["render_reports"]
    command(["--results", str(results_directory), "--reports", str(reports_directory)], standalone_mode=False)
    return read_pages(reports_directory)


def test_reports_are_rendered_from_the_summaries(tmp_path):
    assert read_pages(ROOT / "reports") == render_reports(ROOT / "results", tmp_path), "run scripts/render-reports"


def test_summaries_contain_no_absolute_path():
    for summary in (ROOT / "results").glob("*.jsonl"):
        assert not re.findall(r"""["=:@ ](?:/\w+/|~/|[A-Z]:\\\\)[^"]*""", summary.read_text("utf-8")), summary.name


def test_preset_next_to_a_summary_sets_the_heading_and_report_options(one_epoch_models, tmp_path):
    bench.run(methods="natural,bn", corruptions="shot_noise", severities=5, limit=8, results=tmp_path / "store")
    for name in "default", "with-preset":
        (tmp_path / f"{name}.jsonl").write_text(
            render_report(Store(tmp_path / "store").read_results(), format="summary")
        )
    preset = "# Digits\r\n# Only a few.\r\nmethods = ['bn']\r\n# Not this.\r\nreport.metric = 'error'\r\n"
    (tmp_path / "with-preset.toml").write_bytes(preset.encode("utf-8-sig"))
    default_page, preset_page = (text for _, text in sorted(render_reports(tmp_path, tmp_path / "reports").items()))
    assert "| natural" in default_page and "Error" not in default_page
    assert preset_page.startswith("# Digits\n\nOnly a few.\n\n")
    assert "Error" in preset_page and "| natural" not in preset_page and "Not this" not in preset_page
