"""FOA, SPA, COME, REM, NEO and ViDA on each library's networks, and their edge cases."""

import math

import pytest
import timm
import torch
import torchvision
from method_runner import draw_uniform, run_method
from tiny_clip import build_tiny_clip
from tiny_vits import FAST_VIT_SETTINGS, build_digit_vit, randomize_weights
from torch import nn

import bench
from bench.api.learning_rates import DefaultContext
from bench.data.base import Preprocess
from bench.methods.come import compute_opinion_entropy
from bench.methods.spa import remove_frequencies
from bench.plugins import find_method, load_plugins

IMAGES = draw_uniform(9, 3, 16, 16)
TIMM_ARGUMENTS = {"img_size": 16, "patch_size": 4, "num_classes": 10, "embed_dim": 8, "depth": 2, "num_heads": 2}


def build_network(library):
    if library == "timm":
        return timm.models.VisionTransformer(**TIMM_ARGUMENTS)
    if library == "timm with registers":
        return timm.models.VisionTransformer(**TIMM_ARGUMENTS, reg_tokens=2, qk_norm=True, pre_norm=True)
    if library == "torchvision":
        return torchvision.models.VisionTransformer(16, 4, 2, 2, 8, 32, num_classes=10)
    model_class = getattr(pytest.importorskip("transformers"), f"{library}ForImageClassification")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    return model_class(model_class.config_class(image_size=16, patch_size=4, num_labels=10, **sizes))


def compute_logits(method, network, **options):
    """Adapt on two batches of four images and one of a single image."""
    adapter = bench.adapt(method, network, source_data=draw_uniform(6, 3, 16, 16, seed=1), **options)
    return torch.cat([adapter(batch) for batch in IMAGES.split(4)])


def copy_timm_weights(source, target):
    """Load the weights of timm's ViT into torchvision's or transformers', whose blocks list them in another order."""
    weights = {name: weight.detach() for name, weight in source.named_parameters()}
    is_torchvision = isinstance(target, torchvision.models.VisionTransformer)
    values = []
    for index in range(len(source.blocks)):
        norm1, qkv, projection, norm2, *mlp = (
            [weights.pop(f"blocks.{index}.{layer}.{name}") for name in ("weight", "bias")]
            for layer in ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2")
        )
        separate_qkv = zip(*(tensor.chunk(3) for tensor in qkv), strict=True)
        layers = [norm1, qkv, projection] if is_torchvision else [*separate_qkv, projection, norm1]
        values += [tensor for layer in (*layers, norm2, *mlp) for tensor in layer]
    class_token, positions, *patch_embedding = list(weights.values())[:4]
    embeddings = [*patch_embedding, positions] if is_torchvision else [positions, *patch_embedding]
    values = [class_token, *embeddings, *values, *list(weights.values())[4:]]
    target.load_state_dict(dict(zip(target.state_dict(), values, strict=True)))
    return target


@pytest.mark.parametrize("library", ["torchvision", "ViT"])
@pytest.mark.parametrize("method", ["foa", "rem", "vida"])
def test_the_same_weights_give_the_same_logits_in_each_library(method, library):
    # transformers has three matrices, and therefore three pairs of adapters, for timm's one.
    settings = FAST_VIT_SETTINGS[method] | ({"adapter_lr": 0} if method == "vida" else {})
    source, target = randomize_weights(build_network("timm")), build_network(library)
    for layer in target.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = source.norm.eps
    actual, expected = (
        compute_logits(method, network, batch_size=32, **settings)
        for network in (copy_timm_weights(source, target), source)
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (expected - source(IMAGES)).abs().max() > 0.05


@pytest.mark.parametrize(
    ("library", "precision"),
    [("timm with registers", "bf16"), ("DeiT", "fp32")],
)
def test_each_method_adapts_other_variants(library, precision):
    network = randomize_weights(build_network(library))
    unadapted = compute_logits("natural", network, precision=precision)
    only_adapters = {"views": 2, "lr": 0, "adapter_lr": 1, "adapter_momentum": 0}
    settings = FAST_VIT_SETTINGS | {"vida": only_adapters, "spa": {"lr": 0.1}, "neo": {}}
    for method, parameters in settings.items():
        logits = compute_logits(method, network, precision=precision, batch_size=32, **parameters)
        assert (logits - unadapted).abs().max() > 0.05, method


def test_vida_trains_the_adapters_of_windowed_attention():
    # This Swin reads its attention weights without calling their layers.
    network = randomize_weights(torchvision.models.SwinTransformer([4, 4], 8, [2], [2], [2, 2], num_classes=10))
    logits = compute_logits("vida", network, batch_size=32, views=2, lr=0, adapter_lr=1, adapter_momentum=0)
    assert (logits - network(IMAGES)).abs().max() > 0.05


def test_each_method_adapts_the_image_tower_of_clip():
    model, images = build_tiny_clip(), draw_uniform(8, 3, 32, 32)
    model.head.weight.mul_(0.1)  # the random model's softmax is saturated, which leaves no gradient
    assert model.get_capabilities() >= {"attention", "class-token"}
    options = {"mean": 0, "std": 1, "source_data": draw_uniform(4, 3, 32, 32, seed=1), "batch_size": 32}
    for method, parameters in (FAST_VIT_SETTINGS | {"spa": {"lr": 5}, "neo": {}, "come": {"lr": 0.02}}).items():
        adapter = bench.adapt(method, model.network, **options, **parameters)
        logits = torch.cat([adapter(batch) for batch in images.split(4)])
        assert (logits - model.network(images)).abs().max() > 0.05, method
        assert torch.equal(adapter.model.head.weight, model.head.weight)


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("vit_tiny_patch16_224", {"attention", "class-token"}),
        ("vit_base_patch16_siglip_224", {"attention"}),
        ("vit_relpos_small_patch16_224", {"attention"}),
        ("swin_tiny_patch4_window7_224", {"attention"}),
        ("beit_base_patch16_224", {"attention"}),
        ("eva02_tiny_patch14_224", {"attention"}),
        ("convnext_atto", set()),
    ],
)
def test_only_a_plain_vit_has_a_class_token(architecture, expected):
    with torch.device("meta"):
        model = bench.Model(timm.create_model(architecture), preprocess=Preprocess())
    assert model.get_capabilities() & {"attention", "class-token"} == expected


