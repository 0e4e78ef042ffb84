import math

import numpy as np
import pandas as pd
import pytest
import torch
from data.samples import AS_STORED, GOLDFISH, TENCH, TISSUE, open_images, write_classes
from torch import nn

import bench
from bench.data.catalog import open_dataset
from bench.utils.errors import BenchError, MissingSourceData

STINGRAY, GOLDFINCH, ACORN = "n01498041", "n01531178", "n12267677"  # ImageNet's classes 6, 11 and 988


def get_labels_by_directory(images):
    return {name.partition("/")[0]: int(label) for name, label in zip(images.files.names, images.labels, strict=True)}


def test_imagenet_a_has_the_classes_of_the_real_directories(real_data):
    classes = open_dataset("imagenet-a", real_data).metadata.classes
    assert len(classes) == 200
    assert get_labels_by_directory(open_images("imagenet-a", real_data)) == dict(zip(classes, range(200), strict=True))


@pytest.mark.parametrize(
    ("name", "directory", "class_count", "expected"),
    [
        ("imagenet-a", "imagenet-a", 200, {GOLDFINCH: 1, ACORN: 199}),
        ("imagenet-a", "imagenet-adversarial/imagenet-a", 200, {ACORN: 199}),
        ("imagenet-r", "imagenet-r", 200, {GOLDFISH: 0, STINGRAY: 3, ACORN: 199}),
        ("imagenet-v2", "imagenetv2-matched-frequency-format-val", 1000, {"2": 2, "10": 10, "999": 999}),
        ("imagenet-v2", "imagenetv2/imagenetv2-matched-frequency-format-val", 1000, {"10": 10}),
        ("imagenet-sketch", "sketch", 1000, {GOLDFISH: 1, TISSUE: 999}),
        ("imagenet-sketch", "ImageNet-Sketch/images", 1000, {GOLDFISH: 1, TISSUE: 999}),
    ],
)
def test_partial_copy_keeps_the_whole_class_list(tmp_path, name, directory, class_count, expected):
    write_classes(tmp_path / directory, expected, per_class=2, name="0.1_a b _ {}.jpeg")
    (tmp_path / directory / "README.txt").write_text("text")
    images = open_images(name, tmp_path)
    assert len(open_dataset(name, tmp_path).metadata.classes) == class_count
    assert get_labels_by_directory(images) == expected
    assert images.read(np.arange(len(images))).shape == (2 * len(expected), 224, 224, 3)


def test_class_outside_the_subset_is_an_error(tmp_path):
    write_classes(tmp_path / "imagenet-a", [STINGRAY, TENCH])
    with pytest.raises(BenchError, match=f"outside the dataset's 200 classes, such as '{TENCH}'"):
        open_images("imagenet-a", tmp_path)


def test_source_images_are_imagenets_with_the_labels_of_the_subset(tmp_path):
    write_classes(tmp_path / "imagenet/val", [TENCH, STINGRAY, ACORN])
    dataset = open_dataset("imagenet-a", tmp_path)
    with pytest.raises(MissingSourceData, match="imagenet-a:source=val"):
        dataset.source_images(AS_STORED, None)
    for images in (
        dataset.source_test_images(AS_STORED, None),
        open_dataset("imagenet-a:source=val", tmp_path).source_images(AS_STORED, None),
    ):
        assert get_labels_by_directory(images) == {STINGRAY: 0, ACORN: 199}
    write_classes(tmp_path / "imagenet/train", [TENCH, GOLDFINCH, TISSUE])
    assert get_labels_by_directory(dataset.source_images(AS_STORED, None)) == {GOLDFINCH: 1}


def test_method_sees_only_the_200_logits_of_a_1000_class_model(tmp_path):
    write_classes(tmp_path / "imagenet-a", [GOLDFINCH], per_class=2)
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1000)).requires_grad_(False)
    network[2].weight.zero_()
    network[2].bias.zero_()[[0, 11]] = torch.tensor([100, math.log(199)])  # class 0 is not in ImageNet-A
    bench.run(models=network, datasets="imagenet-a", methods="natural", data_dir=tmp_path, results=tmp_path / "results")
    (path,) = (tmp_path / "results").rglob("*.parquet")
    rows = pd.read_parquet(path)
    assert rows.prediction.tolist() == rows.label.tolist() == [1, 1]
    assert rows.confidence.tolist() == pytest.approx([0.5, 0.5])  # 199 against 199 classes with logit 0
