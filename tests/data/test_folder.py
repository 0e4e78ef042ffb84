import os
import shutil
import unicodedata

import numpy as np
import pytest
from data.samples import AS_STORED, make_noise, open_images, read_pixels, read_rows, save_image, write_classes

from bench.data import decode, image_files
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset
from bench.utils.errors import BenchError


def load_metadata(path):
    return open_dataset(f"folder:{path}", None).metadata


def test_irregular_layout_gives_the_same_rows_as_a_plain_layout(tmp_path):
    plain = write_classes(tmp_path / "plain", ["ez", "fig", "été"], per_class=4)
    save_image(plain / "fig/4.png", make_noise(5, 11, 3))
    root = shutil.copytree(plain, tmp_path / "irregular/wrapper/again")
    (root / "été").rename(root / unicodedata.normalize("NFD", "été"))
    for unrelated_name in (".DS_Store", "ez/._0.png", "ez/Thumbs.db", "fig/notes.txt", "README.md", "docs/a.txt"):
        (root / unrelated_name).parent.mkdir(exist_ok=True)
        (root / unrelated_name).write_text("P1 is no image")
    for hidden in (root / ".ipynb_checkpoints", root / "ez/.thumbs", tmp_path / "irregular/__MACOSX/ez"):
        save_image(hidden / "0.png", make_noise(8, 8, 3))
    (root / "ez/0.png").rename(root / "ez/0.PNG")
    (root / "ez/1.png").rename(root / "ez/1")
    (root / "ez/z/y").mkdir(parents=True)
    (root / "ez/2.png").rename(root / "ez/z/y/2.png")
    (root / "fig").rename(tmp_path / "elsewhere")
    (root / "fig").symlink_to(tmp_path / "elsewhere")
    (root / "ez/3.png").unlink()
    (root / "ez/3.png").symlink_to(plain / "ez/3.png")
    (root / "ez/loop").symlink_to(root)
    (root / "ez/z/loop").symlink_to(root / "ez")
    expected = read_rows(open_images(f"folder:{plain}"))
    assert len(expected) == 13
    assert read_rows(open_images(f"folder:{tmp_path / 'irregular'}")) == expected
    assert load_metadata(tmp_path / "irregular").classes == ("ez", "fig", "été")
    assert load_metadata(tmp_path / "irregular").identity == load_metadata(plain).identity


def test_samples_and_labels_match_torchvision(real_data):
    from torchvision.datasets import ImageFolder

    expected, actual = ImageFolder(real_data / "pacs/photo"), open_images(f"folder:{real_data / 'pacs/photo'}")
    assert len(actual) == len(expected)
    for image, label, sample in zip(read_pixels(actual), actual.labels, actual.samples, strict=True):
        assert np.array_equal(image, expected[sample][0]) and label == expected.targets[sample]
    assert len(set(actual.labels[:35])) == 7


def test_mixed_sizes_are_kept_unless_the_model_declares_a_size(tmp_path):
    save_image(write_classes(tmp_path) / "cat/wide.png", make_noise(5, 11, 3))
    assert sorted(open_images(f"folder:{tmp_path}").sizes().tolist()) == [[5, 11]] + [[8, 8]] * 6
    assert read_pixels(open_images(f"folder:{tmp_path}", preprocess=Preprocess(4))).shape == (7, 4, 4, 3)
    assert load_metadata(tmp_path).side is None
    noisy = open_images(f"folder:{tmp_path}", None, "shot_noise", 1)
    assert sorted(np.shape(row[2]) for row in read_rows(noisy))[0] == (1, 5, 11, 3)


def test_all_unreadable_images_are_reported_before_any_is_read(tmp_path):
    write_classes(tmp_path, per_class=200)
    jpeg_bytes = save_image(tmp_path / "cat/truncated.jpg", make_noise(64, 64, 3)).read_bytes()
    invalid_files = {
        "cat/truncated.jpg": jpeg_bytes[:-500],
        "dog/empty.png": b"",
        "dog/page.jpg": b"<html>",
        "dog/phone.HEIC": b"x",
    }
    for name, content in invalid_files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BenchError) as error:
        open_images(f"folder:{tmp_path}").fingerprint  # noqa: B018
    assert all(name in str(error.value) for name in invalid_files)


def test_file_change_during_a_run_is_detected(tmp_path):
    images = open_images(f"folder:{write_classes(tmp_path)}")
    images.prepare()
    save_image(tmp_path / "cat/0.png", make_noise(8, 8, 3, seed=9))
    with pytest.raises(BenchError, match="changed during the run"):
        images.prepare()
    (tmp_path / "cat/0.png").write_text("")
    with pytest.raises(BenchError, match=r"0\.png"):
        read_pixels(images)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda root: save_image(root / "loose.png", make_noise(8, 8, 3)),
            "outside any class directory, such as loose.png",
        ),
        (lambda root: (root / "bird").symlink_to(root / "gone"), "Cannot read .*bird"),
        (lambda root: [path.unlink() for path in root.glob("*/*")], "no labeled images"),
        (shutil.rmtree, "There is no directory"),
    ],
)
def test_directory_that_cannot_be_labeled_is_rejected(tmp_path, damage, message):
    damage(write_classes(tmp_path / "set"))
    with pytest.raises(BenchError, match=message):
        load_metadata(tmp_path / "set")


