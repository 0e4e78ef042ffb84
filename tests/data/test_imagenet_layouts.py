"""ImageNet's validation set as Kaggle, TensorFlow, Caffe and the devkit distribute it."""

import numpy as np
import pytest
from data.samples import (
    AS_STORED,
    GOLDFISH,
    TENCH,
    TISSUE,
    make_noise,
    open_images,
    read_pixels,
    save_image,
    write_classes,
)
from PIL import Image
from scipy.io import savemat
from torchvision import transforms

from bench.data.catalog import open_dataset
from bench.data.imagenet import LIST_NAME
from bench.utils.errors import BenchError, MissingSourceData

CLASSES = [TISSUE, TENCH, GOLDFISH, TENCH]
STEMS = [f"ILSVRC2012_val_{number:08}" for number in range(1, 5)]
KAGGLE_LABELS = "ImageId,PredictionString\r\n" + "".join(
    f"{stem},{wnid} 0 0 9 9 {wnid} 1 1 5 5 \r\n" for stem, wnid in zip(STEMS[::-1], CLASSES[::-1], strict=True)
)
CAFFE_LABELS = "".join(f"{stem}.JPEG {label}\n" for stem, label in zip(STEMS, [999, 0, 1, 0], strict=True))
DEVKIT_DIRECTORY = "imagenet/ILSVRC2012_devkit_t12/data"


def write_images(directory, is_flat=True):
    for index, (stem, wnid) in enumerate(zip(STEMS, CLASSES, strict=True)):
        save_image(directory / ("" if is_flat else wnid) / f"{stem}.JPEG", make_noise(8, 8, 3, seed=index))


@pytest.mark.parametrize(
    ("image_directory", "label_name", "text"),
    [
        ("imagenet/ILSVRC/Data/CLS-LOC/val", "imagenet/LOC_val_solution.csv", KAGGLE_LABELS),
        ("ILSVRC/Data/CLS-LOC/val", "LOC_val_solution.csv", KAGGLE_LABELS),
        ("imagenet/val", "imagenet/val.txt", CAFFE_LABELS),
        ("imagenet/images/val", "imagenet/val.txt", CAFFE_LABELS),
        ("imagenet/val", "imagenet/val/val_map.txt", CAFFE_LABELS),
        ("ILSVRC2012/ILSVRC2012_img_val", "ILSVRC2012/imagenet_2012_validation_synset_labels.txt", "\n".join(CLASSES)),
        ("imagenet/val", f"{DEVKIT_DIRECTORY}/ILSVRC2012_validation_ground_truth.txt", "1\n3\n2\n3\n"),
    ],
)
def test_flat_directory_equals_class_directories(tmp_path, image_directory, label_name, text):
    write_images(tmp_path / "sorted/imagenet/val", is_flat=False)
    write_images(tmp_path / image_directory)
    label_path = tmp_path / label_name
    label_path.parent.mkdir(parents=True, exist_ok=True)
    label_path.write_bytes(text.encode())
    synsets = np.array([(1, TISSUE), (2, GOLDFISH), (3, TENCH)], [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(label_path.with_name("meta.mat"), {"synsets": synsets})
    images = open_images("imagenet", tmp_path)
    assert images.labels[images.samples.argsort()].tolist() == [0, 0, 1, 999]
    assert images.fingerprint == open_images("imagenet", tmp_path / "sorted").fingerprint


def test_flat_directory_without_usable_labels_is_rejected(tmp_path):
    write_images(tmp_path / "imagenet/val")
    (tmp_path / "imagenet/ILSVRC2012_validation_ground_truth.txt").write_text("1\n3\n2\n3\n")
    with pytest.raises(BenchError, match=r"defined by .*meta\.mat"):
        open_images("imagenet", tmp_path)
    (tmp_path / "imagenet/val.txt").write_text(CAFFE_LABELS.replace("999", "1000"))
    with pytest.raises(BenchError, match=f"assigns no ImageNet class to .*{STEMS[0]}"):
        open_images("imagenet", tmp_path)


def test_robustbench_list_finds_its_clean_images_in_a_flat_directory(tmp_path):
    write_images(tmp_path / "imagenet/val")
    (tmp_path / LIST_NAME).write_text(f"{TISSUE}/{STEMS[0]}.JPEG")
    images = open_images("imagenet-c-5k", tmp_path)
    assert images.labels.tolist() == [999] and images.read(np.array([0])).shape == (1, 224, 224, 3)


@pytest.mark.parametrize("name", ["imagenet-c", "imagenet-c-5k"])
def test_validation_images_are_source_images_only_on_request(tmp_path, name):
    write_classes(tmp_path / "imagenet/val", [TENCH, GOLDFISH])
    with pytest.raises(MissingSourceData, match=f"{name}:source=val"):
        open_dataset(name, tmp_path).source_images(AS_STORED, 2)
    dataset = open_dataset(f"{name}:source=val", tmp_path)
    images = dataset.source_images(AS_STORED, 2)
    assert len(images) == 2 and not set(images.samples) & set(open_images("imagenet", tmp_path, limit=4).samples)
    assert dataset.metadata.name == f"{name}:source=val" and "clean validation images" in dataset.metadata.note
    with pytest.raises(BenchError, match="Choose from: source=val"):
        open_dataset(f"{name}:source=test", tmp_path)


@pytest.mark.parametrize("name", ["imagenet-c", "imagenet-c-5k"])
def test_second_resize_equals_robustbenchs_preprocessing(tmp_path, name):
    path = save_image(tmp_path / "ImageNet-C/fog/5" / TENCH / "1.JPEG", make_noise(224, 224, 3))
    (tmp_path / LIST_NAME).write_text(f"{TENCH}/1.JPEG")
    images = open_images(f"{name}:resize=256:source=val", tmp_path, "fog", 5)
    expected = transforms.CenterCrop(224)(transforms.Resize(256)(Image.open(path)))
    assert np.array_equal(read_pixels(images)[0], expected)
    assert images.fingerprint != open_images(name, tmp_path, "fog", 5).fingerprint
