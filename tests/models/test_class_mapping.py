import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.models.class_mapping import MAX_CLASS_MAP_BYTES, read_class_map
from bench.utils.errors import BenchError


@given(st.lists(st.text(), min_size=1, unique=True), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_arbitrary_names_load_in_each_unicode_encoding(tmp_path_factory, names, encoding):
    path = tmp_path_factory.mktemp("map") / "map.json"
    entries = {name: index for index, name in enumerate(reversed(names))}
    path.write_bytes(json.dumps(entries, indent=1, ensure_ascii=False).replace("\n", "\r\n").encode(encoding))
    assert read_class_map(path, names, len(names), ()) == list(reversed(range(len(names))))


def test_outputs_can_be_named_or_written_as_text_or_floats(tmp_path):
    (tmp_path / "map.json").write_text('{"cat": "n2", "dog": "0", "fox": 1.0}')
    assert read_class_map(tmp_path / "map.json", ["cat", "dog", "fox"], 3, ["n0", "n1", "n2"]) == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"cat": 0}', "no output for 1 of the dataset's 2 classes, such as 'dog'"),
        ('{"cat": 0, "dog": 3}', "from 0 to 2"),
        ('{"cat": 0, "dog": -1}', "from 0 to 2"),
        ('{"cat": 0, "dog": true}', "maps 'dog' to true"),
        ('{"cat": 0, "dog": 1.5}', "an integer"),
        ('{"cat": 0, "dog": [1, 2]}', "Use one of the model's outputs"),
        ('{"cat": 0, "dog": 0}', "both 'cat' and 'dog'"),
        ('{"cat": 0, "dog": 1, "cat": 2}', "lists 'cat' 2 times"),
        ("[0, 1]", "no JSON object"),
        ("cat,0\ndog,1", "line 1 column 1.*JSON object"),
    ],
)
def test_invalid_class_maps_are_rejected(text, message, tmp_path):
    (tmp_path / "map.json").write_text(text)
    with pytest.raises(BenchError, match=message):
        read_class_map(tmp_path / "map.json", ["cat", "dog"], 3, ())


def test_missing_or_oversized_file_is_rejected(tmp_path):
    path = tmp_path / "map.json"
    with pytest.raises(BenchError, match="Cannot read the class map"):
        read_class_map(path, ["cat"], 1, ())
    path.write_bytes(bytes(MAX_CLASS_MAP_BYTES + 1))
    with pytest.raises(BenchError, match="exceeds the limit of 20 MB"):
        read_class_map(path, ["cat"], 1, ())
