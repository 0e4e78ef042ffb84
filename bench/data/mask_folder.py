"""A user's images and masks: `masks:PATH` or `masks:SOURCE::TARGET`."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from bench.data.base import IGNORE_INDEX, DatasetMetadata, Images, Preprocess
from bench.data.bit_depth import resolve_bit_depth
from bench.data.decode import open_image
from bench.data.directory_scan import TEST_NAMES, TRAIN_NAMES, find_directory, make_absolute, normalize_name
from bench.data.image_files import AS_STORED, ImageFiles, reject_files
from bench.data.masks import ImageMaskPairs, MaskedFiles, make_class_table
from bench.data.shifts import CleanDataset
from bench.data.spec_options import split_dataset_options
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

MASK_SUFFIX_PATTERN = "(?:[_-](?:mask|label|seg))?"
NO_IGNORE = "none"

type PairDirectories = tuple[Path, Path]  # the directories of the images and of their masks
type ValueSets = list[tuple[list[int], bool, str]]  # see `ImageMaskPairs.summarize_masks`


class MaskFolderDataset(CleanDataset):
    """A segmentation dataset in a user's directories. `from_spec` scans them and constructs it."""

    def __init__(
        self, metadata: DatasetMetadata, source: ImageMaskPairs, target: ImageMaskPairs, class_table: np.ndarray
    ) -> None:
        self.metadata, self._source, self._target, self._class_table = metadata, source, target, class_table
        self.source_is_test_set = not metadata.held_out

    @classmethod
    def from_spec(cls, spec: str) -> Self:
        """Scan and validate the directories of `spec`, which is "SOURCE[::TARGET][:ignore=VALUE][:bits=N]".

        Each directory contains images/ and masks/. A subdirectory of those is a split or a volume.
        """
        paths_text, options = split_dataset_options(spec, ("ignore", "bits"))
        if (ignore_option := options.get("ignore")) not in (None, NO_IGNORE, *map(str, range(IGNORE_INDEX + 1))):
            raise BenchError(
                f"':ignore={ignore_option}' is not a mask value. Use one number from 0 to 255, or {NO_IGNORE}."
            )
        path_texts = paths_text.split("::", 1)
        source_directories, target_directories = _find_splits(path_texts[0])[0], _find_splits(path_texts[-1])[1]
        source = _scan_pairs(*source_directories)
        target = source if target_directories == source_directories else _scan_pairs(*target_directories)
        bits = resolve_bit_depth([source.images, target.images], options.get("bits"))
        source, target = (replace(pairs, images=replace(pairs.images, bits=bits)) for pairs in (source, target))
        class_table, classes = _infer_classes(source, target, ignore_option)
        train, test = (MaskedFiles(pairs, class_table, AS_STORED) for pairs in (source, target))
        edge_lengths = np.unique(train.sizes())
        is_held_out = train.fingerprint != test.fingerprint
        metadata = DatasetMetadata(
            name="-to-".join(normalize_name(make_absolute(path_text).name) for path_text in path_texts),
            family="masks",
            source=f"masks-{train.fingerprint}",
            identity=hash_json([train.fingerprint, test.fingerprint]),
            task="segmentation",
            metric="dice" if len(np.unique(target.volumes)) < len(test) else "miou",
            classes=classes,
            side=int(edge_lengths[0]) if len(edge_lengths) == 1 else None,
            channels=1 if all(map(_is_grayscale, source.images.get_paths())) else 3,
            architecture="unet",
            held_out=is_held_out,
            note="" if is_held_out else "The test images are also the dataset's training images.",
        )
        return cls(metadata, source, target, class_table)

    def clean_images(self, preprocess: Preprocess, limit: int | None) -> Images:
        return MaskedFiles(self._target.select(limit), self._class_table, preprocess)

    def train_images(self, preprocess: Preprocess) -> Images:
        return MaskedFiles(self._source.select(None), self._class_table, preprocess)


