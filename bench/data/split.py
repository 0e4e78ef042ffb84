"""Select the images that a run scores: the test images, or held-out images for tuning.

A split is "test", "training", or "after:N" for the test images after the first N.
"""

import re

from bench.data.base import Dataset, Images, ImageView, Preprocess
from bench.schema.constants import CLEAN
from bench.utils.errors import BenchError

TEST_SPLIT = "test"
TRAINING_SPLIT = "training"
AFTER_PREFIX = "after:"


def validate_split(split: str) -> str:
    """Return `split` if it is valid, and raise a BenchError otherwise."""
    if not re.fullmatch(rf"{TEST_SPLIT}|{TRAINING_SPLIT}|{AFTER_PREFIX}\d{{1,9}}", split):
        raise BenchError(
            f"The split is {TEST_SPLIT}, {TRAINING_SPLIT} or {AFTER_PREFIX}N (the test images after the first N), "
            f"but got '{split}'."
        )
    return split


def _parse_test_offset(split: str) -> int | None:
    """Return the number of test images that precede `split`, or None if it contains no test images."""
    return None if split == TRAINING_SPLIT else 0 if split == TEST_SPLIT else int(split.removeprefix(AFTER_PREFIX))


def overlaps_test_images(split: str, limit: int | None) -> bool:
    """Return whether `split` contains any of the first `limit` test images (None: all)."""
    return (offset := _parse_test_offset(split)) is not None and (limit is None or limit > offset)


def describe_split(split: str) -> str:
    """Describe `split` for a caption."""
    offset = _parse_test_offset(split)
    return f"test images past the first {offset:,}" if offset else f"{split} images"


def get_corruption_dataset(dataset: Dataset, split: str) -> Dataset:
    """Return the dataset that provides the corruptions of `split`.

    No released dataset has corrupted training images, so its training split uses the clean counterpart.
    """
    return getattr(dataset, "clean", dataset) if split == TRAINING_SPLIT else dataset


def open_split_images(
    dataset: Dataset, split: str, shift: tuple[str, int], seed: int, limit: int | None, preprocess: Preprocess
) -> Images:
    """Return the images of one split.

    Args:
        dataset: The dataset.
        split: The split's name.
        shift: The corruption and its severity.
        seed: The seed of generated corruptions.
        limit: The number of leading images of the split to return, or None for all.
        preprocess: The model's input format.
    """
    if (offset := _parse_test_offset(split)) is not None:
        images = dataset.test_images(*shift, seed=seed, limit=limit and offset + limit, preprocess=preprocess)
        return _select_range(images, offset, limit) if offset else images
    from bench.data.shifts import CleanDataset  # imported late: it loads every corruption

    clean_dataset = get_corruption_dataset(dataset, split)
    if not isinstance(clean_dataset, CleanDataset):
        raise BenchError(
            f"The training images of {dataset.metadata.name} cannot be scored. Use --split {AFTER_PREFIX}N."
        )
    if shift[0] == CLEAN:
        return _select_range(clean_dataset.open_source_images(preprocess, limit), 0, limit)
    images = clean_dataset.open_source_images(clean_dataset.get_corruption_preprocess(preprocess), limit)
    return clean_dataset.corrupt_images(_select_range(images, 0, limit), *shift, seed)


def _select_range(images: Images, start: int, count: int | None) -> Images:
    if start + (count or 1) > len(images):
        available_count = max(len(images) - start, 0)
        raise BenchError(f"The split has only {available_count:,} images, not {count or 1:,}. Ask for fewer.")
    return ImageView(images, start, count)
