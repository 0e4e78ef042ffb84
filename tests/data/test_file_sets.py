import pkgutil
import re
import shutil
import sys
import traceback
from functools import partial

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
    read_rows,
    save_image,
    write_classes,
)
from PIL import Image

from bench.data.base import Dataset, Preprocess
from bench.data.catalog import describe, open_dataset
from bench.data.corruption_spec import CorruptionSpec
from bench.data.generated import GeneratedImages
from bench.data.imagenet import LIST_NAME
from bench.utils.errors import BenchError

RESNET_INPUT = Preprocess(224, 0.875)


def test_partial_imagenet_keeps_its_labels(real_data):
    images = open_images("imagenet", real_data)
    classes = open_dataset("imagenet", real_data).metadata.classes
    assert (len(classes), classes[0], classes[1], classes[999]) == (1000, TENCH, GOLDFISH, TISSUE)
    assert len(images) == len(list(real_data.glob("imagenet/val/*/*")))
    assert [classes[label] for label in images.labels] == [name[:9] for name in images.files.names]
    assert (np.diff(images.labels) < 0).mean() > 0.4  # not sorted by class


@pytest.mark.parametrize("directory", ["ImageNet-C", "imagenet-c/weather"])
@pytest.mark.parametrize("preprocess", [RESNET_INPUT, Preprocess(384, 0.9, "bicubic")])
def test_imagenet_c_is_not_cropped_again(tmp_path, directory, preprocess):
    checkerboard = np.dstack([np.indices((224, 224)).sum(0) % 2 * 255] * 3).astype(np.uint8)
    path = save_image(
        tmp_path / directory / "fog/3" / TISSUE / "ILSVRC2012_val_00000001.JPEG", checkerboard, quality=100
    )
    images = open_images("imagenet-c", tmp_path, "fog", 3, preprocess=preprocess)
    assert np.array_equal(read_pixels(images)[0], Image.open(path))
    assert np.abs(read_pixels(images)[0].astype(int) - checkerboard).max() <= 1
    assert images.labels.tolist() == [999]


def test_imagenet_is_corrupted_at_224_and_clean_uses_the_model_size(tmp_path):
    save_image(tmp_path / "imagenet/val" / TENCH / "1.JPEG", make_noise(300, 400, 3))
    large_input = Preprocess(288, 1.0, "bicubic")
    assert read_pixels(open_images("imagenet", tmp_path, preprocess=large_input)).shape == (1, 288, 288, 3)
    noisy = open_images("imagenet", tmp_path, "shot_noise", 1, preprocess=large_input)
    cropped = open_images("imagenet", tmp_path, preprocess=RESNET_INPUT)
    expected = GeneratedImages(cropped, CorruptionSpec("shot_noise", 1, seed=0, constants="imagenet", jpeg=True))
    assert np.array_equal(read_pixels(noisy), read_pixels(expected))
    assert read_pixels(noisy).shape == (1, 224, 224, 3)


def test_unknown_imagenet_class_error_names_the_directory(tmp_path):
    write_classes(tmp_path / "imagenet/val", [TENCH, "goldfish"])
    with pytest.raises(BenchError, match="'goldfish'"):
        open_images("imagenet", tmp_path)


@pytest.mark.parametrize(("spec", "message"), [("imagenet", "image-net.org"), ("visda-c", "validation.tar")])
def test_manual_download_error_gives_instructions(tmp_path, spec, message):
    save_image(tmp_path / "imagenet/val/ILSVRC2012_val_00000001.JPEG", make_noise(8, 8, 3))  # not sorted into classes
    with pytest.raises(BenchError, match=message):
        open_images(spec, tmp_path)
    assert open_dataset(spec, tmp_path).source_test_images(AS_STORED, None) is None


@pytest.fixture
def list_path(tmp_path):
    for directory in ("ImageNet-C/fog/1", "imagenet/val"):
        write_classes(tmp_path / directory, [TENCH, GOLDFISH, TISSUE], name="{}.JPEG")
    return tmp_path / "ImageNet-C" / LIST_NAME


