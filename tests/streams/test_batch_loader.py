"""The grouping of batches into reads."""

import numpy as np

from bench.streams import batch_loader


def test_a_read_ends_at_the_byte_limit_and_at_another_image_size(monkeypatch):
    monkeypatch.setattr(batch_loader, "BYTES_PER_READ", 2 * 2 * 4 * 4 * 3)  # two batches of two 4×4 images
    batches, sizes = np.split(np.arange(8), 4), np.array([(4, 4)] * 6 + [(2, 2)] * 2)
    groups = [np.concatenate(group).tolist() for group in batch_loader._group_batches(batches, sizes)]
    assert groups == [[0, 1, 2, 3], [4, 5], [6, 7]]
