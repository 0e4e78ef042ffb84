"""A user's labeled images: `folder:PATH` or `folder:SOURCE::TARGET`."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from bench.data.base import DatasetMetadata, clamp_limit
from bench.data.bit_depth import resolve_bit_depth
from bench.data.decode import FULL_BIT_DEPTH
from bench.data.digest_cache import FileSignature, hash_file
from bench.data.directory_scan import ClassImages, assign_labels, make_absolute, normalize_name
from bench.data.domain import Domain, Split, open_domain
from bench.data.file_dataset import FileDataset
from bench.data.image_files import AS_STORED, ImageFiles
from bench.data.listing import FileListing, make_no_images_error
from bench.data.spec_options import split_dataset_options
from bench.data.text_list import read_text
from bench.data.threads import map_files
from bench.utils.console import print_status
from bench.utils.errors import BenchError
from bench.utils.files import hash_json

SIZE_SAMPLE_COUNT = 64  # images that are inspected to infer the dataset's image size
MAX_PADDED_IMAGE_SIZE = 64


class FolderDataset(FileDataset):
    """A classification dataset in a user's files. `from_spec` scans them and constructs it."""

    def __init__(
        self, metadata: DatasetMetadata, source: Domain, target: Domain, train: FileListing, test: FileListing
    ) -> None:
        self.metadata, self._source, self._target, self._train, self._test = metadata, source, target, train, test

    @classmethod
    def from_spec(cls, spec: str) -> Self:
        """Scan and validate `spec`, which is "SOURCE[::TARGET][:bits=N][:label=COLUMN][:names=FILE]"."""
        paths_text, options = split_dataset_options(spec, ("bits", "label", "names"))
        source_text, separator, target_text = paths_text.partition("::")
        source = open_domain(source_text, options.get("label"))
        root, class_images, declared_classes = source.train.scan()
        if not any(class_images.values()):
            raise make_no_images_error(root)
        classes = tuple(declared_classes) or _sort_classes(class_images)
        if root == source.train.location:
            _warn_about_layout(root, class_images)
        target = open_domain(target_text, options.get("label"), classes) if separator else source
        train = assign_labels(root, class_images, classes)
        test = train if target.test == source.train else _list_split(target.test, source, classes)
        comparison = _compare_splits(train, test)
        bits = resolve_bit_depth([train, test], options.get("bits"))
        decoding = [] if bits == FULL_BIT_DEPTH else [bits]  # checkpoints store `source`, which had no bit depth
        image_size = _infer_image_size(train)
        notes = _format_note(comparison["shared"], len(test), target), f"16-bit files are read as {bits}-bit images."
        metadata = DatasetMetadata(
            name=f"{source.name}-to-{target.name}" if separator else source.name,
            family="folder",
            source=f"folder-{hash_json([comparison['train'], classes, train.labels.tolist(), *decoding])}",
            identity=hash_json([comparison, classes, test.labels.tolist(), *decoding]),
            classes=classes,
            class_names=_read_class_names(options["names"], classes) if "names" in options else (),
            side=image_size,
            flips=any(len(name) > 1 for name in classes),  # a flip changes the meaning of a digit or letter
            padding=image_size // 8 if image_size and image_size <= MAX_PADDED_IMAGE_SIZE else 0,
            held_out=not comparison["shared"],
            note=" ".join(notes).strip() if decoding else notes[0],
        )
        dataset = cls(metadata, source, target, replace(train, bits=bits), replace(test, bits=bits))
        dataset.source_is_test_set = comparison["shared"] == len(test)
        return dataset

    def test_files(self) -> FileListing:
        return self._test

    def train_files(self) -> FileListing:
        return self._train

    def source_test_files(self) -> FileListing | None:
        source, files = self._source, self._test
        if not source.has_splits:
            return None
        if source.test != self._target.test:
            files = replace(_list_split(source.test, source, self.metadata.classes), bits=self._train.bits)
        return None if _compare_splits(self._train, files)["shared"] else files


def _sort_classes(names: Iterable[str]) -> tuple[str, ...]:
    """Sort class names as numbers if all are numbers, and otherwise as text."""
    classes = sorted(names)
    return tuple(sorted(classes, key=int) if all(map(str.isdecimal, classes)) else classes)


def _read_class_names(path_text: str, classes: tuple[str, ...]) -> tuple[str, ...]:
    """Return a readable name for each of `classes`, from a file whose lines are a class and its name."""
    path, names = make_absolute(path_text), {}
    for line in filter(str.strip, normalize_name(read_text(path)).splitlines()):
        key, _, name = line.strip().partition("\t" if "\t" in line else " ")
        if key in names:
            raise BenchError(f"{path} has two lines for the class '{key}'. Delete one.")
        names[key] = name.strip()
    if missing := [key for key in classes if not names.get(key)]:
        raise BenchError(
            f"{path} has no name for {len(missing)} of the {len(classes)} classes, such as '{missing[0]}'. "
            "Each line must have a class, a tab or a space, and the name."
        )
    return tuple(names[key] for key in classes)


def _list_split(split: Split, source: Domain, classes: tuple[str, ...]) -> FileListing:
    root, class_images, _ = split.scan()
    remedy = f"The classes are those of {source.train.location}: use the same names in {split.location}."
    return assign_labels(root, class_images, classes, remedy)


def _warn_about_layout(root: Path, class_images: ClassImages) -> None:
    classes = sorted(class_images)
    if empty_classes := [name for name in classes if not class_images[name]]:
        print_status(
            f"Empty directories in {root} count as classes, so that no label shifts: {', '.join(empty_classes)}."
        )
    child_sets = {frozenset(image.split("/")[1] for image in images) for images in class_images.values()}
    if len(classes) > 1 and len(child_sets) == 1 and all(image.count("/") > 1 for image in class_images[classes[0]]):
        print_status(
            f"The classes of {root} are {', '.join(classes)}, and all have the same subdirectories. If they are "
            f"domains, write folder:{root / classes[0]}::{root / classes[1]} instead."
        )


def _compare_splits(train: FileListing, test: FileListing) -> dict[str, Any]:
    """Return the content hashes "train" and "test", and "shared", the number of test files that are training files."""
    paths = train.get_paths() + ([] if test is train else test.get_paths())

    def compute_comparison() -> dict[str, Any]:
        hashes = list(map_files(f"Reading {test.root}", paths, hash_file))
        train_hashes, test_hashes = hashes[: len(train)], hashes[-len(test) :]
        train_hash_set = set(train_hashes)
        shared_count = sum(file_hash in train_hash_set for file_hash in test_hashes)
        return {"train": hash_json(train_hashes), "test": hash_json(test_hashes), "shared": shared_count}

    return FileSignature.from_paths(paths).get_or_compute(["compare", len(train)], compute_comparison)


def _infer_image_size(files: FileListing) -> int | None:
    try:
        sizes = ImageFiles(files.select(clamp_limit(SIZE_SAMPLE_COUNT, len(files))), AS_STORED).sizes()
    except BenchError:  # all unreadable images are reported together when they are requested
        return None
    return int(sizes[0, 0]) if (sizes == sizes[0, 0]).all() else None


def _format_note(shared_count: int, test_count: int, target: Domain) -> str:
    if shared_count:
        quantifier = "The" if shared_count == test_count else f"{shared_count:,} of the {test_count:,}"
        return (
            f"{quantifier} test images are also the dataset's training images, so a model trained on it has no "
            "held-out score here."
        )
    return f"The test images are those in {target.test.name}." if target.has_splits else ""
