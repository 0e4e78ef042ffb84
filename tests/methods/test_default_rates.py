"""The default learning rates that cells store. The expected values are those of main.py in mr-eggplant/SAR."""

import pytest
import timm
import torch

from bench.api.learning_rates import DefaultContext
from bench.config.sweep_config import build_sweep_config
from bench.plugins import find_method, load_plugins


@pytest.mark.parametrize(
    ("architecture", "expected_rates"),
    [
        ("resnet50", {1: 7.8125e-6, 16: 1.25e-4, 32: 2.5e-4, 64: 2.5e-4, 256: 2.5e-4}),
        ("resnet50_gn", {1: 7.8125e-6, 64: 2.5e-4}),
        ("convnext_tiny", {1: 7.8125e-6, 64: 2.5e-4}),
        ("vit_base_patch16_224", {1: 1.5625e-5, 16: 2.5e-4, 64: 1e-3, 128: 2e-3}),
    ],
)
def test_rates_on_large_images_follow_sars_code(architecture, expected_rates):
    load_plugins()
    with torch.device("meta"):
        network = timm.create_model(architecture)
    for batch_size, expected_rate in expected_rates.items():
        for name in "tent", "eta", "eata", "rdumb", "sar", "deyo":
            defaults = find_method(name).resolve_defaults(DefaultContext(["large", "imagenet"], batch_size, network))
            factor = 2 if batch_size == 1 and name in ("sar", "deyo") else 1
            assert (defaults["lr"], defaults.get("optimizer", "sgd")) == (pytest.approx(factor * expected_rate), "sgd")


@pytest.mark.parametrize(
    ("name", "scope", "expected_rate"),
    [("roid", "cifar10", 2.5e-4), ("tent", "segmentation", 1e-3), ("rotta", "cifar10", 1e-3), ("ttt", "cifar10", 1e-3)],
)
def test_only_rates_of_one_step_per_batch_of_images_are_scaled(name, scope, expected_rate):
    load_plugins()
    assert find_method(name).resolve_defaults(DefaultContext([scope], 8, torch.nn.Identity()))["lr"] == expected_rate


def test_cells_store_the_resolved_rate_and_keep_a_typed_one(workspace):
    scaled_rows = workspace.run_sweep("tent", batch_size="8,32")
    workspace.run_sweep("tent", batch_size=8, set="tent.lr=1e-3")
    cells = [result.cell for result in workspace.store.read_results()]
    actual = [(cell.batch_size, cell.parameters["lr"], cell.overrides) for cell in cells]
    assert actual == [(8, 2.5e-4, {}), (32, 1e-3, {}), (8, 1e-3, {"lr": 1e-3})]
    assert cells[0].dataset_defaults == {"lr": 2.5e-4} and len(scaled_rows) == 40
    assert workspace.run_and_list_computed("tent", batch_size=8, set="tent.lr=2.5e-4") == []


@pytest.mark.parametrize(
    ("part", "scopes", "name", "default_rate", "authors_rate"),
    [
        ("cifar10", ["cifar10"], "ttt++", 1e-3, 1e-2),
        ("cifar10-multi-pass", ["cifar10", "multi-pass"], "ttac", 1e-4, 1e-2),
        ("cifar100", ["cifar100"], "ttac", 1e-5, 1e-4),
        ("imagenet", ["large", "imagenet"], "ttt++", 1e-4, 1e-4),
        ("kather", ["large", "kather"], "tesla", 1e-3, 5e-3),
    ],
)
def test_rates_for_the_authors_networks_are_only_in_the_preset(part, scopes, name, default_rate, authors_rate):
    load_plugins()
    assert find_method(name).resolve_defaults(DefaultContext(scopes, 64, torch.nn.Identity()))["lr"] == default_rate
    assert build_sweep_config(f"tesla-paper:{part}").set[f"{name}.lr"] == [authors_rate]
