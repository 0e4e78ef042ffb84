"""Map each class of a dataset to one output of a model, by class name or through a user's class map."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench.data.base import DatasetMetadata
from bench.data.directory_scan import normalize_name
from bench.data.imagenet_classes import IMAGENET_CLASS_COUNT, convert_to_wordnet_ids, get_wordnet_ids
from bench.models.components import ModelComponents
from bench.utils.errors import BenchError

MAX_CLASS_MAP_BYTES = 20_000_000
FORMAT_HINT = 'A class map is a JSON object from class names to zero-based output indices: {"cat": 281, "dog": 207}.'
MISMATCH_HINT = "Use a model trained on these classes, or pass a class map with the output index of each class."


def get_output_indices(
    components: ModelComponents, output_count: int, metadata: DatasetMetadata, class_map: Path | None
) -> list[int] | None:
    """Return the output index of each dataset class, or None if the outputs are already in the dataset's order.

    Args:
        components: The loaded model, which may declare its class names and dataset family.
        output_count: The number of logits that the network returns.
        metadata: The metadata of the evaluation dataset.
        class_map: The path of a class map, which takes precedence over matching by name.
    """
    if len(metadata.classes) == 1:
        raise BenchError(
            f"{metadata.name} has the single class '{metadata.classes[0]}', so every prediction would count as "
            "correct. Use two or more classes. To score some ImageNet classes against all 1,000 outputs, put their "
            "directories in imagenet/val/ under --data-dir and use --datasets imagenet."
        )
    if components.classes is not None and len(components.classes) != output_count:
        raise BenchError(f"{components.name} names {len(components.classes)} classes but has {output_count} outputs.")
    if class_map is not None:
        indices = read_class_map(class_map, metadata.classes, output_count, components.classes or ())
    else:
        indices = _match_class_names(components, output_count, metadata)
    return None if indices == list(range(output_count)) else indices


def describe_masking(output_count: int, metadata: DatasetMetadata) -> str:
    """Return the caption sentence for a model with more outputs than the dataset has classes, or an empty string."""
    if output_count <= (class_count := len(metadata.classes)):
        return ""
    return (
        f"The model's {output_count:,} logits are masked to the dataset's {class_count:,} classes, as is usual for "
        f"ImageNet-A and -R, so accuracy is not comparable with a {output_count:,}-class result."
    )


def _normalize_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """Return the form in which names are compared: NFC, numbers without padding, and WordNet IDs for ImageNet."""
    names = [*map(normalize_name, classes)]
    if all(map(str.isdecimal, names)) and len(set(map(int, names))) == len(names):
        return tuple(str(int(name)) for name in names)
    return convert_to_wordnet_ids(names)


def _match_class_names(components: ModelComponents, output_count: int, metadata: DatasetMetadata) -> list[int]:
    """Match by name, then by class number, then by position unless the model's declarations contradict that."""
    classes, model_classes = _normalize_classes(metadata.classes), _normalize_classes(components.classes or ())
    output_names = model_classes
    if not model_classes and output_count == IMAGENET_CLASS_COUNT and components.family in (None, "imagenet"):
        output_names = get_wordnet_ids()
    index_by_name = {name: index for index, name in enumerate(output_names)}
    missing = [name for name in classes if name not in index_by_name]
    if not missing and len(index_by_name) == output_count:
        return [index_by_name[name] for name in classes]
    has_numeric_names = bool(model_classes) and all(map(str.isdecimal, model_classes))
    if all(map(str.isdecimal, classes)) and metadata.family == "folder" and not has_numeric_names:
        numbers = [*map(int, classes)]
        # 0..N-1 or 1..N for a model with more than N outputs is the complete class list of some other task.
        is_other_task = min(numbers) <= 1 and max(numbers) - min(numbers) + 1 == len(numbers) < output_count
        if max(numbers) < output_count and not is_other_task:
            return numbers
    if output_count != len(classes):
        mismatch = f"has {output_count:,} outputs, but {metadata.name} has {len(classes):,} classes"
    elif model_classes and model_classes != classes:
        actual, expected = ", ".join(model_classes[:3]), ", ".join((missing or classes)[:3])
        mismatch = f"was trained on other classes ({actual}, ...) than those of {metadata.name} ({expected}, ...)"
    elif components.family not in (None, metadata.family) and metadata.family != "folder":
        mismatch = f"was trained on {components.family}, not on {metadata.name}"
    else:
        return list(range(output_count))
    raise BenchError(f"{components.name} {mismatch}. {MISMATCH_HINT}")


def read_class_map(path: Path, classes: Sequence[str], output_count: int, output_names: Sequence[str]) -> list[int]:
    """Return the output index that a class map assigns to each class.

    Args:
        path: A JSON object from class names to outputs. An output is an index or one of `output_names`.
        classes: The dataset's class names.
        output_count: The number of logits that the network returns.
        output_names: The class names that the model declares, if any.
    """
    entries, classes = _read_json_object(path), [*map(normalize_name, classes)]
    if missing := [name for name in classes if name not in entries]:
        raise BenchError(
            f"{path} has no output for {len(missing)} of the dataset's {len(classes)} classes, such as "
            f"'{missing[0]}'. {FORMAT_HINT}"
        )
    # An index may be written 3, 3.0 or "3". A declared name takes precedence.
    index_by_value: dict[object, int] = {key: index for index in range(output_count) for key in (index, str(index))}
    index_by_value |= {normalize_name(name): index for index, name in enumerate(output_names)}
    class_by_index: dict[int, str] = {}
    for name in classes:
        raw_value = entries[name]
        value = normalize_name(raw_value) if isinstance(raw_value, str) else raw_value
        index = index_by_value.get(value) if type(raw_value) in (int, float, str) else None
        if index is None:
            name_hint = f", or a name such as {json.dumps(output_names[0])}" if output_names else ""
            raise BenchError(
                f"{path} maps '{name}' to {json.dumps(raw_value)[:80]}. Use one of the model's outputs: "
                f"an integer from 0 to {output_count - 1}{name_hint}."
            )
        if index in class_by_index:
            raise BenchError(
                f"{path} maps both '{class_by_index[index]}' and '{name}' to output {index}, so the second could "
                "never be predicted. Map each class to a different output."
            )
        class_by_index[index] = name
    return list(class_by_index)


def _read_json_object(path: Path) -> dict[str, Any]:
    def reject_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs = [(normalize_name(name), value) for name, value in pairs]
        for name, count in Counter(name for name, _ in pairs).items():
            if count > 1:
                raise BenchError(f"{path} lists '{name}' {count} times. Remove the duplicate entries.")
        return dict(pairs)

    try:
        if path.stat().st_size > MAX_CLASS_MAP_BYTES:
            raise BenchError(f"{path} exceeds the limit of {MAX_CLASS_MAP_BYTES // 10**6} MB. {FORMAT_HINT}")
        entries = json.loads(path.read_bytes(), object_pairs_hook=reject_duplicates)
    except (OSError, ValueError, RecursionError) as error:
        raise BenchError(f"Cannot read the class map {path}: {error}. {FORMAT_HINT}") from error
    if not isinstance(entries, dict):
        raise BenchError(f"{path} contains no JSON object. {FORMAT_HINT}")
    return entries