def test_suspicious_layouts_print_warnings(tmp_path, capsys):
    (write_classes(tmp_path / "a", ["10", "2"]) / "1").mkdir()
    assert load_metadata(tmp_path / "a").classes == ("1", "2", "10")
    for domain in ("photo", "sketch"):
        write_classes(tmp_path / "b" / domain)
    load_metadata(tmp_path / "b")
    stderr = capsys.readouterr().err
    assert "Empty directories" in stderr and "If they are domains" in stderr


def test_digits_are_not_flipped(tmp_path):
    assert not load_metadata(write_classes(tmp_path / "digits", "012")).flips
    assert load_metadata(write_classes(tmp_path / "pets")).flips


def test_shared_training_images_are_not_reported_as_held_out(tmp_path):
    original, copy, other = (
        write_classes(tmp_path / "one"),
        write_classes(tmp_path / "copy"),
        write_classes(tmp_path / "other", seed=1),
    )
    for spec in (original, f"{original}::{original}", f"{original}::{copy}"):
        assert not load_metadata(spec).held_out and "The test images are also" in load_metadata(spec).note
    assert open_dataset(f"folder:{original}", None).source_test_images(AS_STORED, None) is None
    assert load_metadata(f"{original}::{other}").held_out
    shutil.copy(original / "cat/0.png", other / "cat/leak.png")
    assert (
        not load_metadata(f"{original}::{other}").held_out
        and "1 of the 7" in load_metadata(f"{original}::{other}").note
    )


@pytest.mark.parametrize("split", ["test", "Val", "valid/valid"])
def test_splits_are_detected_and_a_missing_class_shifts_no_label(tmp_path, split):
    write_classes(tmp_path / "train", ["ant", "cat", "dog"], per_class=4)
    write_classes(tmp_path / split, ["cat", "dog"], seed=1)
    save_image(tmp_path / "testing/unlabeled.png", make_noise(8, 8, 3))
    dataset = open_dataset(f"folder:{tmp_path}", None)
    assert sorted(open_images(f"folder:{tmp_path}").labels) == [1, 1, 1, 2, 2, 2]
    assert (len(dataset.train_images(AS_STORED)), len(dataset.source_test_images(AS_STORED, 100))) == (12, 6)
    assert dataset.metadata.held_out and split.split("/")[0] in dataset.metadata.note


def test_classes_and_splits_are_not_confused(tmp_path):
    assert load_metadata(write_classes(tmp_path / "a", ["bus", "train"])).classes == ("bus", "train")
    assert load_metadata(write_classes(tmp_path / "b", ["invalid/may", "valid/june"])).classes == ("invalid", "valid")
    with pytest.raises(BenchError, match="have no labels"):
        load_metadata(write_classes(tmp_path / "c", ["train", "test"]))


def test_pair_trains_on_the_source_and_tests_on_the_target(real_data, tmp_path):
    photo, sketch = real_data / "pacs/photo", real_data / "pacs/sketch"
    pair = open_dataset(f"folder:{photo}::{sketch}", None)
    assert (pair.metadata.name, pair.metadata.side, pair.metadata.source) == (
        "photo-to-sketch",
        160,
        load_metadata(photo).source,
    )
    assert pair.train_images(AS_STORED).fingerprint == open_images(f"folder:{photo}").fingerprint
    assert open_images(f"folder:{photo}::{sketch}").fingerprint == open_images(f"folder:{sketch}").fingerprint
    with pytest.raises(BenchError, match="'cat'"):
        load_metadata(f"{photo}::{write_classes(tmp_path)}")


def test_keys_depend_on_content_and_not_on_paths_or_times(tmp_path, immediate_digest_cache):
    def get_keys(root):
        return open_images(f"folder:{root}").fingerprint, load_metadata(root).source, load_metadata(root).identity

    root = write_classes(tmp_path / "one", name="{}.bmp")
    before = get_keys(root)
    copy = shutil.copytree(root, tmp_path / "two")
    os.utime(copy / "cat/0.bmp", (1, 1))
    assert get_keys(copy) == before
    content = bytearray((copy / "cat/0.bmp").read_bytes())
    content[-1] ^= 1
    (copy / "cat/0.bmp").write_bytes(content)
    os.utime(copy / "cat/0.bmp", (1, 1))  # same size, same time
    assert not set(get_keys(copy)) & set(before)
    (root / "cat/2.bmp").rename(root / "dog/-.bmp")  # the same bytes in the same order, with another label
    assert not set(get_keys(root)) & set(before)


def test_fingerprint_depends_on_decoding(tmp_path, monkeypatch):
    spec = f"folder:{write_classes(tmp_path)}"
    fingerprints = {open_images(spec).fingerprint, open_images(spec, preprocess=Preprocess(4)).fingerprint}
    monkeypatch.setattr(decode, "resize_and_crop", lambda image, *_: image)
    assert len({*fingerprints, open_images(spec).fingerprint}) == 3


def test_repeated_command_opens_no_image(tmp_path, immediate_digest_cache, monkeypatch):
    spec, scan_calls = f"folder:{write_classes(tmp_path)}", []
    map_files = image_files.map_files
    monkeypatch.setattr(image_files, "map_files", lambda *arguments: scan_calls.append(1) or map_files(*arguments))
    monkeypatch.setattr(image_files, "hash_code", lambda _: "constant")
    expected = open_images(spec).fingerprint
    assert scan_calls
    scan_calls.clear()
    assert open_images(spec).fingerprint == expected
    assert not scan_calls
