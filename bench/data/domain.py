"""Detect the format and the splits of one path of a `folder:` spec."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from bench.data.directory_scan import (
    TEST_NAMES,
    TRAIN_NAMES,
    ClassImages,
    descend_wrappers,
    find_class_images,
    find_parquet_files,
    list_directory,
    make_absolute,
    normalize_name,
)
from bench.data.label_list import read_label_list
from bench.utils.console import print_status
from bench.utils.errors import BenchError


@dataclass(frozen=True)
class Split:
    """One labeled set of images. Two splits are equal if they have the same `location`.

    Attributes:
        location: The class directories' parent, the list file, or the first Parquet file.
        name: The split's name in captions.
        scan: Returns the images' root directory, their relative paths by class, and the declared class list, if any.
    """

    location: Path
    name: str = field(compare=False)
    scan: Callable[[], tuple[Path, ClassImages, Sequence[str]]] = field(compare=False)

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Describe the class directories in `directory`."""
        return cls(directory, f"{directory.name}/", lambda: (directory, find_class_images(directory), ()))


@dataclass(frozen=True)
class Domain:
    """The training and test images at one path. If it has no splits, they are the same."""

    name: str
    train: Split
    test: Split

    @property
    def has_splits(self) -> bool:
        return self.train != self.test


def open_domain(path_text: str, label_column: str | None, classes: tuple[str, ...] = ()) -> Domain:
    """Detect the format and the splits of a user's path.

    Args:
        path_text: A directory of class directories or of Parquet files, a Parquet file, or a list file.
        label_column: The label column of a list or Parquet file, or None to detect it.
        classes: Class names, whose directories are never treated as wrappers.
    """
    path = make_absolute(path_text)
    if path.is_file():
        name = normalize_name(path.stem)
        if path.suffix.lower() == ".parquet":
            return Domain(name, *_find_parquet_splits(path.parent, [path.name], label_column))
        split = Split(path, path.name, lambda: (path.parent, read_label_list(path, label_column), ()))
        return Domain(name, split, split)
    if not path_text or not path.is_dir():
        raise BenchError(
            f"There is no directory or file '{path_text}'. Write folder:PATH or folder:SOURCE::TARGET, where each "
            "path has one subdirectory per class, contains Parquet files, or is a list of image paths and labels."
        )
    name = normalize_name(path.name)
    if parquet_names := find_parquet_files(path):
        return Domain(name, *_find_parquet_splits(path, parquet_names, label_column))
    return Domain(name, *map(Split.from_directory, _find_split_directories(path, classes)))


def _find_split_directories(path: Path, classes: tuple[str, ...]) -> tuple[Path, Path]:
    root = descend_wrappers(path, classes)
    children = {child.lower(): root / child for child in list_directory(root).directories}
    split_names = {*TRAIN_NAMES, *TEST_NAMES}
    # A split contains class directories. A class that is named "train" contains images.
    splits = {key for key in children.keys() & split_names if list_directory(children[key]).directories}
    train, test = (next((children[key] for key in keys if key in splits), None) for keys in (TRAIN_NAMES, TEST_NAMES))
    has_only_splits = len(children) > 1 and children.keys() <= split_names
    if test is None and (has_only_splits or (train and children.keys() & set(TEST_NAMES))):
        raise BenchError(
            f"{root} has splits, but its test images are not in class directories, so they have no labels. "
            "Sort them into class directories, or pass the path of a labeled split or of a list of paths and labels."
        )
    if test is None or not (train or has_only_splits):
        return root, root
    if unused_names := [child.name for child in children.values() if child not in (train, test)]:
        print_status(f"{root} has splits, and {test.name}/ is the test split. Not used: {', '.join(unused_names)}.")
    return descend_wrappers(train or test, classes), descend_wrappers(test, classes)


def _find_parquet_splits(root: Path, names: list[str], label_column: str | None) -> list[Split]:
    from bench.data import parquet  # imported late: pyarrow is slow to load

    splits = parquet.group_by_split(root, names)
    train = next((key for key in TRAIN_NAMES if key in splits), None)
    test_keys = [key for key in TEST_NAMES if key in splits]
    labeled_keys = (key for key in test_keys if any(parquet.read_labels(splits[key], label_column)[0]))
    test = next(labeled_keys, [*test_keys, train or ""][0])
    if unused_paths := [str(paths[0]) for key, paths in splits.items() if key not in (train, test)]:
        print_status(f"{root} has splits, and '{test}' is the test split. Not used: {', '.join(unused_paths)}.")
    return [
        Split(splits[key][0], f"the split '{key}'", partial(parquet.extract_images, splits[key], label_column))
        for key in (train or test, test)
    ]
