"""Test paired effects between streams that visit images different numbers of times."""

import numpy as np
import pytest

from bench.report.paired import compute_paired_effect


def make_rows(generator, image_count, visit_count):
    samples = np.concatenate([generator.permutation(image_count) for _ in range(visit_count)])
    return {"sample": samples, "label": samples % 2, "prediction": generator.integers(0, 2, len(samples))}


def compute_accuracy(rows):
    return 100 * np.mean(rows["label"] == rows["prediction"])


@pytest.mark.parametrize(
    "visit_counts", [[(1, 3)], [(3, 1)], [(2, 3)], [(2, 2)], [(1, 2), (1, 1)], [(2, 2), (1, 1)]], ids=str
)
def test_the_effect_equals_the_difference_of_the_accuracies(visit_counts):
    generator = np.random.default_rng(0)
    pairs = [tuple(make_rows(generator, 30, count) for count in counts) for counts in visit_counts]
    before, after = np.mean([list(map(compute_accuracy, pair)) for pair in pairs], axis=0)
    actual = compute_paired_effect(pairs, "accuracy")
    assert (actual.baseline, actual.change) == pytest.approx((before, after - before))
    assert actual.is_complete and actual.image_count == 30 and actual.low < actual.change < actual.high


def test_diff_pairs_every_visit_of_a_recurring_stream(store, other_store):
    store.add(50)
    samples = np.tile(np.arange(200), 3)
    rows = {"sample": samples, "label": samples % 10, "prediction": (samples + (np.arange(600) >= 100)) % 10}
    other_store.add(50, n=600, images_per_shift=200, stream="recurring:3", rows=rows)
    output = store.invoke_cli("diff", store.directory, other_store.directory)
    assert "Accuracy (%): 50.0 -> 16.7" in output and "interval: -33.3 (" in output
    assert "200 of 600 predictions differ: 0 fixed, 200 broken" in output


def test_diff_prints_the_accuracies_on_the_common_images(store, other_store):
    store.add(25)
    other_store.add(60, n=100)
    output = store.invoke_cli("diff", store.directory, other_store.directory)
    assert "(%): 25.0 -> 60.0" in output and "in common: 50.0 -> 60.0" in output and "interval: +10.0 (" in output