def test_a_cnn_is_not_applicable_to_the_transformer_methods(workspace):
    workspace.run_sweep("foa,rem,vida")
    assert {result.cell.method: (result.status, result.reason) for result in workspace.store.read_results()} == {
        "foa": ("n/a", "needs a plain ViT's class token, which this model lacks"),
        "rem": ("n/a", "needs a plain ViT's class token, which this model lacks"),
        "vida": ("n/a", "needs transformer blocks, which this model lacks"),
    }


def test_spa_has_the_authors_defaults_for_each_kind_of_network():
    load_plugins()
    names = "lr", "predictor_lr", "mask_ratio", "noise_ratio"
    for network, batch_size, expected in [
        (build_digit_vit(), 64, [0.01, 0.05, 0.2, 0.4]),
        (nn.GroupNorm(1, 1), 64, [2.5e-3, 0.025, 0.1, 0.1]),
        (nn.GroupNorm(1, 1), 16, [1.25e-3, 0.0125, 0.1, 0.1]),
    ]:
        defaults = find_method("spa").resolve_defaults(DefaultContext(["large"], batch_size, network))
        assert [defaults[name] for name in names] == expected


@pytest.mark.parametrize(("height", "width"), [(1, 1), (4, 9), (28, 28), (33, 30), (35, 41)])
def test_spa_removes_conjugate_pairs_of_low_frequencies(height, width):
    images, band_shape = draw_uniform(2, 1, height, width).double(), (max(height // 5, 1), max(width // 5, 1))
    view = remove_frequencies(images, draw_uniform(2, 1, *band_shape, seed=1) < 0.5)
    gains = (torch.fft.fft2(view) / torch.fft.fft2(images)).abs()
    rows, columns = (torch.fft.fftfreq(size).abs() > 0.101 for size in (height, width))
    torch.testing.assert_close(gains, gains.round())  # half of a pair would leave the gain 0.5
    assert (gains[:, :, rows[:, None] | columns].round() == 1).all()


def test_opinion_entropy_is_finite_for_extreme_logits_and_ignores_their_norm():
    logits = torch.tensor([[0.0, 0, 0], [200, 199, -200], [1, 2, -1]], requires_grad=True)
    entropies = compute_opinion_entropy(logits)
    (gradient,) = torch.autograd.grad(entropies.sum(), logits)
    assert entropies[0].item() == pytest.approx(math.log(6) / 2 + math.log(2) / 2, abs=1e-5)
    assert gradient[2].abs().max() > 0.01
    torch.testing.assert_close((gradient * logits).sum(1), torch.zeros(3), atol=1e-4, rtol=0)


def test_neo_centers_the_last_batch_on_the_mean_of_all_images():
    network = randomize_weights(build_network("timm"))
    model = bench.Model(network, preprocess=Preprocess(), head="head")
    features = model.features(IMAGES)
    expected = network.head(features - features.mean(0))[-1]
    for batch_size in 1, 4:
        torch.testing.assert_close(run_method("neo", model, IMAGES, batch_size).logits[-1], expected, atol=1e-4, rtol=0)
