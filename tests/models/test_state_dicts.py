from argparse import Namespace
from functools import reduce
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from bench.models.architectures.classifiers import make_network
from bench.models.build import build_model
from bench.models.loaders.spec import split_options
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

RAW_INPUT_OPTIONS = ":mean=0:std=1"


def add_prefix(prefix, state_dict):
    return {prefix + key: tensor for key, tensor in state_dict.items()}


@pytest.fixture
def network():
    return make_network("resnet20", 10, 3, 32).half().float().eval()


@pytest.fixture
def path(network, tmp_path):
    torch.save(network.state_dict(), tmp_path / "custom.pt")
    return tmp_path / "custom.pt"


WRAPPERS = {
    "state_dict": lambda state_dict: {"state_dict": state_dict, "epoch": 3, "args": Namespace(lr=0.1)},
    "model": lambda state_dict: {"model": add_prefix("module.", state_dict), "optimizer": {"state_dict": {}}},
    "nested": lambda state_dict: {"model": {"state_dict": add_prefix("model._orig_mod.", state_dict)}},
    "lightning": lambda state_dict: {
        "state_dict": add_prefix("net.", state_dict) | {"criterion.weight": torch.ones(10)},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.ones(())}},
    },
    "backbone": lambda state_dict: add_prefix("backbone.", state_dict) | {"val_loss_fn.pos_weight": torch.ones(1)},
    "separate head": lambda state_dict: {
        key.replace("fc.", "head.") if key.startswith("fc.") else f"backbone.{key}": tensor
        for key, tensor in state_dict.items()
    },
    "averaged": lambda state_dict: add_prefix("module.", state_dict) | {"n_averaged": torch.tensor(5)},
    "other key": lambda state_dict: {"best_weights": state_dict, "scores": {"top1": torch.ones(())}},
    "only ema": lambda state_dict: {"ema": state_dict},
    "half": lambda state_dict: {key: tensor.half() for key, tensor in state_dict.items()},
    "no counters": lambda state_dict: {key: tensor for key, tensor in state_dict.items() if "tracked" not in key},
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_and_half_precision_files_load_the_same_model(wrapper, is_zip, network, path, make_metadata):
    expected = load_source_model(f"resnet20@{path}{RAW_INPUT_OPTIONS}", make_metadata())
    torch.save(WRAPPERS[wrapper](network.state_dict()), path, _use_new_zipfile_serialization=is_zip)
    source = load_source_model(f"{path}{RAW_INPUT_OPTIONS}", make_metadata())
    assert (source.weights, source.code) == (expected.weights, expected.code)


@pytest.mark.parametrize(
    "combine_states",
    [
        lambda plain, averaged: {"state_dict": plain, "state_dict_ema": averaged},
        lambda plain, averaged: {"model_ema": add_prefix("module.", averaged), "model": plain},
        lambda plain, averaged: {"model": plain, "ema": {"decay": 0.99, "module": averaged}},
        lambda plain, averaged: {"state_dict": add_prefix("net.", plain) | add_prefix("ema.module.", averaged)},
    ],
)
def test_weights_option_selects_plain_or_averaged_weights(combine_states, network, path, make_metadata):
    plain = network.state_dict()
    torch.save(combine_states(plain, plain | {"fc.bias": plain["fc.bias"] + 1}), path)
    for option, offset in [("", 0), (":weights=plain", 0), (":weights=ema", 1)]:
        source = load_source_model(f"{path}{RAW_INPUT_OPTIONS}{option}", make_metadata())
        assert torch.equal(source.model.head.bias, plain["fc.bias"] + offset)
        assert (":weights=ema" in source.note) == (not option)


