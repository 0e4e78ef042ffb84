import subprocess
import sys
from copy import deepcopy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call, grad, vmap

from bench.models.architectures.classifiers import make_network
from bench.models.build import build_model
from bench.models.catalog import ARCHITECTURES, SEGMENTERS
from bench.models.loaders.detect_architecture import detect_architecture
from bench.utils.errors import BenchError


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_resnet26_has_the_published_parameter_counts(make_metadata):
    network = build_model("resnet26", make_metadata(), pretext_task_count=1).network
    assert [count_parameters(branch) for branch in network.children()] == [88_720, 278_218, 277_828]
    assert torch.equal(network.classifier.stage3[0].conv1.weight, network.rotation.stage3[0].conv1.weight)
    assert {layer.num_groups for layer in network.modules() if isinstance(layer, nn.GroupNorm)} == {8}


@pytest.mark.parametrize(("name", "parameter_count"), [("wrn40-2", 2_243_546), ("wrn28-10", 36_479_194)])
def test_wide_resnets_have_the_published_sizes(name, parameter_count):
    with torch.device("meta"):
        assert count_parameters(make_network(name, 10, 3, 32)) == parameter_count


@pytest.mark.parametrize("name", [name for name in ARCHITECTURES if name not in SEGMENTERS])
def test_every_architecture_runs_and_is_detected_from_its_state_dict(name):
    with torch.device("meta"):
        network = make_network(name, 7, 3, 32).eval()
        assert network(torch.empty(2, 3, 32, 32)).shape == (2, 7)
    assert detect_architecture(network.state_dict()) == name


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
def test_imagenet_resnets_match_torchvision(name, images):
    reference, network = torchvision.models.get_model(name).eval(), make_network(name, 1000, 3, 224).eval()
    network.load_state_dict(reference.state_dict())
    with torch.no_grad():
        torch.testing.assert_close(network(images), reference(images))


@pytest.mark.parametrize(
    ("name", "branch_start"),
    [
        ("lenet", "flatten"),
        ("lenet-bn", "flatten"),
        ("resnet26", "stage3"),
        ("resnet20", "layer3"),
        ("wrn10-1", "block3"),
        ("wrn10-1-gn", "block3"),
        ("resnext29", "stage_3"),
        ("resnet18-gn", "layer4"),
    ],
)
def test_rotation_branch_does_not_change_the_class_logits(name, branch_start, make_metadata, images):
    unbranched_model = build_model(name, make_metadata()).eval()
    torch.manual_seed(0)
    model = build_model(name, make_metadata(), pretext_task_count=1).eval()
    assert next(model.rotation.named_children())[0] == branch_start
    encoded = model.encode(images)
    assert torch.equal(model.classify(encoded), unbranched_model(images))
    assert model.predict_rotation(encoded).shape == (3, 4)
    logits, features = model.logits_and_features(images)
    torch.testing.assert_close(model.head(features), logits)


@pytest.mark.parametrize("name", ["lenet-bn", "resnet26", "resnet20", "wrn10-1-gn"])
def test_gradients_under_vmap_match_unbatched_gradients(name, make_metadata, images):
    model = build_model(name, make_metadata(), pretext_task_count=1).eval().double()
    weights = {key: value.detach() for key, value in model.named_parameters()}
    stacked_weights = {key: torch.stack([value, 0.9 * value]) for key, value in weights.items()}
    batches = images[:2, None].double()
    compute_gradient = grad(lambda parameters, batch: functional_call(model, parameters, batch).logsumexp(1).sum())
    batched_gradients = vmap(compute_gradient)(stacked_weights, batches)
    expected = compute_gradient({key: value[1] for key, value in stacked_weights.items()}, batches[1])
    torch.testing.assert_close({key: value[1] for key, value in batched_gradients.items()}, expected)


@given(st.sampled_from(["lenet", "resnet26", "wrn10-1"]), st.integers(5, 45), st.sampled_from([1, 3]))
def test_networks_accept_any_image_size_and_channel_count(make_metadata, name, image_size, channels):
    model = build_model(name, make_metadata(3, image_size=image_size, channels=channels), pretext_task_count=1)
    assert (model.preprocess.size, model.preprocess.channels) == (image_size, channels)
    assert deepcopy(model)(torch.rand(2, channels, image_size, image_size)).shape == (2, 3)


def test_input_size_precedence_is_argument_then_dataset_then_architecture(make_metadata):
    assert build_model("lenet", make_metadata(image_size=28), image_size=40).preprocess.size == 40
    assert build_model("lenet", make_metadata(image_size=None)).preprocess.size == 32
    assert build_model("resnet18", make_metadata(image_size=None)).preprocess.crop == 0.875


def test_only_lenet_bn_has_batchnorm(make_metadata):
    assert build_model("lenet", make_metadata()).get_capabilities() == {"features"}
    assert build_model("lenet-bn", make_metadata()).get_capabilities() == {"features", "norm", "batchnorm"}


def test_an_oversized_input_is_rejected(make_metadata):
    with pytest.raises(BenchError, match="1 to 4096 pixels"):
        build_model("lenet", make_metadata(), image_size=10**6)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnt26", "Did you mean 'resnet26'"),
        ("wrn27-10", "depth must be 10, 16, 22"),
        ("wrn28-9999", "width 1 to 20"),
        ("mobilenetv2", "does not support a rotation branch"),
    ],
)
def test_invalid_architectures_are_rejected(name, message, make_metadata):
    with pytest.raises(BenchError, match=message):
        build_model(name, make_metadata(), pretext_task_count=1)


def test_heavy_libraries_are_imported_only_when_needed():
    script = (
        "import sys, bench.models.catalog; assert 'torch' not in sys.modules;"
        "import bench.models.source; assert not {'timm', 'torchvision'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
