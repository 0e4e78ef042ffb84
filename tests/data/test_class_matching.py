"""The assignment of a user's classes to a model's outputs."""

import json
import unicodedata
from types import SimpleNamespace

import pytest
from data.samples import GOLDFISH, TENCH, TISSUE

from bench.data.base import DatasetMetadata
from bench.data.imagenet_classes import get_wordnet_ids
from bench.models.class_mapping import get_output_indices, read_class_map
from bench.models.source import load_source_model
from bench.utils.errors import BenchError

WORDNET_IDS = get_wordnet_ids()
DECOMPOSED = unicodedata.normalize("NFD", "été")


def make_metadata(classes):
    return DatasetMetadata(name="mine", family="folder", source="mine", classes=tuple(map(str, classes)), side=8)


def match_classes(classes, model_classes):
    """`model_classes` is the model's class names, or its number of outputs if it declares none."""
    names = None if isinstance(model_classes, int) else tuple(model_classes)
    components = SimpleNamespace(name="model", classes=names, family=None)
    return get_output_indices(components, len(names) if names else model_classes, make_metadata(classes), None)


@pytest.mark.parametrize(
    ("classes", "model_classes", "expected"),
    [
        (range(1000), WORDNET_IDS, None),
        (range(3), ["zebra", "ant", "cat"], None),
        (range(1, 4), 3, None),
        (range(11), sorted(map(str, range(11))), [0, 1, 3, 4, 5, 6, 7, 8, 9, 10, 2]),
        (["01", "02", "10"], ["1", "10", "2"], [0, 2, 1]),
        ([0, 217, 482], 1000, [0, 217, 482]),
        ([0, 217, 482], WORDNET_IDS, [0, 217, 482]),
        ([GOLDFISH, TISSUE], WORDNET_IDS, [1, 999]),
        ([GOLDFISH, TISSUE], 1000, [1, 999]),
        ([GOLDFISH, TISSUE], 2, None),
        (["fig", "été"], [DECOMPOSED, "fig"], [1, 0]),
    ],
)
def test_classes_map_to_their_outputs(classes, model_classes, expected):
    assert match_classes(classes, model_classes) == expected


def test_english_imagenet_names_match_wordnet_ids():
    from torchvision.models import ResNet18_Weights

    names = ResNet18_Weights.DEFAULT.meta["categories"]
    assert match_classes(names, WORDNET_IDS) is None
    assert match_classes([TENCH, TISSUE], names) == [0, 999]
    with pytest.raises(BenchError, match="other classes"):
        match_classes(sorted(names), WORDNET_IDS)


@pytest.mark.parametrize(
    ("classes", "model_classes", "message"),
    [
        ([TENCH], WORDNET_IDS, "single class"),
        (range(2), WORDNET_IDS, "1,000 outputs, but mine has 2 classes"),
        (range(1, 11), 1000, "1,000 outputs, but mine has 10 classes"),
        (range(2), ["1", "2"], "other classes"),
        (range(1, 3), ["cat", "dog"], "other classes"),
    ],
)
def test_classes_without_certain_outputs_are_rejected(classes, model_classes, message):
    with pytest.raises(BenchError, match=message):
        match_classes(classes, model_classes)


def test_class_map_accepts_decomposed_names(tmp_path):
    (tmp_path / "map.json").write_text(json.dumps({DECOMPOSED: DECOMPOSED, "fig": 0}))
    assert read_class_map(tmp_path / "map.json", ["été", "fig"], 3, ["a", "b", "été"]) == [2, 0]


def test_masking_is_stated_in_the_caption(tmp_path):
    source = "from torch import nn\ndef make_model():\n    return nn.Sequential(nn.Flatten(), nn.Linear(192, 1000))\n"
    (tmp_path / "nets.py").write_text(source)
    masked, complete = (
        load_source_model(f"{tmp_path}/nets.py:make_model", make_metadata(classes))
        for classes in ([TENCH, TISSUE], WORDNET_IDS)
    )
    assert "1,000 logits are masked to the dataset's 2 classes" in masked.note and not complete.note
