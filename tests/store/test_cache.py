"""A cell is computed again exactly when something that decides its rows has changed."""

import shutil
from pathlib import Path

import pytest
import torch
from workspace import NETWORK_SOURCE, make_method_source

import bench


def make_scaling_method(name, factor, comment=""):
    return make_method_source(name, f"for images in stream:\n    yield {factor} * model(images)  {comment}")


def test_a_repeat_computes_nothing_and_a_larger_sweep_only_what_is_new(workspace):
    first = workspace.run_sweep("natural,tent", severities="4,5")
    assert workspace.run_and_list_computed("natural,tent", severities="4,5") == []
    assert workspace.run_sweep("natural,tent", severities="4,5").equals(first)
    assert workspace.run_and_list_computed("natural,bn,tent", severities="4,5") == ["bn", "bn"]
    assert workspace.run_and_list_computed("natural", severities="3-5") == ["natural"]


def test_an_edit_recomputes_only_that_method_and_a_comment_nothing(workspace):
    def list_computed(*sources):
        workspace.write_plugin(*sources)
        return workspace.run_and_list_computed("natural,one,other")

    assert list_computed(make_scaling_method("one", 1), make_scaling_method("other", 2)) == ["natural", "one", "other"]
    assert (
        list_computed(
            make_scaling_method("other", 2),
            "# moved",
            make_scaling_method("one", 1, "# a comment"),
            make_scaling_method("new", 3),
        )
        == []
    )
    first = bench.load(methods="one")
    assert list_computed(make_scaling_method("one", 5), make_scaling_method("other", 2)) == ["one"]
    assert (bench.load(methods="one").confidence > first.confidence).all()
    assert list_computed(make_scaling_method("one", 1), make_scaling_method("other", 2)) == []
    assert bench.load(methods="one").equals(first)
    assert bench.load(methods="one", all_versions=True).key.nunique() == 2


def test_an_edit_to_a_helper_recomputes_its_users(workspace):
    workspace.write_plugin(
        "import helper", make_scaling_method("user", "helper.FACTOR"), make_scaling_method("other", 1)
    )
    workspace.write_file("helper.py", "FACTOR = 1")
    workspace.run_sweep("user,other")
    workspace.write_file("helper.py", "FACTOR = 2")
    assert workspace.run_and_list_computed("user,other") == ["user"]


def test_every_setting_that_can_change_a_row_is_in_the_key(workspace):
    workspace.run_sweep("tent")
    workspace.write_file("weights.py", NETWORK_SOURCE.replace("seed(0)", "seed(1)"))
    workspace.write_file("layers.py", NETWORK_SOURCE.replace("ReLU", "GELU"))
    changes = {
        "set": "tent.lr=0.5",
        "seeds": 1,
        "limit": 21,
        "batch_size": 9,
        "order": "file",
        "precision": "bf16",
        "protocol": "multi-pass",
        "stream": "sorted",
        "corruptions": "shot_noise",
        "severities": 4,
    }
    for name, value in [*changes.items(), ("models", "weights.py:tiny"), ("models", "layers.py:tiny")]:
        assert workspace.run_and_list_computed("tent", **{name: value}) == ["tent"], name


def test_a_project_that_moved_computes_nothing(workspace, tmp_path_factory, monkeypatch):
    workspace.write_plugin(make_scaling_method("mine", 1))
    workspace.run_sweep("mine")
    monkeypatch.chdir(shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("elsewhere") / "renamed"))
    monkeypatch.setenv("BENCH_CACHE", "other cache")
    assert workspace.run_and_list_computed("mine") == []


def test_a_cell_alone_equals_the_cell_in_a_sweep(workspace):
    workspace.run_sweep("bn,tent", severities="3-5", seeds="0,1")
    assert bench.load(methods="tent", severities=5, seeds=1).equals(
        workspace.run_sweep("tent", seeds=1, results="alone")
    )


@pytest.mark.parametrize("settings", [{}, {"set": "tent.lr=0.5", "stream": "continual", "corruptions": "noise"}])
def test_the_stored_command_gives_the_stored_cell(workspace, settings):
    rows = workspace.run_sweep("tent", **settings)
    (result,) = workspace.store.read_results()
    assert workspace.invoke_cli(*result.cell.command[1:], "--results", "again").exit_code == 0
    assert bench.load("again").equals(rows)


@pytest.mark.parametrize(
    ("header", "factor"),
    [
        ("def read(name): return float(open(name + '.txt').read())", "read('prior')"),
        ("import numpy as np\nFACTOR = float(np.genfromtxt('prior.txt'))", "FACTOR"),
    ],
)
def test_edit_of_data_file_recomputes_only_its_reader(workspace, header, factor):
    workspace.write_plugin(header, make_scaling_method("reader", factor))
    workspace.write_file("prior.txt", "1")
    workspace.run_sweep("natural,reader")
    assert workspace.run_and_list_computed("natural,reader") == []
    workspace.write_file("prior.txt", "5")
    assert workspace.run_and_list_computed("natural,reader") == ["reader"]
    assert bench.load(methods="reader").equals(workspace.run_sweep("reader", results="empty"))


@pytest.mark.parametrize("options", [{}, {"workers": 2}])
def test_file_cached_by_first_cell_is_an_input_of_all_cells(workspace, options):
    workspace.write_file(
        "helper.py", "import functools\n@functools.cache\ndef read(name): return float(open(name + '.txt').read())"
    )
    body = "for images in stream:\n    yield helper.read('prior') * model(images)"
    workspace.write_plugin("import helper", make_method_source("reader", body, decorator_arguments="one_core=True"))
    workspace.write_file("prior.txt", "1")
    workspace.run_sweep("reader", seeds="0,1,2", **options)
    workspace.write_file("prior.txt", "5")
    assert workspace.run_and_list_computed("reader", seeds="0,1,2") == ["reader"] * 3


def test_edit_of_file_that_factory_reads_recomputes(workspace):
    hook = "\ndef scaled():\n    network, factor = tiny(), float(open('prior' + str('.txt')).read())\n"
    hook += "    network.register_forward_hook(lambda _, inputs, logits: factor * logits)\n    return network\n"
    workspace.write_file("network.py", NETWORK_SOURCE + hook)
    for factor, expected in [(1, ["natural"]), (1, []), (5, ["natural"])]:
        workspace.write_file("prior.txt", str(factor))
        assert workspace.run_and_list_computed("natural", models="network.py:scaled") == expected


def test_edit_of_file_that_corruption_reads_regenerates_images(workspace):
    source = "def dim(image, severity, rng): return image * float(open(f'level{severity}.txt').read())"
    workspace.write_plugin(f"@bench.corruption('dim')\n{source}")
    confidences = []
    for factor, expected in [(1, ["natural"]), (1, []), (0.1, ["natural"])]:
        workspace.write_file("level5.txt", str(factor))
        assert workspace.run_and_list_computed("natural", corruptions="dim") == expected
        confidences.append(bench.load().confidence.mean())
    assert confidences[0] == confidences[1] != confidences[2]


def test_library_patch_in_plugin_recomputes_builtin_method(workspace, monkeypatch):
    monkeypatch.setattr(torch.nn.ReLU, "forward", torch.nn.ReLU.forward)
    workspace.run_sweep("natural")
    workspace.write_plugin("torch.nn.ReLU.forward = lambda self, inputs: inputs")
    assert workspace.run_and_list_computed("natural") == ["natural"]
