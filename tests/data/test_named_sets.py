"""The fine-grained datasets, DomainNet-126, Office-Home and CIFAR-10.1."""

import json

import numpy as np
import pytest
from data.samples import AS_STORED, make_noise, open_images, read_pixels, save_image, write_classes

from bench.data.catalog import open_dataset
from bench.data.download import DownloadRequired, forbid_downloads
from bench.models.clip.class_names import get_prompt_names
from bench.schema.constants import DATASET_FAMILIES
from bench.utils.errors import BenchError, MissingData, MissingSourceData


def get_labels(images):
    return dict(zip(images.files.names, images.labels.tolist(), strict=True))


def write_images(root, names):
    for name in names:
        save_image(root / name, make_noise(8, 12, 3))


def write_split_file(root, prefix="", name="split_zhou_Name.json"):
    """Write three classes whose labels and names follow neither the paths nor the order of the rows."""
    classes = [(2, "Sea or Lake"), (0, "pink primrose"), (1, "apple_pie")]
    splits = {
        split: [[f"{prefix}{split}{index}.jpg", *row] for index, row in enumerate(classes)]
        for split in ("train", "val", "test")
    }
    root.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(json.dumps(splits))
    return root / name


@pytest.mark.parametrize(
    ("name", "root", "image_directory", "prefix"),
    [
        ("caltech101", "caltech-101", "101_ObjectCategories", "Faces/"),
        ("stanford-cars", "stanford_cars", "", "cars_test/"),
        ("dtd", "dtd", "images", "banded/"),
        ("dtd", "dtd", "dtd/images", "banded/"),
        ("eurosat", "eurosat", "2750", "SeaLake/"),
        ("flowers102", "oxford_flowers", "jpg", ""),
        ("flowers102", "flowers-102", "jpg", ""),
        ("food101", "food-101", "images", "apple_pie/"),
        ("oxford-pets", "oxford_pets", "images", ""),
        ("oxford-pets", "oxford-iiit-pet", "images", ""),
        ("sun397", "sun397", "SUN397", "a/abbey/"),
        ("sun397", "SUN397", "", "a/abbey/"),
        ("ucf101", "ucf101", "UCF-101-midframes", "Archery/"),
    ],
)
def test_split_file_gives_labels_and_names_of_a_partial_copy(tmp_path, capsys, name, root, image_directory, prefix):
    write_split_file(tmp_path / root, prefix)
    write_images(tmp_path / root / image_directory / prefix, ["test0.jpg", "test2.jpg", "train1.jpg", "val0.jpg"])
    dataset, images = open_dataset(name, tmp_path), open_images(name, tmp_path)
    assert dataset.metadata.classes == ("pink primrose", "apple_pie", "Sea or Lake")
    assert dataset.metadata.family in DATASET_FAMILIES
    assert get_labels(images) == {f"{prefix}test0.jpg": 2, f"{prefix}test2.jpg": 1}
    assert "Only 2 of the 3 listed images exist" in capsys.readouterr().err
    assert read_pixels(images).shape == (2, 224, 224, 3)
    assert get_labels(dataset.source_images(AS_STORED, None)) == {f"{prefix}train1.jpg": 0}


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"test": []}', '{"train": [], "test": []}', '{"train": [], "test": [["a.jpg", 1, "a"]]}']
)
def test_damaged_split_file_is_named(tmp_path, content):
    write_split_file(tmp_path / "dtd").write_text(content)
    with pytest.raises(BenchError, match=r"split_zhou_Name\.json is damaged"):
        open_images("dtd", tmp_path)


@pytest.mark.parametrize("directory", ["fgvc_aircraft", "fgvc-aircraft-2013b/data"])
def test_aircraft_variants_keep_their_spaces_and_slashes(tmp_path, directory):
    root = tmp_path / directory
    write_images(root / "images", ["0012345.jpg", "0000002.jpg"])
    (root / "variants.txt").write_text("707-320\nF/A-18\nEmbraer Legacy 600\n")
    (root / "images_variant_train.txt").write_text("0000003 707-320\n")
    (root / "images_variant_test.txt").write_text("0012345 Embraer Legacy 600\n0000002 F/A-18\n")
    assert open_dataset("fgvc-aircraft", tmp_path).metadata.classes == ("707-320", "F/A-18", "Embraer Legacy 600")
    assert get_labels(open_images("fgvc-aircraft", tmp_path)) == {"0012345.jpg": 2, "0000002.jpg": 1}
    with pytest.raises(MissingSourceData):
        open_dataset("fgvc-aircraft", tmp_path).source_images(AS_STORED, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [("stanford-cars", "cars_test/00001.jpg"), ("ucf101", "midframes.zip"), ("office-home", "hemanthdv.org")],
)
def test_manual_download_error_gives_the_steps(tmp_path, name, message):
    for directory in ("stanford_cars", "ucf101"):
        write_split_file(tmp_path / directory)
    with pytest.raises(MissingData, match=message):
        open_images(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("imagenet-r", ["imagenet-r.tar"]),
        ("sun397", ["split_zhou_sun397.json", "SUN397.tar.gz"]),
        ("domainnet-126:sketch", ["sketch_list.txt", "sketch.zip"]),
        ("cifar10.1", ["cifar10.1_v6_data.npy", "cifar10.1_v6_labels.npy"]),
    ],
)
def test_dry_run_lists_every_file(tmp_path, name, expected):
    with forbid_downloads(), pytest.raises(DownloadRequired) as error:
        open_images(name, tmp_path)
    assert [download.archive.name for download in error.value.downloads] == expected
    assert not list(tmp_path.iterdir())


