"""Test the segmentation networks, the loading of their weights, their loss, and the warps."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from bench.data.base import IGNORE_INDEX
from bench.data.catalog import open_dataset
from bench.methods.shared.views import predict_multiscale
from bench.models.architectures.segmenters import UNet
from bench.models.build import build_model
from bench.models.source import load_source_model
from bench.training.job import TrainingJob
from bench.training.segmentation import compute_mask_loss
from bench.transforms.warps import apply_warps, invert_warps, make_crop_warps
from bench.utils.errors import BenchError

MASKS, DIGITS = (open_dataset(name, Path()) for name in ("mnist-masks", "mnist-demo"))
NO_NORMALIZATION = ":mean=0:std=1"


def test_unet_has_the_authors_parameter_count():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in UNet(3, 1, 64).parameters()) == 17_266_371


@given(st.integers(1, 40), st.integers(1, 40))
def test_unet_accepts_any_image_size(height, width):
    assert UNet(3, 1, 2).eval()(torch.zeros(1, 1, height, width)).shape == (1, 3, height, width)


def test_unet_with_the_authors_state_dict_keys_loads(tmp_path):
    network, images = UNet(11, 1, 8).eval(), torch.rand(2, 1, 28, 28)
    prefixes = {"down.0": "inc.double_conv", "classifier": "outc.conv"}
    for level in range(1, 5):
        prefixes |= {f"down.{level}": f"down{level}.maxpool_conv.1.double_conv"}
        prefixes |= {f"up.{level - 1}": f"up{level}.conv.double_conv"}
    state = {
        re.sub("|".join(prefixes), lambda match: prefixes[match[0]], key): tensor
        for key, tensor in network.state_dict().items()
    }
    torch.save(state, tmp_path / "external.pth")
    model = load_source_model(f"{tmp_path}/external.pth{NO_NORMALIZATION}", MASKS.metadata).model
    assert_close(model(images), network(images))
    assert model.head is model.network.classifier


def test_torchvision_deeplab_loads_and_a_resnet_initializes_its_backbone(tmp_path):
    reference = torchvision.models.segmentation.deeplabv3_resnet50(weights_backbone=None, num_classes=11, aux_loss=True)
    torch.save(reference.eval().state_dict(), tmp_path / "deeplab.pt")
    model, images = (
        load_source_model(f"{tmp_path}/deeplab.pt{NO_NORMALIZATION}", MASKS.metadata).model,
        torch.rand(1, 3, 20, 30),
    )
    assert_close(model(images), reference(images)["out"], atol=1e-3, rtol=1e-3)
    assert model.head is model.network.classifier
    torch.save(
        reference.backbone.state_dict() | torch.nn.Linear(2048, 1000).state_dict(prefix="fc."), tmp_path / "r.pt"
    )
    initialized_model = build_model("deeplabv3-resnet50", MASKS.metadata, init=f"{tmp_path}/r.pt{NO_NORMALIZATION}")
    assert_close(initialized_model.network.backbone.state_dict(), reference.backbone.state_dict())
    assert initialized_model.preprocess.size is None


def test_factory_may_return_low_resolution_logits_in_a_dict(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "class Net(nn.Sequential):\n"
        "    def forward(self, x): return {'out': self[0](x)}\n"
        "def make_dense(): return Net(nn.Conv2d(1, 11, 4, 4))\n"
        "def make_flat(): return nn.Sequential(nn.Flatten(), nn.Linear(784, 11))\n"
    )
    model = load_source_model(f"{tmp_path}/net.py:make_dense", MASKS.metadata).model
    assert model(torch.rand(2, 1, 28, 20)).shape == (2, 11, 28, 20) and isinstance(model.head, torch.nn.Conv2d)
    with pytest.raises(BenchError, match="not logits for each pixel"):
        load_source_model(f"{tmp_path}/net.py:make_flat", MASKS.metadata)


@pytest.mark.parametrize(
    ("architecture", "recipe", "dataset", "message"),
    [
        ("lenet", "natural", MASKS, "segmentation dataset.*such as unet8"),
        ("unet8", "natural", DIGITS, "classification dataset.*such as lenet-bn"),
        ("unet8", "jt", MASKS, "only natural"),
    ],
)
def test_training_rejects_a_model_or_recipe_for_the_other_task(architecture, recipe, dataset, message):
    with pytest.raises(BenchError, match=message):
        TrainingJob(architecture, recipe, dataset, torch.device("cpu")).run()


def test_ignored_pixels_have_no_gradient():
    masks = torch.tensor([[[[0, 1, IGNORE_INDEX, 1]]]])
    logits = torch.randn(1, 2, 1, 4, requires_grad=True)
    compute_mask_loss(logits, masks).backward()
    assert logits.grad.abs().sum(1).flatten().bool().tolist() == [True, True, False, True]
    assert compute_mask_loss(50.0 * F.one_hot(masks[0] % 2).movedim(3, 1), masks) == pytest.approx(0, abs=1e-6)


@given(st.integers(0, 99), st.floats(0.5, 1))
def test_crop_stays_in_bounds_and_is_invertible(seed, scale):
    draws = torch.rand(4, 3, generator=torch.Generator().manual_seed(seed))
    warps = make_crop_warps(torch.tensor(scale), draws, flips=True)
    assert apply_warps(torch.ones(4, 1, 12, 16), warps, mode="nearest").all()
    assert_close(invert_warps(warps), F.pad(warps, (0, 0, 0, 1)).add(torch.tensor([0, 0, 1]).diag()).inverse()[:, :2])


def test_multiscale_prediction_inverts_scales_and_flips():
    ramp = (torch.arange(16.0) + 2 * torch.arange(16.0)[:, None])[None, None]
    assert_close(
        predict_multiscale(lambda images: images, ramp, 14, flips=True)[..., 2:-2, 2:-2],
        ramp[..., 2:-2, 2:-2],
        atol=0.1,
        rtol=0,
    )