def _find_splits(path_text: str) -> tuple[PairDirectories, PairDirectories]:
    """Return the directories of the training split and of the test split, which are equal if there are no splits."""
    root = make_absolute(path_text)
    image_root, mask_root = _find_pair_directories(root)
    split_names = TRAIN_NAMES + TEST_NAMES
    if image_root.is_dir() and mask_root.is_dir():
        splits = {name: (find_directory(image_root, name), find_directory(mask_root, name)) for name in split_names}
    else:
        splits = {name: _find_pair_directories(find_directory(root, name)) for name in split_names}
    labeled_splits = {name: paths for name, paths in splits.items() if all(path.is_dir() for path in paths)}
    train, test = (
        next((labeled_splits[name] for name in names if name in labeled_splits), None)
        for names in (TRAIN_NAMES, TEST_NAMES)
    )
    if test is None and train and any(splits[name][0].is_dir() for name in TEST_NAMES):
        raise BenchError(f"{root} has splits, but its test images have no masks. Add them, or remove that split.")
    if path_text and (only_split := train or test):
        return only_split, test or only_split
    if not (path_text and image_root.is_dir() and mask_root.is_dir()):
        raise BenchError(f"'{path_text}' needs the directories images/ and masks/, with the same file names in both.")
    return (image_root, mask_root), (image_root, mask_root)


def _find_pair_directories(root: Path) -> PairDirectories:
    return find_directory(root, "images"), find_directory(root, "masks", "labels", "annotations")


def _scan_pairs(image_root: Path, mask_root: Path) -> ImageMaskPairs:
    pairs = ImageMaskPairs.from_directories(image_root, mask_root, mask_suffix=MASK_SUFFIX_PATTERN, has_volumes=True)
    is_mismatched = (ImageFiles(pairs.images, AS_STORED).sizes() != pairs.summarize_masks()["sizes"]).any(axis=1)
    reject_files(pairs.masks[is_mismatched].get_paths(), "Masks that differ in size from their images")
    return pairs


def _check_encoding(domains: list[ValueSets]) -> None:
    """Raise a BenchError if 255 may be the foreground in some masks while other masks number their classes."""
    numbered_paths = [
        path
        for value_sets in domains
        for values, is_one_bit, path in value_sets
        if not is_one_bit and {*values} - {0, IGNORE_INDEX}
    ]
    for value_sets in domains if numbered_paths else []:
        entries = [(set(values), path) for values, _, path in value_sets if IGNORE_INDEX in values]
        if entries and all(values <= {0, IGNORE_INDEX} for values, _ in entries):
            raise BenchError(
                f"The masks use two encodings: {entries[0][1]} has no class but 0 and 255, while {numbered_paths[0]} "
                f"numbers its classes. If 1 and 255 are both the foreground, append :ignore={NO_IGNORE} to the "
                "dataset. If 255 marks unlabeled pixels, append :ignore=255."
            )


def _infer_classes(
    source: ImageMaskPairs, target: ImageMaskPairs, ignore_option: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the table from mask value to class index, and the class names, which are the mask values."""
    source_sets, target_sets = domains = [pairs.summarize_masks()["value_sets"] for pairs in (source, target)]
    source_values, target_values = ({value for values, _, _ in sets for value in values} for sets in domains)
    all_values = source_values | target_values
    if ignore_option is None:
        _check_encoding(domains)
    # Ignoring 255 in a binary mask would leave one class. White is 1 in a 1-bit file.
    has_numbered_masks = any(1 in values and not is_one_bit for values, is_one_bit, _ in source_sets + target_sets)
    is_binary = ignore_option == NO_IGNORE or (ignore_option is None and not has_numbered_masks)
    if is_binary and IGNORE_INDEX in all_values and all_values <= {0, 1, IGNORE_INDEX} and len(source_values) > 1:
        class_table = make_class_table([0, IGNORE_INDEX])
        if 1 in all_values:
            class_table[1] = 1
        return class_table, ("0", str(max(source_values)))
    ignore_value = None if ignore_option == NO_IGNORE else int(ignore_option or IGNORE_INDEX)
    # A value that no mask contains is still a class, so that no label shifts.
    max_value = max(source_values - {ignore_value}, default=0)
    class_values = [value for value in range(max_value + 1) if value != ignore_value]
    if not 2 <= len(class_values) <= 2 * len(source_values):
        raise BenchError(
            f"The masks in {source.masks.root} contain the values {sorted(source_values)}. Number two or more classes "
            f"0, 1, 2 and so on, and mark unlabeled pixels with {IGNORE_INDEX} or name their value with :ignore=VALUE."
        )
    for values, _, path in target_sets:
        if (value := min(set(values) - {ignore_value, *class_values}, default=None)) is not None:
            raise BenchError(
                f"{path} contains the value {value}, but the source's classes are {class_values}. "
                f"Correct the mask, or add :ignore={value} to exclude those pixels."
            )
    return make_class_table(class_values), tuple(map(str, class_values))


def _is_grayscale(path: str) -> bool:
    with Path(path).open("rb") as file:
        return open_image(file).mode.startswith(("1", "L", "I"))
