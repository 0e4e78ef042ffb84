import json
from copy import deepcopy

import pytest
import torch
from PIL import Image

import bench
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

FACTORY_TEMPLATE = """
import random
from types import SimpleNamespace
import numpy as np
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, {output_count})
        self.body = nn.Sequential(nn.Conv2d({channels}, 4, 3), nn.BatchNorm2d(4), nn.AdaptiveAvgPool2d(2))
        self.hidden = nn.Linear(16, 6)
        self.unused = nn.Linear(2, 2)
        self.out.bias.data += random.random() + np.random.rand()

    def forward(self, x):
        features = self.hidden(self.body(x).{flatten}).{activation}()
        x = self.out(features)
        return {result}

def make():
    net = Net().train()
    {setup_code}
    return net
"""
TEMPLATE_DEFAULTS = {
    "output_count": 10,
    "channels": 3,
    "flatten": "flatten(1)",
    "activation": "relu",
    "result": "x",
    "setup_code": "",
}


@pytest.fixture
def load_factory(tmp_path, make_metadata):
    def write_and_load_factory(metadata=None, function="make", class_map=None, **overrides):
        (tmp_path / "net.py").write_text(FACTORY_TEMPLATE.format(**TEMPLATE_DEFAULTS | overrides))
        return load_source_model(f"{tmp_path / 'net.py'}:{function}", metadata or make_metadata(), class_map=class_map)

    return write_and_load_factory


def test_factory_is_deterministic(load_factory):
    original, modified = load_factory(), load_factory(setup_code="# a comment")
    assert (original.name, original.weights, original.code) == ("net:make", modified.weights, modified.code)


def test_editing_the_code_changes_only_the_code_hash(load_factory):
    original, modified = load_factory(), load_factory(activation="tanh")
    assert original.weights == modified.weights
    assert original.code != modified.code


def test_a_layer_setting_from_the_environment_changes_the_code_hash(load_factory, monkeypatch):
    code_hashes = set()
    for eps in ("0.1", "0.2"):
        monkeypatch.setenv("NET_EPS", eps)
        code_hashes.add(load_factory(setup_code="import os; net.body[1].eps = float(os.environ['NET_EPS'])").code)
    assert len(code_hashes) == 2


def test_loading_sets_eval_mode_and_preserves_the_buffers(load_factory, images):
    model = load_factory().model
    torch.testing.assert_close(model(images)[:1], model(images[:1]))
    assert not model.network.body[1].running_mean.any()
    assert model.network.body[1].num_batches_tracked == 0


def test_the_head_is_the_last_linear_layer_to_run(load_factory, images):
    model = load_factory().model
    assert (model.head_name, model.channels_last, model.features(images).shape) == ("out", True, (3, 6))
    assert "features" not in load_factory(output_count=12, result="x[:, :10]").model.get_capabilities()


@pytest.mark.parametrize("channels", [1, 3])
def test_network_that_uses_view_keeps_the_default_memory_format(channels, load_factory, make_metadata, images):
    model = load_factory(make_metadata(channels=channels), channels=channels, flatten="view(len(x), -1)").model
    assert not model.channels_last
    assert model(images[:, :channels]).shape == (3, 10)


def test_lazy_layers_are_initialized_and_frozen_layers_are_unfrozen(load_factory):
    setup_code = "net.hidden = nn.LazyLinear(6); net.out.requires_grad_(False)"
    source = load_factory(setup_code=setup_code)
    assert source.weights == load_factory(setup_code=setup_code).weights
    assert all(parameter.requires_grad for parameter in source.model.parameters())


def test_declared_attributes_are_applied(load_factory):
    assert (load_factory().model.preprocess.size, load_factory().clean_accuracy) == (None, None)
    source = load_factory(setup_code="net.input_size, net.input_crop, net.clean_accuracy = 48, 0.9, 91.5")
    assert (source.model.preprocess.size, source.model.preprocess.crop, source.clean_accuracy) == (
        48,
        0.9,
        91.5,
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"function": "mak"}, "Did you mean 'make'"),
        ({"setup_code": "1 / 0"}, "ZeroDivisionError"),
        ({"setup_code": "net = 3"}, "must return a torch.nn.Module, not int"),
        ({"setup_code": "net.clean_accuracy = 0.94"}, "must be a percentage"),
        ({"setup_code": "net.input_size = (3, 32, 32)"}, "must be one side"),
        ({"setup_code": "net.class_names = ['a']"}, "names 1 classes but has 10 outputs"),
        ({"channels": 2}, r"fails on a batch of shape \[2, 3, 32, 32\]"),
        ({"result": "x + 1, x + 2"}, "2 tensors could be the logits"),
        ({"result": "None"}, "0 tensors could be the logits"),
        ({"output_count": 1, "result": "x.sigmoid()"}, "remove its softmax or sigmoid"),
        ({"result": "x[0]"}, "logits for each image"),
        ({"result": "x.softmax(1)"}, "remove its softmax"),
    ],
)
def test_invalid_factories_are_rejected(overrides, message, load_factory):
    with pytest.raises(BenchError, match=message):
        load_factory(**overrides)


