"""The presets for CLIP and ViT-B."""

from itertools import product

import pytest
from click.testing import CliRunner
from data.samples import GOLDFISH, write_classes

import bench
from bench.cli import report
from bench.data.catalog import open_dataset
from bench.plugins import find_method, load_plugins
from bench.presets import describe, read_preset
from bench.report.published import read_published_records

PRESETS = [name for name, _ in describe() if name.startswith(("clip-", "vit-"))]


@pytest.mark.parametrize("name", PRESETS)
def test_methods_and_datasets_exist(name, tmp_path):
    load_plugins()
    preset = read_preset(name)
    assert [find_method(method).name for method in preset["methods"]] == preset["methods"]
    assert all(open_dataset(spec, tmp_path) for spec in preset["datasets"])


def test_every_published_value_of_a_model_spec_belongs_to_a_preset():
    requested = {
        (model, dataset.replace("-5k", "").removesuffix(":source=val"), method, "continual" in preset.get("stream", ()))
        for preset in map(read_preset, PRESETS)
        for model, dataset, method in product(preset["models"], preset["datasets"], preset["methods"])
    }
    published = {
        (record["model"], record["dataset"], record["method"], record["protocol"] == "continual")
        for record in read_published_records()
        if ":" in record["model"]
    }
    assert published and published <= requested


def test_natural_shifts_run_and_render_one_table(tiny_clip, tmp_path):
    write_classes(tmp_path / "imagenet-a", ["n01498041"], per_class=2)
    write_classes(tmp_path / "imagenet-r", [GOLDFISH], per_class=1)
    options = {"models": tiny_clip, "datasets": "imagenet-a,imagenet-r", "methods": "natural,onzeta"}
    options |= {"preset": "clip-natural-shifts", "results": tmp_path / "results"}
    bench.run(data_dir=tmp_path, **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    text = CliRunner().invoke(report.command, [*flags, "--published=clip:ViT-B-16"], catch_exceptions=False).stdout
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    assert rows[0] == ["Method", "A", "R"]
    assert [row[0] for row in rows[2:]] == ["natural", "natural † Huang 2026", "natural † Farina 2024", "onzeta"]
    assert [cell[:5] for cell in rows[3][1:]] == ["47.9†", "74.0†"]
    assert "OOD mean is omitted" in text
