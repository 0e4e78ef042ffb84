"""TPT, C-TPT and TPS. test_real_weights.py compares the first two with their authors' outputs."""

import pytest
import torch
import torch.nn.functional as F
from method_runner import draw_uniform, run_method
from prompt_reference import read_prompt_reference
from tiny_clip import CLASS_NAMES, IMAGE_SIZE, build_feature_model, build_tiny_clip
from torch.testing import assert_close

from bench.models.clip.text_tower import TextTower

IMAGES = torch.zeros(3, 3, IMAGE_SIZE, IMAGE_SIZE)
# Random unit features would saturate the softmax, so that rounding would decide the ranking of the views.
VIEW_FEATURES = F.normalize(draw_uniform(3, 20, 16) - 0.5, dim=-1) / 10


@pytest.mark.parametrize("steps", [1, 2])
def test_tps_matches_the_authors(steps):
    reference = read_prompt_reference()
    model = build_feature_model(reference["class_features"])
    actual = run_method("tps", model, IMAGES, view_features=reference["view_features"], steps=steps)
    assert_close(actual.logits, reference[f"tps-{steps}"], atol=0.01, rtol=0)


def tune_prompt_plainly(features, steps, dispersion_weight):
    """Run all 77 tokens of every prompt through open_clip in every pass."""
    import open_clip

    clip, tokens = build_tiny_clip().text.clip, open_clip.tokenize([f"a photo of a {name}." for name in CLASS_NAMES])
    context = clip.token_embedding(tokens[0, 1:5]).requires_grad_()
    clip.token_embedding.register_forward_hook(
        lambda _layer, _inputs, output: output.slice_scatter(context.expand(len(output), -1, -1), 1, 1, 5)
    )
    optimizer = torch.optim.AdamW([context], 5e-3)
    for step in range(steps):
        class_features = clip.encode_text(tokens, normalize=True)
        probabilities = (100 * features @ class_features.T).double().softmax(1)
        if step == 0:
            indices = torch.special.entr(probabilities).sum(1).argsort()[:2]
        dispersion = (class_features - class_features.mean(0)).norm(dim=1).mean()
        optimizer.zero_grad()
        (torch.special.entr(probabilities[indices].mean(0)).sum() - dispersion_weight * dispersion).backward()
        optimizer.step()
    return 100 * features[0] @ clip.encode_text(tokens, normalize=True).T


@pytest.mark.parametrize(("method", "steps", "dispersion_weight"), [("tpt", 1, 0), ("c-tpt", 3, 50)])
def test_prompt_tuning_matches_a_plain_loop(method, steps, dispersion_weight):
    actual = run_method(method, build_tiny_clip(), IMAGES, 2, view_features=VIEW_FEATURES, steps=steps)
    expected = torch.stack([tune_prompt_plainly(features, steps, dispersion_weight) for features in VIEW_FEATURES])
    assert_close(actual.logits, expected, atol=0.01, rtol=0)


def test_tpt_encodes_the_initial_prompts_once(monkeypatch):
    calls, forward = [], TextTower.forward
    monkeypatch.setattr(TextTower, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    run_method("tpt", build_tiny_clip(), IMAGES, 2, view_features=VIEW_FEATURES)
    assert len(calls) == 1 + len(IMAGES)
