"""The towers of a `clip:` model give open_clip's outputs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from method_runner import draw_uniform
from tiny_clip import CLASS_NAMES, IMAGE_SIZE, build_tiny_clip, save_tiny_clip
from torch.testing import assert_close

from bench.data.mnist import MNIST_METADATA
from bench.models.clip.templates import load_templates
from bench.models.source import load_source_model

METADATA = replace(MNIST_METADATA, classes=CLASS_NAMES)
WORDS = st.lists(st.sampled_from(["a", "photo", "of", "cat", "xqzzy", "!", "."]), max_size=6).map(" ".join)


def load_reference(spec):
    import open_clip

    source = spec.removeprefix("clip:")
    return open_clip.create_model(source).eval(), open_clip.get_tokenizer(source)


@pytest.fixture(
    scope="module", params=[{}, {"no_causal_mask": True, "pool_type": "last"}], ids=["causal", "bidirectional"]
)
def towers(request, tmp_path_factory):
    spec = save_tiny_clip(tmp_path_factory.mktemp("towers"), **request.param)
    return load_source_model(spec, METADATA).model, *load_reference(spec)


def test_zero_shot_logits_match_open_clip(towers):
    model, clip, tokenize = towers
    images = draw_uniform(3, 3, IMAGE_SIZE, IMAGE_SIZE)
    expected, _ = clip.get_logits(model.normalize(images), tokenize([f"a photo of a {name}." for name in CLASS_NAMES]))
    assert_close(model(images), expected, atol=1e-4, rtol=0)
    assert_close(model.features(images), F.normalize(model.embed_images(images)))


@given(prefix=WORDS, suffixes=st.lists(WORDS, min_size=1, max_size=5))
def test_prompt_features_match_open_clip(towers, prefix, suffixes):
    model, clip, tokenize = towers
    texts = [f"{prefix} {suffix}" for suffix in suffixes]
    assert_close(model.text(model.text.tokenize(texts)), clip.encode_text(tokenize(texts)), atol=1e-5, rtol=0)


def test_context_replaces_the_embeddings_of_the_words_before_the_class_name(towers):
    model, clip, tokenize = towers
    text, other_tokens = model.text, tokenize(model.text.fill_template("the sketch with one {}."))
    assert_close(text.embed_context(), clip.token_embedding(tokenize(["a photo of a"])[0, 1:5]))
    context = clip.token_embedding(other_tokens[0, 1:5]).detach().requires_grad_()
    actual, expected = (
        text(text.tokenize(text.fill_template(text.templates[0])), context),
        clip.encode_text(other_tokens),
    )
    assert_close(actual, expected, atol=1e-5, rtol=0)
    (actual_gradient,) = torch.autograd.grad(actual.sin().sum(), context)
    (expected_gradient,) = torch.autograd.grad(expected.sin().sum(), clip.token_embedding.weight)
    assert_close(actual_gradient, expected_gradient[other_tokens[0, 1:5]], atol=1e-3, rtol=1e-4)


def test_ensemble_matches_open_clip_and_ignores_adapted_weights(tiny_clip):
    import open_clip

    clip, tokenize = load_reference(tiny_clip)
    expected = open_clip.build_zero_shot_classifier(clip, tokenize, CLASS_NAMES, open_clip.SIMPLE_IMAGENET_TEMPLATES).T
    assert_close(build_tiny_clip(templates="ensemble7").text.class_features, expected)
    text = build_tiny_clip().text
    text.clip.ln_final.bias += 1
    assert_close(text.encode_classes(load_templates("ensemble7")), expected)


def test_only_the_image_tower_is_trainable():
    model = build_tiny_clip()
    assert all(name.startswith("visual.") for name, _ in model.network.named_parameters())
    assert model.get_capabilities() == {"norm", "features", "text", "prompt", "attention", "class-token"}
    assert "prompt" not in build_tiny_clip(templates="ensemble7").get_capabilities()
