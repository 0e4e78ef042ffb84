"""Convert a dataset's class identifiers to the names that prompts contain."""

import re
from collections.abc import Sequence

from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT, convert_to_wordnet_ids, get_wordnet_ids
from bench.utils.errors import BenchError


def get_prompt_names(classes: Sequence[str]) -> tuple[str, ...]:
    """Return a readable name for each of `classes`.

    ImageNet's classes get OpenAI's names, whether they are WordNet IDs, the numbers 0 to 999 or WordNet's names.
    """
    from open_clip import IMAGENET_CLASSNAMES

    if all(map(str.isdecimal, classes)) and sorted(map(int, classes)) == list(range(IMAGENET_CLASS_COUNT)):
        return tuple(IMAGENET_CLASSNAMES[int(name)] for name in classes)
    if all(map(str.isdecimal, classes)) and max(map(int, classes)) > 9:  # single digits may be the images' content
        raise BenchError(
            f"The classes are numbers, such as '{classes[-1]}', so prompts cannot describe them. Append :names=FILE to "
            f"the folder: dataset, with one line per class, such as '{classes[-1]} sea lion'."
        )
    openai_names = dict(zip(get_wordnet_ids(), IMAGENET_CLASSNAMES, strict=True))
    classes = convert_to_wordnet_ids(classes)
    other_ids = [name for name in classes if re.fullmatch(r"n\d{8}", name) and name not in openai_names]
    names = openai_names | _look_up_lemmas(other_ids)
    return tuple(names.get(name, name).replace("_", " ") for name in classes)


def _look_up_lemmas(wordnet_ids: list[str]) -> dict[str, str]:
    from timm.data import ImageNetInfo

    if not wordnet_ids:
        return {}
    describe_class = ImageNetInfo().label_name_to_description
    try:
        return {wordnet_id: describe_class(wordnet_id).partition(",")[0] for wordnet_id in wordnet_ids}
    except KeyError as error:
        raise BenchError(
            f"The class {error} is not a WordNet ID of ImageNet, so a prompt cannot name it. Give it a readable name."
        ) from None
