from functools import cache
from unittest.mock import Mock

import pytest
import timm
import torch

from bench.data.base import Preprocess
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.build import build_model
from bench.models.loaders.checkpoint import save_checkpoint
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

RESNET, VIT = "resnet18.tv_in1k", "vit_tiny_patch16_224.augreg_in21k_ft_in1k"


@cache
def generate_hub_weights(repository):
    """Return random weights that differ from those of a model that is created without `pretrained`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(123)
        return timm.create_model(repository.removeprefix("timm/")).state_dict()


@pytest.fixture(autouse=True)
def mock_hub(monkeypatch):
    """Replace only timm's download. Its pretrained configurations and its weight loading still run."""
    target = "timm.models._builder.load_state_dict_from_hf"
    monkeypatch.setattr(target, lambda repository, *_, **__: dict(generate_hub_weights(repository)))


def test_failed_download_reports_the_cause_and_the_offline_alternative(make_metadata, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", Mock(side_effect=ConnectionError("no route")))
    with pytest.raises(BenchError, match=r"(?s)no route.*timm:NAME@FILE"):
        load_source_model(f"timm:{RESNET}", make_metadata())


@pytest.mark.parametrize(
    ("name", "preprocess"), [(RESNET, Preprocess(224, 0.875)), (VIT, Preprocess(224, 0.9, "bicubic"))]
)
@torch.no_grad()
def test_each_model_uses_its_pretrained_preprocessing(name, preprocess, make_metadata):
    model = load_source_model(f"timm:{name}", make_metadata(get_wordnet_ids(), image_size=None)).model
    reference, image = timm.create_model(name, pretrained=True).eval(), torch.rand(1, 3, 224, 224)
    normalize = timm.data.create_transform(**timm.data.resolve_model_data_config(reference)).transforms[-1]
    assert model.preprocess == preprocess
    torch.testing.assert_close(model(image), reference(normalize(image)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("test_vit", "head"),
        ("test_convnext", "head.fc"),
        ("swin_tiny_patch4_window7_224", "head.fc"),
        ("test_efficientnet", "classifier"),
    ],
)
@torch.no_grad()
def test_state_dicts_load_and_the_head_is_detected(name, head, make_metadata, tmp_path):
    torch.save(timm.create_model(name, num_classes=10).state_dict(), tmp_path / "tuned.pt")
    model = load_source_model(f"timm:{name}@{tmp_path / 'tuned.pt'}", make_metadata()).model
    logits, features = model.logits_and_features(torch.rand(1, 3, *[model.preprocess.size] * 2))
    assert model.head_name == head
    assert torch.equal(model.head(features), logits)


def test_wordnet_ids_select_outputs_and_other_names_are_rejected(make_metadata, images):
    wordnet_ids = get_wordnet_ids()
    full_model = load_source_model(f"timm:{RESNET}", make_metadata(wordnet_ids)).model
    subset_model = load_source_model(f"timm:{RESNET}", make_metadata(wordnet_ids[::5])).model
    assert torch.equal(subset_model(images), full_model(images)[:, ::5])
    with pytest.raises(BenchError, match="1,000 outputs, but toy has 200 classes"):
        load_source_model(f"timm:{RESNET}", make_metadata(200))
    with pytest.raises(BenchError, match="trained on other classes"):
        load_source_model(f"timm:{RESNET}", make_metadata(1000))


@pytest.mark.parametrize(("architecture", "init"), [(f"timm:{RESNET}", None), ("resnet18", f"timm:{RESNET}")])
def test_pretrained_model_with_a_rotation_branch_round_trips(architecture, init, make_metadata, images, tmp_path):
    model = build_model(architecture, make_metadata(7), pretext_task_count=1, init=init).eval()
    pretrained_network = timm.create_model(RESNET, pretrained=True)
    assert torch.equal(model.rotation.layer4[1].conv2.weight, pretrained_network.layer4[1].conv2.weight)
    path = tmp_path / "tuned.safetensors"
    save_checkpoint(
        path, model, architecture=architecture, recipe="jt", metadata=make_metadata(7), training={}, clean_accuracy=None
    )
    loaded_model = load_source_model(str(path), make_metadata(7)).model
    assert "rotation" in loaded_model.get_capabilities()
    assert torch.equal(loaded_model(images), model(images))


@pytest.mark.parametrize("name", ["resnet18.tv_in1", "resnt18.tv_in1k"])
def test_mistyped_name_gets_a_suggestion(name, make_metadata):
    with pytest.raises(BenchError, match=f"Did you mean {RESNET}"):
        load_source_model(f"timm:{name}", make_metadata())


def test_robustbench_standard_resnet_loads_through_timm(make_metadata):
    source = load_source_model(
        "robustbench:Standard_R50", make_metadata(get_wordnet_ids(), family="imagenet", image_size=None)
    )
    assert (source.clean_accuracy, source.model.preprocess) == (76.72, Preprocess(224, 0.875))
    assert source.weights == load_source_model("timm:resnet50.tv_in1k", make_metadata(get_wordnet_ids())).weights