def test_ambiguous_state_dicts_require_a_key(network, path, make_metadata):
    student = network.state_dict()
    torch.save({"student": student, "teacher": student | {"fc.bias": torch.zeros(10)}}, path)
    for option in ("", ":weights=ema"):
        with pytest.raises(BenchError, match="Select one with :weights=student or :weights=teacher"):
            load_source_model(f"{path}{RAW_INPUT_OPTIONS}{option}", make_metadata())
    assert not load_source_model(f"{path}{RAW_INPUT_OPTIONS}:weights=teacher", make_metadata()).model.head.bias.any()


def test_an_unknown_tensor_beside_a_prefixed_network_is_not_dropped(network, path, make_metadata):
    torch.save(add_prefix("net.", network.state_dict()) | {"temperature": torch.ones(())}, path)
    with pytest.raises(BenchError, match="does not match resnet20"):
        load_source_model(f"resnet20@{path}{RAW_INPUT_OPTIONS}", make_metadata())


@pytest.mark.parametrize("architecture", ["resnet26", "resnet26-bn"])
def test_ttt_layout_loads_with_its_rotation_head(architecture, path, make_metadata, images):
    def rename_keys(state_dict, names):
        return {reduce(lambda key, pair: key.replace(*pair), names.items(), key): state_dict[key] for key in state_dict}

    expected = build_model(architecture, make_metadata(), pretext_task_count=1).eval()
    expected.rotation.stage3[0].conv1.weight.data.neg_()
    block_names = {".norm": ".bn", "norm.": "bn."}
    network_state = expected.trunk.state_dict() | expected.network.classifier.state_dict()
    content = {
        "net": rename_keys(network_state, block_names | {"stem": "conv1", "stage": "layer"}),
        "head": rename_keys(expected.rotation.state_dict(), {".norm": ".bn", "norm.": "1.", "stage3": "0", "fc": "5"}),
    }
    torch.save(content, path)
    actual = load_source_model(str(path), make_metadata()).model
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.save(content | {"head": torch.nn.Linear(64, 4).state_dict()}, path)
    unbranched = load_source_model(str(path), make_metadata()).model
    assert "rotation" not in unbranched.get_capabilities()
    assert torch.equal(unbranched(images), expected(images))


def test_specified_normalization_is_applied(network, path, make_metadata, images):
    source = load_source_model(f"{path}:mean=0.1/0.2/0.3:std=0.25", make_metadata())
    normalized = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.25
    torch.testing.assert_close(source.model(images), network(normalized), rtol=1e-4, atol=1e-4)
    assert (source.name, source.recipe) == ("custom:mean=0.1/0.2/0.3:std=0.25", "pretrained")
    assert source.code != load_source_model(f"{path}{RAW_INPUT_OPTIONS}", make_metadata()).code


def test_pickled_code_never_runs(tmp_path, make_metadata):
    class MarkerWriter:
        def __reduce__(self):
            return Path.touch, (tmp_path / "marker",)

    torch.save({"state_dict": MarkerWriter()}, tmp_path / "model.pt")
    with pytest.raises(BenchError, match="could run arbitrary code"):
        load_source_model(str(tmp_path / "model.pt"), make_metadata())
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
@pytest.mark.parametrize(
    "corrupt_content", [lambda data: data[:-999], lambda _: b"<!DOCTYPE html><p>Quota", lambda _: b""]
)
def test_truncated_file_or_web_page_is_rejected(name, corrupt_content, network, tmp_path, make_metadata):
    path = tmp_path / name
    (torch.save if name == "x.pt" else save_file)(network.state_dict(), path)
    path.write_bytes(corrupt_content(path.read_bytes()))
    with pytest.raises(BenchError, match="truncated, or be a web page"):
        load_source_model(f"{path}{RAW_INPUT_OPTIONS}", make_metadata())


