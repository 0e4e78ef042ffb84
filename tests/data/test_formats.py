"""The formats of `folder:`: numeric directories, 16-bit files, lists and Parquet files."""

import json
import struct
import unicodedata
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.samples import AS_STORED, make_noise, open_images, read_rows, save_image, write_classes

from bench.data.catalog import open_dataset
from bench.planning.spec_paths import normalize_dataset_spec
from bench.utils.errors import BenchError, MissingSourceData


def open_folder(path):
    return open_dataset(f"folder:{path}", None)


def read_folder(path, **options):
    return read_rows(open_images(f"folder:{path}", **options))


def test_numeric_directories_are_sorted_as_numbers(tmp_path):
    write_classes(tmp_path / "unpadded", [str(label) for label in range(12)], per_class=1)
    write_classes(tmp_path / "padded", [f"{label:02}" for label in range(12)], per_class=1)
    assert read_folder(tmp_path / "unpadded") == read_folder(tmp_path / "padded")


def test_options_are_not_part_of_the_normalized_path(tmp_path):
    spec = f"folder:{tmp_path}/a::{tmp_path}/b:bits=12:label=x/y"
    assert normalize_dataset_spec(spec, None, tmp_path / "results") == "folder:a::b:bits=12:label=x/y"


def write_color_png(path, values):
    """Write a 16-bit RGB file, which Pillow cannot do."""
    header = struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    chunks = [b"IHDR" + header, b"IDAT" + data, b"IEND"]
    path.parent.mkdir(parents=True, exist_ok=True)
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def write_color_tiff(path, values, **options):
    import tifffile

    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, photometric="rgb", **options)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize(
    ("suffix", "shape", "write"),
    [
        ("png", (6, 9), save_image),
        ("tif", (6, 9), save_image),
        ("png", (6, 9, 3), write_color_png),
        ("tif", (6, 9, 3), write_color_tiff),
        ("tif", (6, 9, 3), lambda path, values: write_color_tiff(path, values, compression="zlib", byteorder=">")),
    ],
)
def test_bit_depth_is_decided_once_per_dataset(tmp_path, bits, suffix, shape, write):
    for index, divisor in enumerate([1, 1, 32]):  # the dark image must stay dark, under any limit
        pixels = make_noise(*shape, seed=index) // divisor
        save_image(tmp_path / f"reference/class{index}/0.png", pixels)
        write(tmp_path / f"sensor/class{index}/0.{suffix}", pixels.astype(np.uint16) << (bits - 8))
    for limit in None, 1:
        assert read_folder(tmp_path / "sensor", limit=limit) == read_folder(tmp_path / "reference", limit=limit)


def test_ambiguous_bit_depth_must_be_stated(tmp_path):
    for index, value in enumerate([4000, 4000, 65535]):
        save_image(tmp_path / f"class{index}/0.png", np.full((1, 1), value, np.uint16))
    with pytest.raises(BenchError, match=r"bit depth is ambiguous.*65,535.*class2.*:bits=N"):
        open_folder(tmp_path)
    for bits, expected in (12, [250, 250, 255]), (16, [15, 15, 255]):
        assert [pixels[0][0][0][0] for _, _, pixels in sorted(read_folder(f"{tmp_path}:bits={bits}"))] == expected
    assert len({open_images(f"folder:{tmp_path}:bits={bits}").fingerprint for bits in (12, 16)}) == 2
    for option, message in ("bits=10", "cannot represent"), ("bits=7", "not a bit depth"), ("bit=12", "'bits'"):
        with pytest.raises(BenchError, match=message):
            open_folder(f"{tmp_path}:{option}")


def test_source_and_target_with_different_bit_depths_are_rejected(tmp_path):
    for domain, value in ("source", 60000), ("target", 4000):
        save_image(tmp_path / f"{domain}/cat/0.png", np.full((1, 1), value, np.uint16))
    with pytest.raises(BenchError, match=r"ambiguous.*target"):
        open_folder(f"{tmp_path}/source::{tmp_path}/target")


