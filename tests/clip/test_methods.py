"""The caches, edge cases and per-dataset defaults of the CLIP methods that do not tune prompts."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from method_runner import draw_uniform, run_method
from tiny_clip import IMAGE_SIZE, build_feature_model, build_tiny_clip

from bench.api.learning_rates import DefaultContext
from bench.methods.shared.class_cache import ClassCache
from bench.plugins import find_method, load_plugins

MULTI_VIEW_METHODS = ["tda", "boostadapter", "dmn", "zero", "vte", "mta"]
IMAGES = draw_uniform(8, 3, 1, 1).expand(-1, -1, IMAGE_SIZE, IMAGE_SIZE)


def run_on_features(method, view_features, **parameters):
    """Run `method` with the coordinate axes as the class features."""
    model, view_count = build_feature_model(torch.eye(16)[:4]), view_features.shape[1]
    view_features = F.normalize(F.pad(view_features, (0, 16 - view_features.shape[2])), dim=2)
    return run_method(
        method, model, IMAGES[: len(view_features)], view_features=view_features, views=view_count, **parameters
    )


@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4), st.booleans()), min_size=1, max_size=40),
    st.integers(1, 3),
    st.integers(1, 12),
    st.booleans(),
)
def test_batched_insertion_equals_insertion_one_by_one(offers, capacity, batch_size, evict_oldest):
    expected, indices_by_label = [], {}
    for index, (label, _, is_admitted) in enumerate(offers):
        if is_admitted:
            indices = [*indices_by_label.get(label, []), index]
            indices.sort(key=lambda index: -index if evict_oldest else offers[index][1])
            indices_by_label[label] = indices[:capacity]
        expected.append({index: rank for indices in indices_by_label.values() for rank, index in enumerate(indices)})

    cache, actual = ClassCache(capacity, 1, torch.device("cpu"), evict_oldest=evict_oldest), []
    labels, entropies, is_admitted = map(torch.tensor, zip(*offers, strict=True))
    for batch in torch.arange(len(offers)).split(batch_size):
        history = cache.insert(batch[:, None].float(), labels[batch], entropies[batch].float(), is_admitted[batch])
        for ranks, is_present in zip(history.ranks, history.is_present, strict=True):
            actual.append(dict(zip(history.entries[is_present, 0].tolist(), ranks[is_present].tolist(), strict=True)))
    assert actual == expected
    assert sorted(cache.contents.entries[:, 0].tolist()) == sorted(expected[-1])


@pytest.mark.parametrize(
    ("remaining_views", "expected_label"),
    [
        ([[1, 0.9, 0.9, 0], [0.97, 0.97, 1, 0], [0.99, 1, 0.99, 0]], 2),  # class 0 has no vote, so its view is skipped
        ([[1, 0.9, 0.91, 0], [1, 0.97, 0.96, 0], [0.99, 0.99, 0, 1]], 2),  # no view predicts a tied class
        ([[1, 0.91, 0.9, 0], [1, 0.96, 0.97, 0], [0.99, 0, 0.99, 1]], 1),
    ],
)
def test_zero_breaks_a_tie_among_the_tied_classes(remaining_views, expected_label):
    view_features = torch.tensor([[*remaining_views, [0, 1, 0, 0], [0, 0, 1, 0]]])
    prediction = run_on_features("zero", view_features, fraction=0.4)
    assert prediction.labels.tolist() == [expected_label]
    torch.testing.assert_close(prediction.logits.softmax(1), torch.tensor([[0, 0.5, 0.5, 0]]))


@pytest.mark.parametrize("view_count", [1, 2, 10])
@pytest.mark.parametrize("method", MULTI_VIEW_METHODS)
def test_identical_views_give_finite_logits_and_the_zero_shot_label(method, view_count):
    view_features = (torch.eye(4) + 0.2)[:, None].expand(-1, view_count, -1)
    prediction = run_on_features(method, view_features, **({"templates": "model"} if method == "vte" else {}))
    assert prediction.logits.isfinite().all() and prediction.labels.tolist() == [0, 1, 2, 3]


def test_vte_uses_its_own_template_ensemble():
    actual = run_method("vte", build_tiny_clip(), IMAGES, views=1, templates="ensemble7")
    torch.testing.assert_close(actual.logits, build_tiny_clip(templates="ensemble7")(IMAGES), atol=1e-4, rtol=0)


def test_batclip_trains_through_a_template_ensemble(tmp_path):
    (tmp_path / "twice").write_text("a photo of a {}.\n" * 2)
    expected = run_method("batclip", build_tiny_clip(), IMAGES, 4, lr=0.01).logits
    actual = run_method("batclip", build_tiny_clip(templates=str(tmp_path / "twice")), IMAGES, 4, lr=0.01).logits
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(("method", "parameters"), [("watt", {"rounds": 1, "steps": 1}), ("clipartt", {"steps": 2})])
def test_a_batch_does_not_affect_the_next(method, parameters):
    both_batches = run_method(method, build_tiny_clip(), IMAGES, 4, lr=0.01, **parameters).logits
    assert torch.equal(
        both_batches[4:], run_method(method, build_tiny_clip(), IMAGES[4:], lr=0.01, **parameters).logits
    )


def test_mint_takes_no_step_while_only_one_class_has_occurred():
    model, images = build_tiny_clip(), 0.5 + 0.01 * IMAGES
    assert len(model(images).argmax(1).unique()) == 1
    assert torch.equal(run_method("mint", model, images, 3).logits, run_method("mint", model, images, 3, lr=0).logits)


@pytest.mark.parametrize(
    ("method", "scopes", "expected"),
    [
        ("tda", ["imagenet"], {"alpha": 2, "beta": 5, "views": 1, "augmix": False}),
        ("tda", ["imagenet", "imagenet-sketch"], {"alpha": 2.363, "beta": 7.45, "views": 64, "augmix": True}),
        ("tda", ["fine-grained", "oxford-pets"], {"alpha": 2, "beta": 7, "views": 1}),
        ("boostadapter", ["imagenet", "imagenet-r"], {"beta": 8, "extra_capacity": 3, "average_views": True}),
        ("boostadapter", ["fine-grained", "eurosat"], {"alpha": 4, "extra_capacity": 0, "average_views": False}),
        ("onzeta", ["fine-grained", "caltech101"], {"proxy_weight": 0.4, "balance": 0}),
        ("batclip", ["cifar100"], {"optimizer": "adam", "lr": 5e-4}),
        ("watt", ["cifar10"], {"lr": 1e-3}),
        ("watt", ["visda"], {"lr": 1e-4}),
        ("mint", ["imagenet", "imagenet-c"], {"lr": 0.015}),
    ],
)
def test_defaults_follow_the_dataset(method, scopes, expected):
    load_plugins()
    defaults = find_method(method).resolve_defaults(DefaultContext(["large", *scopes], 64, torch.nn.Identity()))
    assert {name: defaults[name] for name in expected} == expected