@pytest.mark.parametrize(
    ("mutate_state", "message"),
    [
        (lambda state_dict: state_dict.pop("bn1.bias"), r"1 missing \(such as bn1.bias\)"),
        (lambda state_dict: state_dict.update(extra=torch.ones(1)), r"1 unexpected \(such as extra\)"),
        (lambda state_dict: state_dict.update({"bn1.bias": torch.ones(3)}), r"bn1.bias is \[3\], not \[16\]"),
        (lambda state_dict: state_dict["fc.bias"].fill_(torch.nan), "NaN"),
        (lambda state_dict: state_dict.pop("conv1.weight"), "Cannot detect the architecture"),
        (lambda state_dict: state_dict.clear(), "contains no state dict"),
    ],
)
def test_loading_is_strict(mutate_state, message, network, path, make_metadata):
    state_dict = network.state_dict()
    mutate_state(state_dict)
    torch.save(state_dict, path)
    with pytest.raises(BenchError, match=message):
        load_source_model(f"{path}{RAW_INPUT_OPTIONS}", make_metadata())


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}", "does not record its input normalization"),
        ("resnet20@{}", "does not record its input normalization"),
        ("{}:mean=0.5", "Give both"),
        ("{}:mean=125:std=63", r"images in \[0, 1\]"),
        ("{}:mean=0:std=0", "Give both"),
        ("{}:mean=nan:std=1", "Give both"),
        ("{}:mean=0/0:std=1", "takes 3 channel"),
        ("{}:mean=0:std=1:mean=1", "repeats an option"),
        ("{}:maen=0:std=1", "Did you mean 'mean'"),
        ("{}:size=big", "a number of pixels"),
        ("{}:size=0", "1 to 4096 pixels"),
        ("resnet32@{}", "does not match resnet32"),
        ("resnet2O@{}", "Unknown architecture"),
        ("{}.missing", "There is no file"),
        ("resnet20@{}.missing", "There is no file"),
        ("resnet20", "has no weights"),
        ("resnte20", "Did you mean 'resnet20'"),
        ("net.py", "has no function name"),
    ],
)
def test_invalid_specs_are_rejected(spec, message, path, make_metadata):
    with pytest.raises(BenchError, match=message):
        load_source_model(spec.format(path), make_metadata())


def test_imagenet_architecture_on_small_images_requires_a_size(tmp_path, make_metadata):
    torch.save(make_network("resnet18", 10, 3, 224).state_dict(), tmp_path / "resnet.pt")
    with pytest.raises(BenchError, match="Add :size=32 or :size=224"):
        load_source_model(f"{tmp_path / 'resnet.pt'}{RAW_INPUT_OPTIONS}", make_metadata())
    assert (
        load_source_model(f"{tmp_path / 'resnet.pt'}{RAW_INPUT_OPTIONS}:size=32", make_metadata()).model.preprocess.size
        == 32
    )


def test_tesla_key_names_are_converted(tmp_path, make_metadata):
    state_dict = make_network("resnet50-cifar", 10, 3, 32).half().state_dict()
    tesla_state = {
        key if key.startswith("fc.") else "encoder.module." + key.replace("downsample", "shortcut"): tensor
        for key, tensor in state_dict.items()
    }
    torch.save({"model": tesla_state | {"head.0.weight": torch.ones(4, 4)}}, tmp_path / "tesla.pth")
    actual = load_source_model(
        f"{tmp_path / 'tesla.pth'}{RAW_INPUT_OPTIONS}", make_metadata()
    ).model.network.state_dict()
    assert all(torch.equal(actual[key], tensor.to(actual[key].dtype)) for key, tensor in state_dict.items())


@given(
    st.sampled_from([r"C:\nets\a.pt", "timm:resnet18.a1_in1k", "a.py:make", "runs/lr=0.1/a.pt"]),
    st.dictionaries(st.sampled_from(["mean", "dir", "size"]), st.sampled_from(["0.5/0.5", r"D:\x y", "a=b"])),
)
def test_options_are_split_from_paths_and_names(target, options):
    spec = target + "".join(f":{key}={value}" for key, value in options.items())
    assert split_options(spec) == (target, options)
