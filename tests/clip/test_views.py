"""Views, and the cache of their features."""

import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pandas.testing import assert_frame_equal
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

import bench
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset
from bench.models.clip import feature_cache
from bench.models.model import Model
from bench.store.store import Store
from bench.streams.concat_images import ConcatImages
from bench.transforms.resized_crops import CROP_DRAWS, sample_crop_box

PLUGIN = """
import bench

@bench.method("mean-view", needs=["text"], state="episodic")
def mean_view(model, stream, *, views=4, scale=1.0):
    for _ in stream:
        yield scale * model.classify_features(stream.view_features(views).mean(1))
"""


@pytest.fixture
def dataset_spec(tmp_path, monkeypatch):
    """Six wide images whose outer thirds, which the center crop removes, are the only pixels with any red."""
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (6, 40, 160, 3), np.uint8)):
        pixels[:, 50:110, 0] = 0
        (directory := tmp_path / "images" / ("cat", "sea_lion")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / f"{index}.png")
    return f"folder:{tmp_path / 'images'}"


@pytest.fixture
def run_cell(tiny_clip, dataset_spec, tmp_path):
    (plugin := tmp_path / "mean_view.py").write_text(PLUGIN)

    def run(store_name, methods="mean-view", models=tiny_clip, **options):
        options |= {"results": tmp_path / store_name, "plugins": [plugin], "device": "cpu"}
        return bench.run(methods=methods, models=models, datasets=dataset_spec, **options).drop(columns="key")

    return run


@pytest.fixture
def encoded_counts(monkeypatch):
    counts, embed_images = [], Model.embed_images
    monkeypatch.setattr(
        Model, "embed_images", lambda model, images: counts.append(len(images)) or embed_images(model, images)
    )
    return counts


def test_views_come_from_the_uncropped_image_at_any_batch_size_and_order(run_cell):
    recorded_views = []

    @bench.method("record-views", needs=["text"])
    def record_views(model, stream):
        for images in stream:
            views = stream.views(9)
            assert torch.equal(views[:, 0], images) and torch.equal(views[:, :3], stream.views(3))
            assert not torch.equal(views, stream.views(9, augmix=True))
            expected = F.normalize(model.embed_images(stream.views(9, augmix=True).flatten(0, 1)))
            torch.testing.assert_close(stream.view_features(9, augmix=True).flatten(0, 1), expected)
            recorded_views.extend(views)
            yield model(images)

    def get_views(store_name, **options):
        recorded_views.clear()
        rows = run_cell(store_name, record_views, **options)
        return torch.stack(recorded_views)[rows["sample"].argsort().to_numpy(copy=True)]

    views = get_views("a", batch_size=4)
    assert views[:, 0, 0].max() == 0 and (views[:, 1:, 0].flatten(1).amax(1) > 0.5).all()
    assert torch.equal(views, get_views("b", batch_size=1, order="file"))
    assert not torch.equal(views, get_views("c", seeds=1))


def test_shared_features_give_the_same_rows_and_are_charged(run_cell, tiny_clip, encoded_counts, tmp_path, monkeypatch):
    first_rows = run_cell("first")
    assert sum(encoded_counts) == 6 * 4
    assert_frame_equal(run_cell("second"), first_rows, check_exact=True)
    run_cell("third", models=f"{tiny_clip}:templates=ensemble7", set={"mean-view.scale": 2.0}, batch_size=1)
    assert sum(encoded_counts) == 6 * 4
    (first,), (second,) = (Store(tmp_path / name).read_results() for name in ("first", "second"))
    assert "saved_seconds" not in first.run and 0 < second.run["saved_seconds"] < second.run["seconds"]
    assert "files" not in second.run["inputs"]  # an eviction must not invalidate the cell

    run_cell("third", seeds=1)
    assert sum(encoded_counts) == 6 * 4 + 6 * 3  # the first view has no seed
    run_cell("third", models=f"{tiny_clip}:mean=0.5:std=0.5")
    assert sum(encoded_counts) == 2 * 6 * 4 + 6 * 3
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "0")
    assert_frame_equal(run_cell("uncached"), first_rows, check_exact=True)


def test_corrupted_images_do_not_expose_their_clean_originals(dataset_spec, tmp_path):
    dataset, options = open_dataset(dataset_spec, tmp_path), {"seed": 0, "limit": 2, "preprocess": Preprocess(32)}
    images = ConcatImages([dataset.test_images(*shift, **options) for shift in [("clean", 0), ("gaussian_noise", 5)]])
    assert images.read_original(1).shape == (40, 160, 3)
    assert np.array_equal(images.read_original(3), images.read(np.array([3]))[0])


def test_cache_evicts_the_least_recently_used_entry_and_replaces_a_damaged_one(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "9e-6")  # two entries
    monkeypatch.setattr(feature_cache, "SHARD_DIGITS", 0)
    misses = []

    def read_entries(*values):
        for value in values:
            for path in tmp_path.rglob("*.safetensors"):  # the resolution of file times is too coarse
                os.utime(path, (0, path.stat().st_mtime - 10))
            expected = torch.full((1000,), float(value))
            entry = feature_cache.get_or_compute_features(
                value, torch.device("cpu"), lambda value=value, expected=expected: misses.append(value) or expected
            )
            assert torch.equal(entry.features, expected)

    read_entries(1, 2, 1, 3, 1, 2)
    paths = list(tmp_path.rglob("*.safetensors"))
    assert misses == [1, 2, 3, 2] and len(paths) == 2
    for path in paths:
        path.write_bytes(path.read_bytes()[:-8])
    read_entries(2, 2)
    assert misses[4:] == [2]
    monkeypatch.setenv(feature_cache.LIMIT_VARIABLE, "-1")
    with pytest.raises(bench.BenchError, match="BENCH_FEATURE_CACHE_GB is '-1'"):
        read_entries(1)


@pytest.mark.parametrize("size", [(500, 375), (30, 300)])
def test_crop_boxes_have_the_distribution_of_torchvision(size):
    torch.manual_seed(0)
    image, count = Image.new("L", size), 1000
    boxes = (RandomResizedCrop.get_params(image, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(count))
    expected = np.array([(left, top, width, height) for top, left, height, width in boxes])
    actual = np.array([sample_crop_box(*size, draws) for draws in np.random.default_rng(0).random((count, CROP_DRAWS))])
    actual[:, 2:] -= actual[:, :2]
    assert ks_2samp(actual, expected).pvalue.min() > 0.01
