"""Test the figures and the HTML leaderboard."""

import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from bench.report.comparison_groups import build_comparison_groups
from bench.report.config import ReportConfig
from bench.report.figures import draw_figures

SPECIAL_NAME = "_</script><img/src=x/onerror=alert(1)>$\\x$字"
OFFLINE_FLAGS = "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"


@pytest.fixture
def populated_store(store):
    for severity in 1, 2:
        for method, accuracy, seconds in ("natural", 50, 1), ("tent", 80, 4), (SPECIAL_NAME, 9.5, 2):
            command = ["bench", "run", "--methods", method, "--severities", str(severity)]
            store.add(
                accuracy - severity,
                method=method,
                severity=severity,
                command=command,
                run={"seconds": seconds},
            )
        store.add(method="broken", severity=severity, failed="out of memory")
    return store


def test_five_figures_are_written_as_png_and_pdf(populated_store, tmp_path):
    populated_store.report("--figures", tmp_path / "figures")
    png_paths = sorted((tmp_path / "figures").glob("*.png"))
    assert len(png_paths) == 5
    for path in png_paths:
        with Image.open(path) as image:
            assert image.width > 800
        assert path.with_suffix(".pdf").read_bytes().startswith(b"%PDF")


def test_figures_plot_the_stored_values_and_list_incomplete_methods(populated_store):
    (group,) = build_comparison_groups(populated_store.read_results())

    figures = draw_figures(group, ReportConfig())

    def get_tent_points(name):
        (line,) = (line for line in figures[name].axes[0].lines if line.get_label() == "tent")
        return line.get_xydata()

    assert get_tent_points("accuracy-by-severity").tolist() == [[1, 79], [2, 78]]
    assert get_tent_points("accuracy-against-cost").tolist() == [[20, 78.5]]
    assert get_tent_points("reliability").tolist() == [[75, 78]]
    assert get_tent_points("accuracy-along-stream").mean(axis=0) == pytest.approx([100, 78])
    heat_map = figures["accuracy-heat-map"]
    np.testing.assert_array_equal(heat_map.axes[0].images[0].get_array().filled(-1).flat, [48.5, 78.5, 8, -1])
    assert "broken (failed)" in heat_map.texts[0].get_text().replace("\n", " ")


@pytest.fixture
def page():
    executable = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_FLAGS.split())
        yield browser.new_page(offline=True)
        browser.close()


def test_leaderboard_in_a_browser(populated_store, page, tmp_path):
    populated_store.add(model="second", weights="2222222222")
    path = tmp_path / "leaderboard.html"
    populated_store.report("--out", path)
    page_errors, requests = [], []
    page.on("pageerror", lambda error: page_errors.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    table = page.locator(".results").first

    def get_labels():
        return table.locator("tbody th:visible").all_text_contents()

    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 5
    table.get_by_role("button", name="Accuracy (%)", exact=True).click()
    assert get_labels() == ["tent", "natural", SPECIAL_NAME, "broken"]
    table.get_by_role("button", name="Accuracy (%)").first.click()
    assert get_labels() == [SPECIAL_NAME, "natural", "tent", "broken"]
    table.get_by_role("button", name="Time per image").click()
    assert get_labels() == ["natural", SPECIAL_NAME, "tent", "broken"]

    table.get_by_role("button", name="8.0", exact=True).click()
    dialog = page.get_by_role("dialog")
    dialog.wait_for()
    commands = [shlex.split(text) for text in dialog.locator("pre").all_text_contents()]
    assert commands == [["bench", "run", "--methods", SPECIAL_NAME, "--severities", severity] for severity in "12"]
    dialog.locator("summary").first.click()
    assert "batch_size\n20" in dialog.inner_text()
    page.keyboard.press("Escape")
    table.get_by_role("button", name="FAILED").first.click()
    dialog.locator("summary").first.click()
    assert "failed: out of memory" in dialog.inner_text()
    dialog.get_by_role("button", name="Close").click()
    page.locator(".results").nth(1).get_by_role("button", name="79.0").click()
    dialog.wait_for()
    assert "Accuracy (%)\n79.0" in dialog.inner_text() and "versions.torch\n2" in dialog.inner_text()
    page.keyboard.press("Escape")

    page.get_by_label("Methods").fill("TEN, nat")
    assert get_labels() == ["natural", "tent"]
    page.get_by_label("Setting").select_option("1")
    assert [title[:14] for title in page.locator("section:visible h2").all_text_contents()] == ["digits, second"]
    assert not page_errors
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
