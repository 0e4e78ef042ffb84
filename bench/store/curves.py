"""Reduce a cell's rows to the numbers that figures and stream tables need."""

from typing import Any

import numpy as np

from bench.schema.domain_sequences import build_segments
from bench.schema.stream_spec import parse_stream
from bench.store.cell import Cell
from bench.store.metrics import Rows, compute_calibration_bins, compute_correctness
from bench.store.pixel_counts import is_segmentation

SINGLE_SEGMENT_BIN_COUNT = 10
TARGET_BIN_COUNT = 30
MAX_BIN_COUNT = 150
NOTE_BIN_COUNT = 50

type Curves = dict[str, Any]


def compute_calibration_curve(rows: Rows) -> Curves:
    """Return the image count, correct count and summed confidence per confidence bin, or nothing in segmentation."""
    if is_segmentation(rows):
        return {}
    image_counts, correct_counts, confidence_sums = compute_calibration_bins(rows)
    counts = [image_counts.astype(int).tolist(), correct_counts.astype(int).tolist()]
    return {"calibration": [*counts, confidence_sums.round(2).tolist()]}


def compute_stream_curves(rows: Rows, cell: Cell) -> Curves:
    """Return the statistics of the whole stream: its curves, its visits, its clean images and its missed images."""
    spec, correctness = parse_stream(cell.stream), compute_correctness(rows)
    bin_count = spec.visit_count * len(build_segments(spec, cell.domain_sequence))
    # A bin lies within one segment, or else holds whole visits, so that bin edges add no noise.
    if bin_count <= MAX_BIN_COUNT:
        bin_count *= max(1, TARGET_BIN_COUNT // bin_count) if cell.shifts or bin_count > 1 else SINGLE_SEGMENT_BIN_COUNT
        bins = np.array_split(correctness, min(bin_count, cell.n))
    else:
        bins = np.array_split(correctness.reshape(spec.visit_count, -1), min(spec.visit_count, MAX_BIN_COUNT))
    correct_counts = [round(values.sum().item(), 3) for values in bins]  # fractional in segmentation
    curves: Curves = {"stream": [[values.size for values in bins], correct_counts]}
    if spec.visit_count > 1:
        first, last = 100 * correctness.reshape(spec.visit_count, -1)[[0, -1]].mean(axis=1)
        curves |= {"first_visit": float(first), "last_visit": float(last)}
    if cell.clean_images:
        before, after = (float(rows[name][0]) for name in ("clean_before", "clean_after"))
        curves |= {"clean_before": before, "clean_after": after, "forgetting": before - after}
    if "missed" in rows:
        curves["missed"] = 100 * float(rows["missed"].mean())
    if note_columns := [name for name in rows if name.startswith("note_")]:
        curves["notes"] = {name.removeprefix("note_"): _compute_note_curve(rows[name]) for name in note_columns}
    return curves


def _compute_note_curve(values: np.ndarray) -> list[float | None]:
    """Return the mean of the finite `values` in each of up to NOTE_BIN_COUNT equal bins, or None if a bin has none."""
    bin_count = min(NOTE_BIN_COUNT, len(values))
    bins = np.split(values.astype(float), np.arange(1, bin_count) * len(values) // bin_count)
    finite_bins = (part[np.isfinite(part)] for part in bins)
    return [float(f"{part.mean():.5g}") if part.size else None for part in finite_bins]
