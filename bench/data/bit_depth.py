"""Decide how many bits of a dataset's 16-bit images are in use. Sensors often store 10, 12 or 14."""

import statistics
from collections.abc import Iterable

from bench.data.decode import FULL_BIT_DEPTH, read_16_bit_values
from bench.data.digest_cache import FileSignature
from bench.data.image_files import read_file
from bench.data.listing import FileListing
from bench.data.threads import map_files
from bench.hashing.code import hash_code
from bench.utils.errors import BenchError

COMMON_BIT_DEPTHS = (8, 10, 12, 14, 16)
MAX_UNUSED_BITS = 3  # a typical image that leaves more high bits unused would be almost black


def resolve_bit_depth(listings: Iterable[FileListing], option: str | None) -> int:
    """Return the one bit depth at which all 16-bit images of a dataset are decoded.

    Args:
        listings: The files of each split. They are complete, so that --limit cannot change the result.
        option: The value of `:bits=`, or None to select the smallest common depth that holds every value.
    """
    if option is not None and option not in map(str, range(8, FULL_BIT_DEPTH + 1)):
        raise BenchError(f"':bits={option}' is not a bit depth. Use an integer from 8 to {FULL_BIT_DEPTH}.")
    ranges = [(files.root, *peaks) for files in dict.fromkeys(listings) if (peaks := _summarize_peaks(files))]
    if not ranges:
        return FULL_BIT_DEPTH
    _, _, max_value, max_path = max(ranges, key=lambda entry: entry[2])
    bits = int(option) if option else next(depth for depth in COMMON_BIT_DEPTHS if max_value < 1 << depth)
    for root, median_peak, _, _ in ranges:
        if median_peak.bit_length() > bits:
            raise BenchError(
                f"Half of the 16-bit images in {root} reach {median_peak:,}, which :bits={bits} cannot represent. "
                "Increase the value, or omit the option."
            )
        if option is None and median_peak.bit_length() < bits - MAX_UNUSED_BITS:
            raise BenchError(
                f"The bit depth is ambiguous: half of the 16-bit images in {root} have no value above "
                f"{median_peak:,}, and the largest value is {max_value:,}, in {max_path}. Append :bits=N to the "
                "dataset, such as :bits=12 for values up to 4,095 (larger ones are clipped), or save all images "
                "with one bit depth."
            )
    return bits


def _summarize_peaks(files: FileListing) -> tuple[int, int, str] | None:
    """Return the median and maximum of the 16-bit images' largest values, and the maximum's path, or None."""
    paths = [path for path in files.get_paths() if not path.lower().endswith((".jpg", ".jpeg"))]

    def compute_summary() -> tuple[int, int, str] | None:
        results = zip(map_files(f"Checking the bit depth of {files.root}", paths, _read_peak), paths, strict=True)
        peaks = [(peak, path) for peak, path in results if peak is not None]
        return (statistics.median_high(peaks)[0], *max(peaks)) if peaks else None

    return FileSignature.from_paths(paths).get_or_compute(["peaks", hash_code(_read_peak)], compute_summary)


def _read_peak(path: str) -> int | None:
    try:
        values = read_16_bit_values(read_file(path))
    except Exception:  # all unreadable images are reported together when they are requested
        return None
    return None if values is None else int(values.max())
