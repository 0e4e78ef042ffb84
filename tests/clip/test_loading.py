"""Model specs, class names and templates, and the other methods on a CLIP model."""

from dataclasses import replace

import pytest
import torch
from method_runner import draw_uniform
from tiny_clip import IMAGE_SIZE

import bench
from bench.data.imagenet_classes import get_wordnet_ids
from bench.data.mnist import MNIST_METADATA
from bench.models.clip.class_names import get_prompt_names
from bench.models.source import load_source_model
from bench.store.store import Store


def test_class_identifiers_become_readable_names():
    assert get_prompt_names(["n01498041", "sea_lion", "7", "n03773504"]) == ("stingray", "sea lion", "7", "missile")
    assert get_prompt_names(["n02084071", "cat"]) == ("dog", "cat")  # not one of the 1,000 classes
    numbers = sorted(map(str, range(1000)))
    assert get_prompt_names(numbers) == get_prompt_names([get_wordnet_ids()[int(number)] for number in numbers])
    with pytest.raises(bench.BenchError, match="'n00000000' is not a WordNet ID"):
        get_prompt_names(["n00000000", "cat"])


def test_template_file_and_class_names_are_part_of_the_key(tiny_clip, tmp_path):
    path, spec = tmp_path / "templates.txt", f"{tiny_clip}:templates={tmp_path / 'templates.txt'}"
    path.write_text("a {} in {braces}\r\n\n", "utf-8-sig")
    source = load_source_model(spec, MNIST_METADATA)
    assert source.name == f"clip:tiny:templates={path}" and '"a 0 in {braces}"' in source.note
    renamed = load_source_model(spec, replace(MNIST_METADATA, class_names=tuple("abcdefghij")))
    path.write_text("the digit {}")
    assert len({source.code, renamed.code, load_source_model(spec, MNIST_METADATA).code}) == 3


@pytest.mark.parametrize(
    ("spec", "content", "message"),
    [
        ("clip:ViT-B16", "", "Did you mean.*ViT-B-16.*clip:hf-hub:REPOSITORY"),
        ("clip:local-dir:{directory}", "", "open_clip_config.json"),
        ("{tiny}:size=64", "", "option"),
        ("{tiny}:templates=ensembel", "", "Cannot read the templates 'ensembel'.*single, ensemble, ensemble7"),
        ("{tiny}:templates={directory}/file", "\n", "contains no template"),
        ("{tiny}:templates={directory}/file", "a {}\na photo", "'a photo' in .* has no {}"),
        ("{tiny}:templates={directory}/file", "word " * 80 + "{}", "The prompt 'word word.*exceeds the tokenizer's"),
    ],
    ids=["name", "directory", "option", "missing", "empty", "placeholder", "length"],
)
def test_invalid_spec_is_explained(tiny_clip, tmp_path, spec, content, message):
    (tmp_path / "file").write_text(content)
    with pytest.raises(bench.BenchError, match=message):
        load_source_model(spec.format(tiny=tiny_clip, directory=tmp_path), MNIST_METADATA)


def test_prompt_tuning_is_not_applicable_to_an_ensemble(tiny_clip, tmp_path):
    options = {"corruptions": "clean", "limit": 2, "results": tmp_path, "set": {"tps.views": 2}}
    assert set(bench.run(methods="tpt,tps", models=f"{tiny_clip}:templates=ensemble7", **options).method) == {"tps"}
    (skipped,) = (result for result in Store(tmp_path).read_results() if result.cell.method == "tpt")
    assert "needs a single prompt template" in skipped.reason


@pytest.mark.parametrize("method", ["tent", "adacontrast"])
def test_other_methods_adapt_only_the_image_tower(tiny_clip, method):
    adapter = bench.adapt(method, tiny_clip, dataset="mnist-demo", stream_length=8)
    source = adapter.model
    for images in draw_uniform(2, 4, 3, IMAGE_SIZE, IMAGE_SIZE):
        adapter(images)
    assert adapter.model.text_tower is None and torch.equal(adapter.model.head.weight, source.head.weight)
    assert not torch.equal(adapter.model.network.visual.ln_post.bias, source.network.visual.ln_post.bias)