@pytest.mark.parametrize(
    "text", [f"{TISSUE}/2.JPEG\n{TENCH}/0.JPEG", f"\ufeff{TISSUE}\\2.JPEG \r\n\r\n{TENCH}/0.JPEG\r\n"]
)
def test_subset_follows_its_list_and_notes_a_nonstandard_list(tmp_path, list_path, text):
    list_path.write_bytes(text.encode())
    images = open_images("imagenet-c-5k", tmp_path, "fog", 1)
    assert images.labels.tolist() == open_images("imagenet-c-5k", tmp_path).labels.tolist() == [999, 0]
    assert np.array_equal(read_pixels(images)[0], Image.open(list_path.parent / "fog/1" / TISSUE / "2.JPEG"))
    assert "not RobustBench's" in open_dataset("imagenet-c-5k", tmp_path).metadata.note
    assert len(open_images("imagenet-c", tmp_path, "fog", 1)) == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"{TENCH}/0.JPEG\n{TENCH}/0.JPEG", "listed twice"),
        (f"{TENCH}/../../x.JPEG", "not of the form"),
        ("n00000000/0.JPEG", "not an ImageNet class"),
        (f"{TENCH}/7.JPEG", r"Cannot read .*7\.JPEG"),
        ("\n", "is empty"),
    ],
)
def test_invalid_subset_list_is_rejected(tmp_path, list_path, text, message):
    list_path.write_text(text)
    with pytest.raises(BenchError, match=message):
        open_images("imagenet-c-5k", tmp_path, "fog", 1).prepare()


def test_tiny_imagenet_is_labeled_by_sorted_wnid_in_both_layouts(real_data, tmp_path):
    root = real_data / "tiny-imagenet-200"
    dataset, images = open_dataset("tiny-imagenet", real_data), open_images("tiny-imagenet", real_data)
    classes = sorted((root / "wnids.txt").read_text().split())
    expected = dict(line.split()[:2] for line in (root / "val/val_annotations.txt").read_text().splitlines())
    assert {name: classes[label] for name, label in zip(images.files.names, images.labels, strict=True)} == expected
    train = dataset.train_images(AS_STORED)
    assert [classes[label] for label in train.labels] == [name[:9] for name in train.files.names]
    for name, wnid in expected.items():
        (tmp_path / root.name / "val" / wnid).mkdir(parents=True, exist_ok=True)
        shutil.copy(root / "val/images" / name, tmp_path / root.name / "val" / wnid)
    shutil.copy(root / "wnids.txt", tmp_path / root.name)
    assert open_images("tiny-imagenet", tmp_path).fingerprint == images.fingerprint


def test_tiny_imagenet_c_needs_the_complete_class_list(tmp_path):
    wnids = [f"n{number:08}" for number in range(201)]
    write_classes(tmp_path / "Tiny-ImageNet-C/fog/1", wnids[150:152], per_class=1)
    with pytest.raises(BenchError, match="cannot be known without wnids"):
        open_images("tiny-imagenet-c", tmp_path, "fog", 1)
    write_classes(tmp_path / "Tiny-ImageNet-C/snow/1", wnids[:200], per_class=1)
    write_classes(tmp_path / "Tiny-ImageNet-C/frost/1", wnids, per_class=1)
    assert sorted(open_images("tiny-imagenet-c", tmp_path, "fog", 1).labels) == [150, 151]
    with pytest.raises(BenchError, match="first release"):
        open_images("tiny-imagenet-c", tmp_path, "frost", 1)
    with pytest.raises(BenchError, match="no clean counterpart"):
        open_dataset("tiny-imagenet-c", tmp_path).expand_shifts(["clean"], None)


