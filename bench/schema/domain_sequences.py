"""Compute the sequence of shifts (domains) in each stream. This module must not import torch."""

from collections.abc import Sequence
from itertools import groupby

from bench.schema.stream_spec import StreamSpec

Shift = tuple[str, int]  # corruption, severity


def build_domain_sequences(spec: StreamSpec, shifts: list[Shift]) -> list[tuple[Shift, ...]]:
    """Group the shifts of a run into streams.

    Args:
        spec: The stream type.
        shifts: The requested shifts, with the severities of each corruption adjacent.

    Returns:
        The domain sequence of each stream. A sequence lists each of its shifts once.
    """
    if not spec.spans_shifts:
        return [(shift,) for shift in shifts]
    if "gradual" in spec:
        groups = groupby(shifts, lambda shift: shift[0])
        return [tuple(shift for _, group in groups for shift in _expand_severities(list(group)))]
    # One stream per severity. Clean images have severity 0 and are part of every stream.
    severities = dict.fromkeys(severity for _, severity in shifts if severity) or [0]
    return [tuple(shift for shift in shifts if shift[1] in (severity, 0)) for severity in severities]


def _expand_severities(shifts: list[Shift]) -> list[Shift]:
    """Sort the shifts of one corruption by severity. A single severity N expands to the range 1 to N."""
    corruption, max_severity = max(shifts)
    if len(shifts) > 1 or not max_severity:
        return sorted(shifts)
    return [(corruption, severity) for severity in range(1, max_severity + 1)]


def build_segments(spec: StreamSpec, domain_sequence: Sequence[Shift]) -> list[list[int]]:
    """Return the segments of one visit, each as a list of indices into `domain_sequence`.

    A mixed stream has one segment with all shifts. A gradual stream raises and then lowers the severity of each
    corruption. Any other stream has one segment per shift.
    """
    indices = list(range(len(domain_sequence)))
    if "mixed" in spec:
        return [indices]
    if "gradual" in spec:
        groups = (list(group) for _, group in groupby(indices, lambda index: domain_sequence[index][0]))
        indices = [index for ascending in groups for index in ascending + ascending[-2::-1]]
    return [[index] for index in indices]
