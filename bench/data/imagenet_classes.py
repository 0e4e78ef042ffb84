"""The 1,000 classes of ImageNet, read from timm's data files."""

import re
from collections.abc import Sequence
from functools import cache

from bench.data.directory_scan import find_package_file

IMAGENET_CLASS_COUNT = 1000
MIN_MATCHING_NAMES = 700  # published name lists abbreviate and disambiguate some names differently


@cache
def get_wordnet_ids(class_list: str = "imagenet") -> tuple[str, ...]:
    """Return the sorted WordNet IDs of "imagenet", "imagenet_a" or "imagenet_r", in the order of a model's outputs."""
    return tuple(sorted(find_package_file("timm", f"data/_info/{class_list}_synsets.txt").read_text().split()))


def convert_to_wordnet_ids(classes: Sequence[str]) -> tuple[str, ...]:
    """Return the WordNet IDs if `classes` are ImageNet's English names in the standard order, and else `classes`."""
    if len(classes) == IMAGENET_CLASS_COUNT:
        lines = find_package_file("timm", "data/_info/imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
        lemmas = dict(line.split("\t", 1) for line in lines)
        pairs = zip(classes, get_wordnet_ids(), strict=True)
        if sum(_get_first_lemma(name) == _get_first_lemma(lemmas[wnid]) for name, wnid in pairs) >= MIN_MATCHING_NAMES:
            return get_wordnet_ids()
    return tuple(classes)


def _get_first_lemma(name: str) -> str:
    return re.sub(r",.*|[\W_]", "", name.lower())
