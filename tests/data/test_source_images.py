"""The source images that a method may read, and the planner's checks of the images."""

import pytest
from data.samples import AS_STORED, GOLDFISH, TENCH, make_noise, save_image, write_classes

import bench
from bench.data.catalog import open_dataset
from bench.data.split import open_split_images
from bench.engine.source_data import SourceData
from bench.utils.errors import BenchError, MissingSourceData

NETWORKS = """
from torch import nn

def make_network(class_count=2):
    pooling = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.BatchNorm2d(4), *pooling, nn.Linear(4, class_count))

def make_sized_network():
    network = make_network()
    network.input_size = 8
    return network

def make_imagenet_network():
    return make_network(1000)
"""


@pytest.fixture(autouse=True)
def project_directory(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(NETWORKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BENCH_DATA", str(tmp_path))


def run_imagenet_c(dataset="imagenet-c", **options):
    model = "nets.py:make_imagenet_network"
    return bench.run(datasets=dataset, models=model, corruptions="fog", severities=5, **options)


@pytest.mark.parametrize("spec", ["imagenet-c", "visda-c", "visda-s", "prostate", "cifar10-c", "folder:pets"])
def test_missing_or_unsplit_training_set_gives_no_source_images(tmp_path, spec):
    write_classes(tmp_path / "pets")
    with pytest.raises(MissingSourceData, match="needs source images"):
        open_dataset(spec, tmp_path).source_images(AS_STORED, None)


def test_missing_source_images_skip_only_the_cells_that_need_them(tmp_path):
    write_classes(tmp_path / "ImageNet-C/fog/5", [TENCH, GOLDFISH])
    assert set(run_imagenet_c(methods="natural,eata").method) == {"natural"}


def test_only_the_requested_source_images_are_decoded(tmp_path):
    write_classes(tmp_path / "ImageNet-C/fog/5", [TENCH, GOLDFISH])
    write_classes(tmp_path / "imagenet/train", [TENCH, GOLDFISH])
    for path in open_dataset("imagenet", tmp_path).train_images(AS_STORED).files[2:].get_paths():
        (tmp_path / path).write_text("damaged")
    assert len(run_imagenet_c(methods="eata", set="eata.source_images=2")) == 6
    with pytest.raises(BenchError, match="Unreadable images"):
        run_imagenet_c(methods="eata", set="eata.source_images=3")


def test_mixed_image_sizes_never_shrink_batches(tmp_path):
    save_image(write_classes(tmp_path / "pets") / "cat/wide.png", make_noise(9, 11, 3))
    options = {"methods": "bn", "datasets": "folder:pets"}
    with pytest.raises(BenchError, match=r"2 different sizes \(most often 8 x 8\).*:size=N"):
        bench.run(models="nets.py:make_network", **options)
    assert bench.run(models="nets.py:make_sized_network", batch_size=7, **options).step.nunique() == 1
    assert bench.run(models="nets.py:make_network", batch_size=1, **options).step.nunique() == 7


def test_source_images_of_mixed_sizes_are_rejected(tmp_path):
    save_image(write_classes(tmp_path / "pets") / "cat/wide.png", make_noise(9, 11, 3))
    images = open_dataset("folder:pets", tmp_path).train_images(AS_STORED)
    with pytest.raises(BenchError, match="2 different sizes"):
        SourceData(images, None, AS_STORED, None, 4).iterate_images(None)


@pytest.mark.parametrize("spec", ["mnist-demo", "folder:pets"])
@pytest.mark.parametrize("shift", [("clean", 0), ("shot_noise", 1)])
def test_training_split_has_the_leading_training_images(tmp_path, spec, shift):
    write_classes(tmp_path / "pets")
    dataset = open_dataset(spec, tmp_path)
    images = open_split_images(dataset, "training", shift, 0, 4, AS_STORED)
    assert images.samples.tolist() == dataset.train_images(AS_STORED).samples[:4].tolist()
    with pytest.raises(BenchError, match="The split has only"):
        open_split_images(dataset, "training", shift, 0, 10_000, AS_STORED)
