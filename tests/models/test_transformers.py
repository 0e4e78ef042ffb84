"""These tests save tiny random models to a directory, and download nothing."""

import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from timm.data import ImageNetInfo

from bench.data.base import Preprocess
from bench.data.decode import resize_and_crop
from bench.data.download import DownloadRequired, forbid_downloads
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.model import record_layer_inputs
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

VIT_SETTINGS = {"image_size": 32, "patch_size": 16, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SQUARE_SIZE = {"height": 32, "width": 32}


@pytest.fixture
def save_model(tmp_path):
    def save_network_and_processor(network, processor=None):
        network.save_pretrained(tmp_path / "tiny")
        (processor or transformers.ViTImageProcessor(size=SQUARE_SIZE)).save_pretrained(tmp_path / "tiny")
        return f"hf:{tmp_path / 'tiny'}"

    return save_network_and_processor


def make_resnet(**settings):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **settings)
    return transformers.ResNetForImageClassification(config).eval()


@pytest.mark.parametrize(
    ("processor_name", "settings", "expected"),
    [
        ("ViT", {"size": SQUARE_SIZE, "image_mean": [0.4, 0.5, 0.6]}, Preprocess(32, stretch=True)),
        ("ConvNext", {"size": {"shortest_edge": 224}}, Preprocess(224, 0.875, "bicubic")),
        ("ConvNext", {"size": {"shortest_edge": 384}}, Preprocess(384, 1.0, "bicubic", stretch=True)),
        ("DeiT", {}, Preprocess(224, 0.875, "bicubic", stretch=True)),
        ("PoolFormer", {}, Preprocess(224, 224 / 248, "bicubic")),
        ("MobileViT", {"size": {"shortest_edge": 288}}, Preprocess(256, 256 / 288, "bicubic")),  # BGR
    ],
)
@torch.no_grad()
def test_network_input_equals_the_processor_output(processor_name, settings, expected, save_model, make_metadata):
    processor = getattr(transformers, f"{processor_name}ImageProcessor")(**settings)
    model = load_source_model(save_model(make_resnet(num_labels=10), processor), make_metadata()).model
    assert model.preprocess == expected
    image = Image.fromarray(np.random.default_rng(0).integers(64, 192, (4, 8, 3), np.uint8)).resize((600, 300))
    pixels = torch.tensor(np.asarray(resize_and_crop(image, model.preprocess, False))).permute(2, 0, 1)[None] / 255
    first_layer = next(layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d))
    with record_layer_inputs([first_layer]) as calls:
        model(pixels)
    two_gray_levels = 2.01 / 255 / model.std.min().item()  # Pillow and torchvision round each resize pass differently.
    expected_input = processor(images=image, return_tensors="pt")["pixel_values"]
    torch.testing.assert_close(calls[0][1], expected_input, rtol=0, atol=two_gray_levels)


@torch.no_grad()
def test_vit_has_logits_features_and_named_classes(save_model, make_metadata, images):
    config = transformers.ViTConfig(id2label={0: "dog", 1: "cat"}, intermediate_size=8, **VIT_SETTINGS)
    reference = transformers.ViTForImageClassification(config).eval()
    spec = save_model(reference)
    source = load_source_model(spec, make_metadata(("cat", "dog")))
    logits, features = source.model.logits_and_features(images)
    torch.testing.assert_close(logits, reference(2 * images - 1).logits.flip(1))
    torch.testing.assert_close(source.model.train()(images), logits)
    torch.testing.assert_close(source.model.classify_features(features), logits)
    reloaded = load_source_model(spec, make_metadata(("cat", "dog")))
    assert (source.name, source.weights, source.code) == ("hf:tiny", reloaded.weights, reloaded.code)
    unnormalized_model = load_source_model(f"{spec}:mean=0:std=1", make_metadata(("dog", "cat"))).model
    torch.testing.assert_close(unnormalized_model(images), reference(images).logits)


@pytest.mark.parametrize("leading_labels", [[], ["background"]])
def test_imagenet_labels_become_wordnet_ids(leading_labels, save_model, make_metadata):
    labels = [*leading_labels, *ImageNetInfo().label_descriptions()]
    spec = save_model(make_resnet(id2label=dict(enumerate(labels))))
    model = load_source_model(spec, make_metadata(get_wordnet_ids()[::5])).model
    assert model.outputs.tolist() == list(range(len(leading_labels), len(labels), 5))


def test_a_backbone_without_a_trained_head_is_rejected(save_model, make_metadata):
    with pytest.raises(BenchError, match=r"no weights for 2 tensors \(such as classifier"):
        load_source_model(save_model(make_resnet().resnet), make_metadata(2))


def test_a_processor_that_keeps_the_aspect_ratio_is_rejected(save_model, make_metadata):
    spec = save_model(make_resnet(), transformers.BitImageProcessor(do_center_crop=False))
    with pytest.raises(BenchError, match="does not resize and crop to a square"):
        load_source_model(spec, make_metadata(2))


def test_a_dry_run_lists_the_repository(make_metadata):
    with forbid_downloads(), pytest.raises(DownloadRequired, match=r"download https://huggingface\.co/user/model"):
        load_source_model("hf:user/model", make_metadata())


def test_missing_package_or_files_are_reported(make_metadata, monkeypatch, tmp_path):
    with forbid_downloads(), pytest.raises(BenchError, match="Cannot load hf:"):
        load_source_model(f"hf:{tmp_path}", make_metadata())
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(BenchError, match=r"ttabench\[transformers\]"):
        load_source_model("hf:user/model", make_metadata())
