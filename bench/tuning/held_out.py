"""Derive the held-out sweep, on which hyperparameters are selected, from the sweep that will be reported."""

from dataclasses import replace

from bench.config.sweep_config import SweepConfig
from bench.data import split as splits
from bench.data.base import Preprocess
from bench.data.catalog import open_dataset
from bench.schema.corruption_groups import EXTRA
from bench.utils.errors import BenchError

DEFAULT_IMAGE_COUNT = 2000
_ORACLE_HINT = "To tune on the reported data, add --oracle. Reports mark such results and do not rank them."


def build_held_out_config(
    reported: SweepConfig, on: list[str] | None, split: str | None, images: int | None
) -> SweepConfig:
    """Return a copy of `reported` that shares no corruption and no image with it.

    Args:
        reported: The sweep that will be reported.
        on: The corruptions to tune on. None selects the unreported corruptions of the group `extra`.
        split: The images to tune on. None selects unreported test images if enough exist, and else training images.
        images: The number of images per shift. None uses `reported.limit`, or DEFAULT_IMAGE_COUNT.

    Raises:
        BenchError: `on` or `split` overlaps the reported data.
    """
    dataset = open_dataset(reported.datasets[0], reported.data_dir)

    def count_images(split_name: str, shift: tuple[str, int]) -> int:
        return len(splits.open_split_images(dataset, split_name, shift, 0, None, Preprocess()))

    shifts = dataset.expand_shifts(reported.corruptions or list(dataset.metadata.corruptions), reported.severities)
    reported_names, image_count = dict(shifts), images or reported.limit or DEFAULT_IMAGE_COUNT
    if not (names := on or [name for name in EXTRA if name not in reported_names]):
        raise BenchError("All four corruptions of the group `extra` are reported. Select others to tune on with --on.")
    if split is None:
        # Unreported test images are preferred, because the source model is overconfident on its training images.
        has_enough = reported.limit and count_images(reported.split, shifts[0]) >= reported.limit + image_count
        split = f"{splits.AFTER_PREFIX}{reported.limit}" if has_enough else splits.TRAINING_SPLIT
    training_is_reported = splits.validate_split(split) == splits.TRAINING_SPLIT and not dataset.metadata.held_out
    if training_is_reported or splits.overlaps_test_images(split, reported.limit):
        raise BenchError(
            f"The split '{split}' of {dataset.metadata.name} contains reported images. Report the first N images "
            f"with --limit N, and tune on the others with --split {splits.AFTER_PREFIX}N. {_ORACLE_HINT}"
        )
    tuning_shifts = splits.get_corruption_dataset(dataset, split).expand_shifts(names, reported.severities)
    names = list(dict(tuning_shifts))
    if overlap := ", ".join(name for name in names if name in reported_names):
        raise BenchError(f"--on includes {overlap}, which the run reports. Select other corruptions. {_ORACLE_HINT}")
    limit = images or min(image_count, count_images(split, tuning_shifts[0]))
    return replace(reported, corruptions=names, split=split, limit=limit)
