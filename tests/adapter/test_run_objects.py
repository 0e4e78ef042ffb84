"""`bench.run` with a module, a torch dataset and a function, and --save-adapted."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from method_runner import draw_uniform
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData
from workspace import run_python

import bench

SCRIPT = """
import sys, torch, bench
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activations = nn.Linear(12, 3), [torch.tanh]

    def forward(self, images):
        return self.linear(self.activations[0](images.flatten(1)))

def mine(model, stream):
    for images in stream:
        yield model(images) * 2

torch.manual_seed(0)
dataset = torch.utils.data.TensorDataset(torch.rand(9, 3, 2, 2), torch.arange(9) % 3)
sys.stderr = sys.stdout
bench.run(methods=[mine, "natural"], models=Net(), datasets=dataset, workers=int(sys.argv[1]), device="cpu")
"""


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.linear, self.activations = nn.BatchNorm2d(3), nn.Linear(192, 4), [F.relu]

    def forward(self, images):
        return self.linear(self.activations[0](self.norm(images)).flatten(1))


def build_dataset(image_count=12):
    return TensorDataset((draw_uniform(image_count, 3, 8, 8) * 255).round() / 255, torch.arange(image_count) % 4)


def make_method(scale):
    def scaled(model, stream):
        for images in stream:
            yield model(images) * scale

    return scaled


def run_objects(**options):
    defaults = {"methods": make_method(2), "models": Network(), "datasets": build_dataset(), "order": "file"}
    return bench.run(device="cpu", **defaults | options)


def test_rows_are_the_modules_predictions_on_the_dataset(workspace):
    network, dataset = Network(), build_dataset()
    rows = run_objects(methods="natural", models={"my net": network}, datasets={"mine": dataset})
    assert network.training and (rows.model[0], rows.dataset[0]) == ("my net", "mine")
    assert rows.prediction.tolist() == network.eval()(dataset.tensors[0]).argmax(1).tolist()
    assert rows.label.tolist() == dataset.tensors[1].tolist()


@pytest.mark.parametrize("change", ["weight", "buffer", "activation", "hook", "pixel", "label", "method"])
def test_a_changed_object_recomputes_the_cell(workspace, change):
    network, dataset = Network().requires_grad_(False), build_dataset()
    run_objects(models=network, datasets=dataset)
    {
        "weight": lambda: network.linear.bias.add_(1e-6),
        "buffer": lambda: network.norm.running_mean.add_(1),
        "activation": lambda: network.activations.insert(0, F.gelu),
        "hook": lambda: network.register_forward_hook(lambda module, inputs, output: -output),
        "pixel": lambda: dataset.tensors[0][11, 2, 7].zero_(),
        "label": lambda: dataset.tensors[1][1].zero_(),
        "method": lambda: None,
    }[change]()
    run_objects(models=network, datasets=dataset, methods=make_method(3 if change == "method" else 2))
    assert len(workspace.get_file_signatures()) == 2 and workspace.get_statuses() == [("scaled", "ok")]


def test_equal_objects_are_cached(workspace):
    run_objects()
    signatures, network = workspace.get_file_signatures(), Network().eval()
    network(draw_uniform(2, 3, 8, 8)).sum().backward()
    images, labels = build_dataset().tensors
    dataset = Subset(TensorDataset((images * 255).round().byte(), labels), range(12))
    run_objects(models={"renamed": network.requires_grad_(False)}, datasets=dataset)
    assert workspace.get_file_signatures() == signatures


def test_objects_of_a_script_reach_the_workers_and_stay_cached_in_a_new_process(workspace):
    assert "2 to run" in run_python(SCRIPT, 2) and workspace.get_statuses() == [("mine", "ok"), ("natural", "ok")]
    assert "0 to run, 2 cached" in run_python(SCRIPT, 1)


def test_a_final_normalize_applies_to_the_module(workspace):
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.5, 0.4, 0.3), (0.2, 0.2, 0.3))])
    network, dataset = Network().eval(), FakeData(40, (3, 8, 8), 4, transform)
    rows = run_objects(methods="natural", models=network, datasets=dataset, corruptions="clean,contrast", severities=5)
    expected = network(next(iter(DataLoader(dataset, 40)))[0]).softmax(1).amax(1)
    torch.testing.assert_close(torch.tensor(rows.confidence[:40].to_numpy()), expected)
    assert rows.confidence[40:].tolist() != rows.confidence[:40].tolist()


def test_a_limit_selects_every_class_of_a_sorted_dataset(workspace):
    dataset = TensorDataset(draw_uniform(80, 3, 8, 8), torch.arange(80) // 20)
    rows = run_objects(datasets=dataset, limit=20)
    assert set(rows.label) == {0, 1, 2, 3} and (rows["sample"] // 20 == rows.label).all()


def test_a_method_that_needs_source_images_needs_source_data(workspace, capsys):
    run_objects(methods=["natural", "eata"])
    assert "pass it to bench.run as source_data" in capsys.readouterr().err
    assert len(run_objects(methods="eata", source_data=build_dataset(20))) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": DataLoader(build_dataset())}, "Pass loader.dataset"),
        ({"datasets": TensorDataset(draw_uniform(4, 3, 8, 8) - 1, torch.arange(4))}, r"need images in \[0, 1\]"),
        ({"datasets": TensorDataset(draw_uniform(4, 3, 8, 8))}, r"Return \(image, label\)"),
        ({"datasets": TensorDataset(draw_uniform(4, 3, 8, 8), draw_uniform(4))}, "Return a class index"),
        ({"datasets": Subset(build_dataset(), [])}, "is empty"),
        ({"methods": [make_method(1), make_method(2)]}, "two different functions named 'scaled'"),
        ({"methods": lambda model, stream: None}, "defined with `def`"),
        ({"models": "module:Network"}, "stands for a Python object"),
        ({"models": None}, "Pass a trained model"),
    ],
)
def test_invalid_objects_name_the_remedy(workspace, options, message):
    with pytest.raises(bench.BenchError, match=message):
        run_objects(**options)


def test_save_adapted_stores_the_final_weights_even_of_a_cached_cell(workspace):
    options = {"methods": ["natural", "tent"], "batch_size": 4}
    rows = run_objects(**options)
    assert run_objects(save_adapted=True, **options).confidence.tolist() == rows.confidence.tolist()
    (path,) = Path("results/adapted").rglob("*.safetensors")
    adapter, signatures = bench.adapt("tent", Network()), workspace.get_file_signatures()
    for images in build_dataset().tensors[0].split(4):
        adapter(images)
    torch.testing.assert_close(load_file(path), adapter.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(load_file(path)["norm.bias"], Network().norm.bias)
    run_objects(save_adapted=True, **options)
    assert workspace.get_file_signatures() == signatures
