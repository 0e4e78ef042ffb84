"""Test that the shortcuts for large stores give the results of the plain code."""

import json
import re
import zlib
from base64 import b64decode
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import bench
from bench.report.formatting import flatten_description, format_ranges
from bench.store import cell_file, data_frame
from bench.store.checksums import has_valid_checksum
from bench.store.records import decode_requests, encode_requests


def test_an_intact_store_is_checked_and_reported_without_decoding_parquet(store, monkeypatch):
    cells = [store.add(50, seed=seed) for seed in range(3)]
    monkeypatch.setattr(cell_file, "pq", None)
    assert store.find_cached_keys(cells) == {cell.key for cell in cells}
    assert store.read_tables() == [{"natural": {"gaussian_noise": "50.0 ± 0.0"}}]


def test_the_checksum_covers_every_byte(store):
    content = store.get_cell_path(store.add(50, n=20)).read_bytes()
    assert has_valid_checksum(content)
    for index in range(len(content)):
        assert not has_valid_checksum(content[:index] + bytes([content[index] ^ 1 << index % 8]) + content[index + 1 :])


@pytest.mark.parametrize("text", ['crc32:0000 {"format": 1, "cell": ', "long" * 20_000], ids=["markers", "long footer"])
def test_any_text_in_the_description_is_read_back(store, text):
    cell = store.add(50, notes=[text], run={"key": "other", "hardware": text})
    result = store.read_result(cell)
    assert store.is_cached(cell) and (result.run["hardware"], result.metrics["accuracy"]) == (text, 50)


def test_a_file_that_pyarrow_has_rewritten_is_still_a_cache_hit(store):
    path = store.get_cell_path(cell := store.add(50))
    pq.write_table(pq.read_table(path).replace_schema_metadata(pq.read_metadata(path).metadata), path)
    assert not has_valid_checksum(path.read_bytes())
    assert store.is_cached(cell) and len(store.read_result(cell).read_rows()["sample"]) == 200


def test_a_run_record_restores_every_field(store):
    rng, first_cell = np.random.default_rng(0), store.add()
    choices = {
        "parameters": [{}, {"lr": 1}, {"lr": 1.0}, {"lr": True}],
        "seed": [0, 1],
        "notes": [[], ["a"]],
        "oracle": [False, True],
    }
    requests = [
        (replace(first_cell, **{name: values[rng.integers(len(values))] for name, values in choices.items()}), reason)
        for reason in ["", "", "n/a"] * 50
    ]
    entries = json.loads(json.dumps(encode_requests(requests)))
    assert repr(list(decode_requests(entries))) == repr(requests)
    assert all(entry["cell"].keys() <= choices.keys() for entry in entries[1:])


def test_a_new_number_of_source_images_outdates_no_other_variant(store):
    store.add(50, method="eata", parameters={"source_images": 200}, data="200 images")
    store.add(60, method="eata", parameters={"source_images": 9}, overrides={"source_images": 9}, data="9 images")
    assert [result.status for result in store.read_results()] == ["ok", "ok"]


def test_chunks_that_share_labels_give_an_ordinary_data_frame(store, monkeypatch):
    for method in "bn", "tent":
        for seed in range(3):
            store.add(50, method=method, seed=seed)
    expected = pd.concat(pd.read_parquet(result.path) for result in store.read_results()).reset_index(drop=True)
    monkeypatch.setattr(data_frame, "ROWS_PER_LABEL_CHUNK", 70)
    monkeypatch.setattr(data_frame, "FILES_PER_CHUNK", 4)
    rows = bench.load(store.directory)
    for frame in rows, expected:
        frame.loc[3, ["method", "seed", "label"]] = "edited", 9, 9
    pd.testing.assert_frame_equal(rows[expected.columns], expected)


def test_the_page_holds_the_settings_of_every_cell(store):
    for seed in range(3):
        for lr in 1, 1.0 + seed:
            store.add(50 + seed, method=f"m{lr}", parameters={"lr": lr}, seed=seed, failed="an error" * (seed == 1))
    (text,) = re.findall('id="cells">(.*?)<', store.report("--format", "html"))
    details = json.loads(zlib.decompress(b64decode(text)))
    actual = [
        dict(pair for column in details["settings"] for pair in column["values"][column["indices"][index]])
        for index in range(len(details["titles"]))
    ]
    assert {settings.pop("key"): settings for settings in actual} == {
        result.cell.key: {name: str(value) for name, value in flatten_description(result).items() if value != ""}
        for result in store.read_results()
    }


def test_ranges_join_consecutive_numbers():
    assert format_ranges([9, 2, 0, 1, 1, 5, 8]) == "0–2, 5, 8–9"