@pytest.mark.parametrize(("output_count", "class_count"), [(1001, 1000), (1000, 200), (10, 100)])
def test_class_count_mismatch_reports_both_counts(output_count, class_count, load_factory, make_metadata):
    with pytest.raises(BenchError, match=f"{output_count:,} outputs, but toy has {class_count:,} classes"):
        load_factory(make_metadata(class_count), output_count=output_count)


def test_class_map_selects_the_outputs(load_factory, make_metadata, images, tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({"dog": 2, "cat": 7, "not in the dataset": 0}))
    mapped_model = load_factory(make_metadata(("cat", "dog")), class_map=tmp_path / "map.json").model
    assert torch.equal(mapped_model(images), load_factory().model(images)[:, [7, 2]])


def test_normalization_options_apply_before_the_network(load_factory, images):
    normalized_model = load_factory(function="make:mean=0.5:std=0.25").model
    torch.testing.assert_close(normalized_model(images), load_factory().model((images - 0.5) / 0.25))


@pytest.mark.parametrize(
    "result",
    [
        "x, features",
        "features, x",
        "[x.softmax(1), x, x.argmax(1), x.sum()]",
        "nn.functional.normalize(features), x",
        "x, self.unused(features[:, :2])",
        "{'aux': x + 1, 'logits': x}",
        "{'embedding': features, 'scores': x}",
        "SimpleNamespace(logits=x)",
        "([features], [x])",
        "(x + 1, x, features) if self.training else x",
        "(features, x) if self.training else (x, features)",
    ],
)
def test_logits_are_found_in_structured_outputs_in_both_modes(result, load_factory, images):
    expected, actual = load_factory().model, load_factory(result=result).model
    assert actual.head_name == "out"
    for is_training in (False, True):
        assert torch.equal(actual.train(is_training)(images), expected.train(is_training)(images))


def test_ambiguous_train_mode_output_fails_only_in_train_mode(load_factory, images):
    model = load_factory(result="(x + 1, x + 2) if self.training else x").model
    assert model(images).shape == (3, 10)
    with pytest.raises(BenchError, match="in train mode"):
        model.train()(images)


@pytest.mark.parametrize(
    "overrides",
    [{"result": "x.squeeze()"}, {"flatten": "flatten(1).squeeze()"}, {"flatten": "flatten(1).squeeze().flatten(1)"}],
)
def test_a_single_image_keeps_its_batch_dimension(overrides, load_factory, images):
    expected, actual = load_factory().model, load_factory(**overrides).model
    for is_training in (False, True):
        torch.testing.assert_close(
            actual.train(is_training).logits_and_features(images[:1]),
            expected.train(is_training).logits_and_features(images[:1]),
        )


@pytest.mark.parametrize("result", ["x", "x.squeeze(1)", "x.squeeze()"])
@pytest.mark.parametrize("image_count", [1, 3])
def test_one_logit_is_the_log_odds_of_the_second_class(result, image_count, load_factory, make_metadata, images):
    source, images = (
        load_factory(make_metadata(("benign", "tumor")), output_count=1, result=result),
        images[:image_count],
    )
    model = source.model
    logits, features = model.logits_and_features(images)
    torch.testing.assert_close(logits.softmax(1)[:, 1], model.network(images).sigmoid().view(-1))
    torch.testing.assert_close(model.classify_features(features), logits)
    assert torch.equal(model.class_weights[1:] - model.class_weights[:1], model.head.weight)
    assert "'tumor'" in source.note


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("api", ["nn.utils", "nn.utils.parametrizations"])
@pytest.mark.parametrize("dim", [0, 1, None])
def test_weight_norm_keeps_its_function_and_survives_copies(api, dim, load_factory, images):
    setup_code = (
        f"[{api}.weight_norm(layer, dim={dim}) for layer in (net.out, net.body[0])]; "
        "[parameter.data.mul_(-2) for parameter in net.out.parameters()]; "
        "import torch; net.expected = net.eval()(torch.ones(2, 3, 8, 8)).detach()"
    )
    model = load_factory(setup_code=setup_code).model
    model(images).sum().backward()
    assert len([parameter.grad for parameter in model.head.parameters() if parameter.grad is not None]) == 3
    torch.testing.assert_close(deepcopy(model)(torch.ones(2, 3, 8, 8)), model.network.expected)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_methods_that_use_the_head_run_on_a_weight_normalized_binary_network_with_structured_output(
    load_factory, make_metadata, tmp_path
):
    overrides = {
        "output_count": 1,
        "flatten": "flatten(1).squeeze()",
        "result": "(features, x.squeeze()) if self.training else {'logits': x.squeeze()}",
        "setup_code": "nn.utils.weight_norm(net.out)",
    }
    load_factory(make_metadata(2), **overrides)
    for index in range(5):
        (directory := tmp_path / f"images/class{index % 2}").mkdir(parents=True, exist_ok=True)
        Image.effect_noise((16, 16), 50).convert("RGB").save(directory / f"{index}.png")
    methods = ["tent", "t3a", "lame", "shot", "adacontrast", "cotta", "memo"]
    rows = bench.run(
        methods=methods,
        datasets=f"folder:{tmp_path / 'images'}",
        models=f"{tmp_path / 'net.py'}:make",
        batch_size=2,
        device="cpu",
        results=tmp_path / "results",
    )
    assert rows.groupby("method", observed=True).size().to_dict() == dict.fromkeys(methods, 5)
