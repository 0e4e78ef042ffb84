"""Test which batch size a cell gets when --batch-size is not set."""

import pytest
from torch import nn
from workspace import make_method_source

import bench
from bench.api.method import METHODS
from bench.config.sweep_config import build_sweep_config
from bench.data.catalog import open_dataset
from bench.planning.method_config import expand_method_configs
from bench.plugins import load_plugins
from bench.sweep import plan_sweep


def plan_batch_sizes(workspace, methods, **overrides):
    config = build_sweep_config(**workspace.build_options(methods, batch_size=None) | overrides)
    return {spec.method.name: spec.batch_size for spec in plan_sweep(config).cell_specs}


def get_batch_size(name, config, metadata, image_size, protocol="one-pass"):
    method, network = METHODS[name], nn.Identity()
    (method_config,) = expand_method_configs(method, {}, config, metadata, network, image_size, protocol, "reset")
    return method_config.batch_size


@pytest.mark.parametrize("protocol", ["one-pass", "multi-pass"])
@pytest.mark.parametrize(
    ("dataset", "image_size", "expected"),
    [("cifar10", 32, 200), ("kather", 224, 64), ("mnist-demo", 28, 50), ("prostate", 256, 16), ("visda-s", 720, 8)],
)
def test_online_methods_and_plugins_share_one_batch_size(workspace, dataset, image_size, expected, protocol):
    load_plugins([workspace.write_plugin(make_method_source("mine"))])
    config = build_sweep_config()
    metadata = open_dataset(dataset, config.data_dir).metadata
    names = [name for name, method in METHODS.items() if method.state == "online"]
    assert {"mine", "tent", "tesla", "ttac"} <= set(names)
    assert {get_batch_size(name, config, metadata, image_size, protocol) for name in names} == {expected}


@pytest.mark.parametrize("preset", ["tesla-paper", "tesla-ablations", "ttcp-paper"])
def test_paper_presets_keep_the_batch_sizes_of_the_authors(preset):
    load_plugins()
    config = build_sweep_config(preset)
    metadata = open_dataset("cifar10", config.data_dir).metadata
    expected = {"tent": 200, "shot": 64, "tesla": 128, "ttac": 256, "ttt++": 256}
    assert {name: get_batch_size(name, config, metadata, 32) for name in expected} == expected


def test_a_declaration_applies_to_its_plugin_only_and_the_option_to_all(workspace):
    workspace.write_plugin(
        make_method_source("plain"), make_method_source("declared", decorator_arguments="batch_size=7")
    )
    assert plan_batch_sizes(workspace, "tent,plain,declared") == {"tent": 50, "plain": 50, "declared": 7}
    assert plan_batch_sizes(workspace, "plain") == {"plain": 50}
    assert set(plan_batch_sizes(workspace, "shot,declared", batch_size=9, paper_batch_sizes=True).values()) == {9}


def test_paper_batch_sizes_must_be_a_boolean():
    with pytest.raises(bench.BenchError, match="must be true or false, but got 'no'"):
        build_sweep_config(paper_batch_sizes="no")
