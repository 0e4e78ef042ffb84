from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torchvision import models

from bench.data.base import Preprocess
from bench.data.download import DownloadRequired, forbid_downloads
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.source import load_source_model
from bench.utils.errors import BenchError


@pytest.fixture(autouse=True)
def mock_download(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download := Mock(side_effect=OSError("no route")))
    return download


@pytest.fixture
def metadata(make_metadata):
    return make_metadata(get_wordnet_ids(), image_size=None)


@pytest.mark.parametrize(
    ("name", "weights", "preprocess"),
    [
        ("mnasnet0_75", models.MNASNet0_75_Weights.DEFAULT, Preprocess(224, 224 / 232)),
        ("shufflenet_v2_x0_5.imagenet1k_v1", models.ShuffleNet_V2_X0_5_Weights.IMAGENET1K_V1, Preprocess(224, 0.875)),
    ],
)
@torch.no_grad()
def test_weights_are_downloaded_once_and_use_their_preprocessing(name, weights, preprocess, mock_download, metadata):
    reference = models.get_model(architecture := name.partition(".")[0]).eval()
    mock_download.side_effect = lambda _url, path, _hash: torch.save(
        reference.state_dict(), path, _use_new_zipfile_serialization=False
    )
    source = load_source_model(f"torchvision:{name}", metadata)
    assert (source.name, source.model.preprocess) == (f"torchvision:{architecture}.IMAGENET1K_V1", preprocess)
    torch.testing.assert_close(source.model.network.state_dict(), reference.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(source.model.std.flatten(), torch.tensor(weights.transforms().std))
    assert "features" in source.model.get_capabilities()
    with forbid_downloads():
        assert load_source_model(f"torchvision:{name}:size=32", metadata).weights == source.weights
    ((url, path, hash_prefix),) = (call.args for call in mock_download.call_args_list)
    assert url == weights.url and url.endswith(f"-{hash_prefix}.pth") and Path(path).is_file()


def test_a_dry_run_lists_the_download(mock_download, metadata):
    with forbid_downloads(), pytest.raises(DownloadRequired, match=r"resnet18-f37072fd\.pth \(about 46\.8 MB\)"):
        load_source_model("torchvision:resnet18", metadata)
    mock_download.assert_not_called()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnt18", "Did you mean 'resnet18'"),
        ("fcn_resnet50", "Unknown torchvision classifier"),
        ("resnet50.IMAGENET1K_V3", "Choose from: IMAGENET1K_V1, IMAGENET1K_V2"),
        ("resnet18", r"(?s)no route.*copy that file to"),
    ],
)
def test_unavailable_models_are_rejected(name, message, metadata):
    with pytest.raises(BenchError, match=message):
        load_source_model(f"torchvision:{name}", metadata)


def test_googlenet_returns_its_main_logits_in_train_mode(make_metadata, images, tmp_path):
    (tmp_path / "nets.py").write_text(
        "import torchvision\ndef make():\n    return torchvision.models.googlenet(num_classes=10, init_weights=False)\n"
    )
    model = load_source_model(f"{tmp_path / 'nets.py'}:make", make_metadata()).model.train()
    logits, features = model.logits_and_features(images)
    assert model.head_name == "fc"
    assert torch.equal(model.network.fc(features), logits)