def test_visda_is_stretched_then_cropped(tmp_path):
    image = make_noise(90, 300, 3)
    save_image(tmp_path / "VisDA-C/validation/truck/1.png", image)
    (tmp_path / "VisDA-C/validation/image_list.txt").write_text("truck/1.png 11")
    write_classes(tmp_path / "VisDA-C/train", ["bus", "train"], per_class=1)
    images = open_images("visda-c", tmp_path, preprocess=Preprocess(224))
    expected = Image.fromarray(image).resize((256, 256), Image.Resampling.BILINEAR).crop((16, 16, 240, 240))
    assert read_rows(images) == [(0, 11, [np.asarray(expected).tolist()])]
    assert sorted(open_dataset("visda-c", tmp_path).train_images(AS_STORED).labels) == [2, 10]


def test_kather_pairs_the_four_tissues(tmp_path):
    write_classes(tmp_path / "NCT-CRC-HE-100K", ["ADI", "LYM", "MUC", "NORM", "STR", "TUM"], per_class=5, name="{}.tif")
    directories = ["01_TUMOR", "02_STROMA", "03_COMPLEX", "04_LYMPHO", "06_MUCOSA"]
    write_classes(
        tmp_path / "Kather_texture_2016_image_tiles_5000", directories, name="1A_CRC-Prim-HE-0{}_2.tif_Row_1.tif"
    )
    dataset, test = open_dataset("kather", tmp_path), open_images("kather", tmp_path)
    train, held_out = dataset.train_images(AS_STORED), dataset.source_test_images(AS_STORED, 100)

    def map_directories_to_labels(images):
        return {name.split("/")[0]: label for name, label in zip(images.files.names, images.labels, strict=True)}

    assert map_directories_to_labels(train) == {"TUM": 0, "STR": 1, "LYM": 2, "NORM": 3}
    assert map_directories_to_labels(test) == {"01_TUMOR": 0, "02_STROMA": 1, "04_LYMPHO": 2, "06_MUCOSA": 3}
    assert (len(train), len(held_out)) == (14, 3)
    assert not set(train.files.names) & set(held_out.files.names)
    assert read_pixels(train).shape[1:] == read_pixels(test).shape[1:] == (150, 150, 3)
    assert len(open_images("kather-slides:2", tmp_path)) == 4


def test_kather_source_and_target_share_no_slide(real_data):
    def get_slides(images):
        return {int(re.search(r"(slide|HE-)(\d+)", name)[2]) for name in images.files.names}

    assert get_slides(open_images("kather-slides", real_data)) == {6, 7, 8, 9, 10}
    assert get_slides(open_dataset("kather-slides", real_data).train_images(AS_STORED)) == {1, 2, 3, 4, 5}
    assert get_slides(open_images("kather-slides:9+1", real_data)) == {1, 9}
    for invalid_target in ("", "11", "a", "1+2+3+4+5+6+7+8+9+10"):
        with pytest.raises(BenchError, match="target slides"):
            open_dataset(f"kather-slides:{invalid_target}", real_data)


@pytest.mark.parametrize("name", [name for name, _ in describe() if ":" not in name])
def test_opening_a_named_dataset_accesses_no_files(tmp_path, monkeypatch, name):
    open_named_dataset = partial(open_dataset, name, tmp_path)  # the input recorder would look up `name` as a path

    def record_calls(function):
        def record_call(*args, **kwargs):
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            if not any(module.startswith("coverage.") for module in modules):  # it resolves the path of each new file
                accesses.append(args)
            return function(*args, **kwargs)

        return record_call

    accesses, function_names = [], ("os.stat", "os.scandir", "io.open", "os.path.isdir", "os.path.exists")
    wrappers = {function_name: record_calls(pkgutil.resolve_name(function_name)) for function_name in function_names}
    with monkeypatch.context() as patch:
        for function_name, wrapper in wrappers.items():
            patch.setattr(function_name, wrapper)
        dataset = open_named_dataset()
    assert isinstance(dataset, Dataset) and accesses == []