@pytest.fixture
def pet_directory(tmp_path):
    return write_classes(tmp_path / "my pets", ["cat", "été"], per_class=1)


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nmy pets/cat/0.png,cat\nmy pets/été/0.png,été\n",
        "my pets/été/0.png été\nmy pets/cat/0.png   cat",
        "my pets/cat/0.png\t0\nmy pets/été/0.png\t1\n",
        "my pets/cat/0.png,2.0\nmy pets/été/0.png,10.0\n",
        "\ufeffMy pets;;\r\n\r\nClass Name;Datei;\r\ncat;my pets\\cat\\0.png;\r\n;;\r\nété;.\\my pets\\été\\0.png;\r\n",
        '# exported\n,file,Label,width\n0,"{root}/my pets/cat/0.png", "cat, tabby",8\n1,my pets/été/0.png,été,8\n',
    ],
)
def test_list_gives_the_same_rows_as_class_directories(tmp_path, pet_directory, text):
    (tmp_path / "list.csv").write_bytes(text.format(root=tmp_path).encode())
    assert read_folder(tmp_path / "list.csv") == read_folder(pet_directory)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "lists no images"),
        ("CAT\n", "no label column"),
        ("CAT,cat\nlost.png,dog", "line 2: there is no file 'lost.png'"),
        ("CAT,cat\nCAT,dog", "line 2: .* already listed on line 1"),
        ("CAT,cat\nOTHER,", "line 2: .* no class"),
        ("CAT,0\nOTHER,-1", "line 2: .* no class"),
        ("CAT,cat\nOTHER,Cat", "line 2: .* two spellings"),
        ("CAT,cat\nOTHER,cat.", "line 2: .* two spellings"),
        ("path,width\nCAT,32", ":label=COLUMN"),
        ("path,label\nCAT,cat, tabby", "line 2 has 3 fields"),
        ("path,species,breed\nCAT,cat,tabby", ":label=COLUMN"),
        ("CAT 0 0\nOTHER 1 0", ":label=COLUMN"),
    ],
)
def test_invalid_list_is_rejected(tmp_path, pet_directory, text, message):
    text = text.replace("CAT", "my pets/cat/0.png").replace("OTHER", "my pets/été/0.png")
    (tmp_path / "list.csv").write_text(text, "utf-8")
    with pytest.raises(BenchError, match=message):
        open_folder(tmp_path / "list.csv")


def test_lists_can_name_their_label_column_and_form_a_pair(tmp_path, pet_directory):
    write_classes(tmp_path, ["dog"], seed=1)
    rows = "path,species,breed\nmy pets/cat/0.png,cat,tabby\nmy pets/été/0.png,dog,été\n"
    (tmp_path / "train.csv").write_text(rows, "utf-8")
    (tmp_path / "test.csv").write_text(unicodedata.normalize("NFD", "path,breed\ndog/0.png,été\n"), "utf-8")
    spec = f"{tmp_path}/train.csv::{tmp_path}/test.csv:label=breed"
    dataset = open_folder(spec)
    assert (dataset.metadata.name, dataset.metadata.classes) == ("train-to-test", ("tabby", "été"))
    assert [label for _, label, _ in read_folder(spec)] == [1]
    assert len(dataset.source_images(AS_STORED, None)) == 2


def write_parquet(path, image_paths, labels, names=None, column="label"):
    images = [{"bytes": image_path.read_bytes(), "path": image_path.name} for image_path in image_paths]
    features = {"img": {"_type": "Image"}, column: {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"img": images, column: labels}, metadata=metadata), path)
    return path


@pytest.mark.parametrize("labels", [[0, 0, 0, 1, 1, 1], ["cat"] * 3 + ["dog"] * 3])
def test_parquet_shards_give_the_same_rows_as_class_directories(tmp_path, labels):
    paths = sorted(write_classes(tmp_path / "plain").glob("*/*"))
    for shard, rows in enumerate([slice(4), slice(4, None)]):
        write_parquet(tmp_path / f"hub/data/test-0000{shard}-of-00002.parquet", paths[rows], labels[rows])
    save_image(tmp_path / "hub/preview.png", make_noise(8, 8, 3))
    assert read_folder(tmp_path / "hub") == read_folder(tmp_path / "hub/data") == read_folder(tmp_path / "plain")
    with pytest.raises(MissingSourceData):
        open_folder(tmp_path / "hub").source_images(AS_STORED, None)


def test_parquet_keeps_its_declared_classes_and_skips_an_unlabeled_test_split(tmp_path):
    paths, names = sorted(write_classes(tmp_path / "plain").glob("*/*")), ["zebra", "crane", "crane", "ant"]
    write_parquet(tmp_path / "hub/default/train/0000.parquet", paths[:3], [0, 1, 3], names, "species")
    write_parquet(tmp_path / "hub/default/validation/0000.parquet", paths[3:5], [2, 3], names, "species")
    test_path = write_parquet(tmp_path / "hub/default/test/0000.parquet", paths[5:], [-1], names, "species")
    dataset = open_folder(tmp_path / "hub")
    assert dataset.metadata.classes == ("zebra", "crane", "crane, 2", "ant") and "validation" in dataset.metadata.note
    assert sorted(label for _, label, _ in read_folder(tmp_path / "hub")) == [2, 3]
    assert sorted(dataset.source_images(AS_STORED, None).labels) == [0, 1, 3]
    with pytest.raises(BenchError, match="have no label"):
        open_folder(test_path)


def test_invalid_parquet_is_rejected(tmp_path, pet_directory):
    paths = sorted(pet_directory.glob("*/*"))
    with pytest.raises(BenchError, match=r"columns img, score\. Append :label=COLUMN"):
        open_folder(write_parquet(tmp_path / "a.parquet", paths, [0.5, 1], column="score"))
    with pytest.raises(BenchError, match="no class name or index"):
        open_folder(f"{tmp_path}/a.parquet:label=score")
    (tmp_path / "a.parquet").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(BenchError, match="git lfs pull"):
        open_folder(tmp_path / "a.parquet")
    for configuration in "small", "large":
        write_parquet(tmp_path / f"hub/{configuration}/test.parquet", paths, [0, 1])
    with pytest.raises(BenchError, match="several Parquet datasets"):
        open_folder(tmp_path / "hub")
