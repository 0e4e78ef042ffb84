"""Compare pixel counts, Dice and mIoU with values computed directly from the masks."""

from io import BytesIO

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from bench.data.base import IGNORE_INDEX
from bench.engine.mask_scores import MaskScorer
from bench.report.paired import compute_paired_effect
from bench.store.metrics import TASK_METRICS


class FakeMaskDataset:
    def __init__(self, masks, volumes):
        self.masks, self.volumes, self.samples = masks, np.array(volumes), np.arange(len(masks))

    def read_masks(self, positions):
        return self.masks[positions]

    def read(self, positions):
        return self.masks[positions, ..., None]


def build_rows(masks, predictions, volumes, classes):
    scores, labels = (
        MaskScorer(FakeMaskDataset(np.array(masks, np.uint8), volumes)),
        torch.tensor(np.array(predictions)),
    )
    logits, samples = torch.nn.functional.one_hot(labels, classes).movedim(3, 1).float(), np.arange(len(masks))
    return {"sample": samples} | scores(samples, logits, labels) | scores.get_thumbnail_columns()


def compute_metrics(*arguments):
    rows = build_rows(*arguments)
    return {name: metric.compute(rows) for name, metric in TASK_METRICS["segmentation"].items()}


def test_metrics_match_worked_example():
    masks = [[[1, 1, 0, IGNORE_INDEX]], [[1, 0, 0, 0]], [[2, 2, 0, 0]]]
    predictions = [[[1, 0, 0, 1]], [[1, 1, 1, 0]], [[2, 2, 0, 0]]]
    metrics = compute_metrics(masks, predictions, [7, 7, 3], 4)
    assert (metrics["dice"], metrics["dice-std"]) == pytest.approx((100 * (4 / 7 + 1) / 2, 100 * (1 - 4 / 7) / 2))
    assert metrics["miou"] == pytest.approx(100 * (4 / 7 + 2 / 5 + 1) / 3)
    assert metrics["accuracy"] == pytest.approx(100 * (2 / 3 + 2 / 4 + 1) / 3)


@pytest.mark.parametrize(("prediction", "dice"), [([0, 0], 100), ([0, 1], 0)])
def test_dice_of_a_volume_without_foreground(prediction, dice):
    assert compute_metrics([[[0, 0]]], [[prediction]], [0], 2)["dice"] == dice


@given(st.integers(0, 999), st.integers(2, 5), st.integers(1, 6))
def test_metrics_match_direct_computation(seed, classes, image_count):
    rng = np.random.default_rng(seed)
    masks = rng.choice([*range(classes), IGNORE_INDEX], (image_count, 9, 11))
    predictions, volumes = rng.integers(0, classes, masks.shape), rng.integers(0, 3, image_count)
    pairs = [(masks == label, (predictions == label) & (masks != IGNORE_INDEX)) for label in range(classes)]
    dice = [
        np.mean(
            [
                2 * (true & predicted)[rows].sum() / (true[rows].sum() + predicted[rows].sum())
                for true, predicted in pairs[1:]
            ]
        )
        for rows in (volumes == volume for volume in set(volumes))
    ]
    metrics = compute_metrics(masks, predictions, volumes, classes)
    assert metrics["dice"] == pytest.approx(100 * np.mean(dice))
    ious = [(true & predicted).sum() / (true | predicted).sum() for true, predicted in pairs]
    assert metrics["miou"] == pytest.approx(100 * np.mean(ious))


def test_dice_difference_is_paired_by_volume():
    masks, volumes = [[[1, 1]]] * 3, [0, 0, 1]
    before, after = (build_rows(masks, labels, volumes, 2) for labels in ([[[0, 0]], [[0, 0]], [[1, 1]]], masks))
    paired = compute_paired_effect([(before, after)], "dice")
    assert (paired.change, paired.image_count, paired.fixed_count, paired.broken_count) == (50, 2, 1, 0)
    assert compute_paired_effect([(before, build_rows([[[0, 1]]] * 3, masks, volumes, 2))], "dice") is None


def test_four_thumbnails_are_stored_with_exact_class_values():
    masks = np.random.default_rng(0).choice([0, 2, IGNORE_INDEX], (6, 300, 600))
    rows = build_rows(masks, masks % 3, range(6), 3)
    assert [bool(png) for png in rows["picture_mask"]] == [True] * 4 + [False] * 2
    thumbnail = np.asarray(Image.open(BytesIO(rows["picture_mask"][0])))
    assert thumbnail.shape == (128, 256) and set(np.unique(thumbnail)) == {0, 2, IGNORE_INDEX}
