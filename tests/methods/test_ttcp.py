"""Test TTCP's voting and its `reading` values. test_copies.py tests the complete loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from method_runner import build_small_model, draw_uniform, run_method
from torch.testing import assert_close

from bench.methods.ttcp import count_votes
from bench.plugins import find_method, load_plugins

IMAGES = draw_uniform(12, 3, 16, 16)
FALLBACK = [0.1, 0.2, 0.7]


@pytest.mark.parametrize(
    ("votes", "is_valid", "expected_label"),
    [
        pytest.param([[0.5, 0.4, 0.1], [0.5, 0.4, 0.1], [0, 1, 0]], [1, 1, 1], 0, id="vote count outranks confidence"),
        pytest.param([[1, 0, 0], [1, 0, 0], [0.3, 0.4, 0.3]], [0, 0, 1], 1, id="invalid votes do not count"),
        pytest.param([[0.6, 0.4, 0], [0.1, 0.9, 0], [1, 0, 0]], [1, 1, 0], 1, id="a tie goes to the larger sum"),
        pytest.param([[0.55, 0, 0.45], [0, 0.6, 0.4]], [1, 1], 1, id="only tied classes compete"),
        pytest.param([[0, 0, 1], [0, 1, 0]], [1, 1], 1, id="an exact tie goes to the lower index"),
        pytest.param([[1, 0, 0], [0, 1, 0]], [0, 0], 2, id="no valid vote"),
    ],
)
def test_count_votes(votes, is_valid, expected_label):
    votes, is_valid = torch.tensor(votes).float(), torch.tensor(is_valid).bool()
    mean, label, count = count_votes(votes[None], is_valid[None], torch.tensor([FALLBACK]))
    assert (label.item(), count.item()) == (expected_label, is_valid.sum())
    assert_close(mean[0], votes[is_valid].mean(0) if is_valid.any() else torch.tensor(FALLBACK))


@given(st.integers(0, 999), st.integers(1, 9), st.integers(2, 5))
def test_vote_order_does_not_matter(seed, count, classes):
    votes, is_valid = draw_uniform(6, count, classes, seed=seed).softmax(2), draw_uniform(6, count, seed=seed + 1) < 0.5
    fallback = draw_uniform(6, classes).softmax(1)
    assert_close(count_votes(votes.flip(1), is_valid.flip(1), fallback), count_votes(votes, is_valid, fallback))


def test_upright_reading_at_zero_lr_equals_jt_and_literal_differs():
    model = build_small_model()
    jt = run_method("jt", model, IMAGES).logits.log_softmax(1)
    assert_close(run_method("ttcp", model, IMAGES, lr=0).logits, jt)
    assert not torch.allclose(run_method("ttcp", model, IMAGES, lr=0, reading="literal").logits, jt, atol=1e-4)


def test_first_vote_precedes_the_step_and_fallback_follows_it():
    model = build_small_model()
    prediction = run_method("ttcp", model, IMAGES, steps=1, lr=0.5)
    is_unadapted = (prediction.logits - model(IMAGES).log_softmax(1)).abs().amax(1) < 1e-5
    assert 0 < is_unadapted.sum() < len(IMAGES)
    assert torch.equal(is_unadapted, prediction.notes["ballots"] == 1)


@pytest.mark.parametrize(("copies", "augment"), [(1, False), (2, True)])
def test_views_are_augmented_by_default_only_with_several_copies(copies, augment):
    default, explicit, opposite = (
        run_method("ttcp", build_small_model(), IMAGES, steps=2, copies=copies, augment=value).logits
        for value in (None, augment, not augment)
    )
    assert torch.equal(default, explicit) and not torch.equal(default, opposite)


@pytest.mark.parametrize(("method", "recipe"), [("ttcp", "jt"), ("ttcp++", "ttcp++")])
def test_only_the_rotation_trained_reading_needs_another_checkpoint(method, recipe):
    load_plugins(())
    recipes = [
        find_method(method).get_recipe({"reading": reading}) for reading in ("upright", "literal", "rotation-trained")
    ]
    assert recipes == [recipe, recipe, f"{recipe}-rotated"]
