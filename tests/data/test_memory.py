import tracemalloc

import numpy as np
import psutil
from data.samples import AS_STORED, TENCH, write_cifar_c

from bench.corruptions import BENCHMARK
from bench.data.catalog import open_dataset


def test_reading_fifteen_corruptions_uses_the_memory_of_one(tmp_path):
    all_pixels = write_cifar_c(tmp_path, ["one"], count=2000)
    dataset, open_sets, resident_bytes = open_dataset("cifar10-c", tmp_path), [], []
    for name in BENCHMARK:
        (tmp_path / "CIFAR-10-C" / f"{name}.npy").hardlink_to(tmp_path / "CIFAR-10-C/one.npy")
        open_sets.append(dataset.test_images(name, 5, seed=0, limit=None, preprocess=AS_STORED))
        for batch in np.split(np.arange(2000), 20):
            open_sets[-1].read(batch)
        resident_bytes.append(psutil.Process().memory_info().rss)
    assert resident_bytes[-1] - resident_bytes[0] < all_pixels.nbytes / 5  # less than one more cell's pixels


def test_cells_of_a_released_dataset_share_one_listing(tmp_path):
    file_count = 2000
    for severity in range(1, 6):
        (directory := tmp_path / f"ImageNet-C/fog/{severity}/{TENCH}").mkdir(parents=True)
        for index in range(file_count):
            (directory / f"{index}.JPEG").touch()
    dataset, traced_bytes = open_dataset("imagenet-c", tmp_path), []
    tracemalloc.start()
    for severity in range(1, 6):
        dataset.test_images("fog", severity, seed=0, limit=None, preprocess=AS_STORED)
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert (
        traced_bytes[-1] - traced_bytes[0] < 8 * file_count
    )  # four more cells cost less than one more pointer per file