def test_domainnet_reads_only_the_listed_images(tmp_path):
    root = tmp_path / "DomainNet-126"
    expected = {"sketch/zebra/1.jpg": 125, "sketch/The_Eiffel_Tower/2.jpg": 115}
    write_images(root, [*expected, "sketch/zebra/unlisted.jpg", "sketch/airplane/1.jpg", "painting/bird/1.jpg"])
    (root / "sketch_list.txt").write_bytes(b"sketch/zebra/1.jpg 125\r\nsketch/The_Eiffel_Tower/2.jpg 115")
    (root / "painting_list.txt").write_text("painting/bird/1.jpg 11\n")
    assert get_labels(open_images("domainnet-126:sketch", tmp_path)) == expected
    dataset = open_dataset("domainnet-126:painting::sketch", tmp_path)
    assert (len(dataset.metadata.classes), dataset.metadata.source) == (126, "domainnet-126-painting")
    assert get_labels(dataset.source_images(AS_STORED, None)) == {"painting/bird/1.jpg": 11}
    (root / "sketch_list.txt").write_text("sketch/zebra/1.jpg 344\n")  # its label among DomainNet's 345 classes
    with pytest.raises(BenchError, match=r"'sketch/zebra/1\.jpg 344' is not"):
        open_images("domainnet-126:sketch", tmp_path)


@pytest.mark.parametrize(
    "directory",
    [
        "OfficeHomeDataset_10072016/Real World",
        "office-home/Real_World",
        "OfficeHome/OfficeHomeDataset_10072016/RealWorld",
    ],
)
def test_office_home_labels_ignore_case(tmp_path, directory):
    write_classes(tmp_path / directory, ["Table", "TV"], per_class=1)
    assert get_labels(open_images("office-home:art::real-world", tmp_path)) == {"Table/0.png": 58, "TV/0.png": 63}
    dataset = open_dataset("office-home:real-world", tmp_path)
    assert (len(dataset.metadata.classes), dataset.metadata.held_out) == (65, False)
    with pytest.raises(MissingSourceData, match="are its test images"):
        dataset.source_images(AS_STORED, None)


@pytest.mark.parametrize("spec", ["office-home:", "office-home:sketch", "office-home:::art", "domainnet-126:art::real"])
def test_unknown_domain_is_an_error(tmp_path, spec):
    with pytest.raises(BenchError, match="domain of"):
        open_dataset(spec, tmp_path)


@pytest.mark.parametrize("directory", ["", "CIFAR-10.1"])
def test_cifar10_1_is_shuffled_and_its_source_is_cifar10(tmp_path, directory):
    pixels, labels, root = (
        make_noise(100, 32, 32, 3),
        np.repeat(np.arange(10, dtype=np.int32), 10),
        tmp_path / directory,
    )
    root.mkdir(exist_ok=True)
    np.save(root / "cifar10.1_v6_data.npy", pixels)
    np.save(root / "cifar10.1_v6_labels.npy", labels)
    images, dataset = open_images("cifar10.1", tmp_path, limit=10), open_dataset("cifar10.1", tmp_path)
    assert len(set(images.labels)) > 4
    assert np.array_equal(images.labels, labels[images.samples])
    assert np.array_equal(read_pixels(images), pixels[images.samples])
    assert dataset.metadata.source == "cifar10"
    # A model's declared accuracy refers to CIFAR-10's test images, on which it scores several points higher.
    (tmp_path / "cifar-10-batches-bin").mkdir()
    (tmp_path / "cifar-10-batches-bin/test_batch.bin").write_bytes(bytes([7]) * 3073)
    assert dataset.source_test_images(AS_STORED, None).labels.tolist() == [7]


def test_names_file_gives_readable_names_to_the_classes_of_a_folder(tmp_path):
    root, path = write_classes(tmp_path / "images", ["2", "10", "type b"], per_class=1), tmp_path / "names.txt"
    path.write_text("type b\tsea lion\n\n2 tabby cat\r\n10  dog\n11 unused\n")
    metadata = open_dataset(f"folder:{root}:names={path}", None).metadata
    assert dict(zip(metadata.classes, metadata.class_names, strict=True)) == {
        "2": "tabby cat",
        "10": "dog",
        "type b": "sea lion",
    }
    for content, message in ("2 cat\n10\n", "no name for 2 of the 3 classes, such as '10'"), ("2 a\n2 b", "two lines"):
        path.write_text(content)
        with pytest.raises(BenchError, match=message):
            open_dataset(f"folder:{root}:names={path}", None)


@pytest.mark.parametrize(
    ("name", "index", "expected"),
    [
        ("imagenet-a", 199, "acorn"),
        ("imagenet-r", 0, "goldfish"),
        ("imagenet-v2", 2, "great white shark"),
        ("domainnet-126", 115, "The Eiffel Tower"),
        ("office-home", 0, "Alarm Clock"),
        ("cifar100-c", 1, "aquarium fish"),
        ("cifar10.1", 0, "airplane"),
        ("mnist", 7, "7"),
    ],
)
def test_prompts_get_readable_names(tmp_path, name, index, expected):
    assert get_prompt_names(open_dataset(name, tmp_path).metadata.classes)[index] == expected


def test_numbered_classes_are_rejected_for_prompts():
    with pytest.raises(BenchError, match=r"such as '17'.*:names=FILE"):
        get_prompt_names(["3", "17"])
