"""The published image corruptions, with the constants of each benchmark, and the registry for user-defined ones.

A corruption function takes a float HWC image in [0, 1] and the constants of one severity, and returns an unclipped
image of the same shape. It has the name that `--corruptions` accepts, and `bench list` prints its first docstring line.
"""

# Importing these modules registers their corruptions.
from bench.corruptions import blur, color, digital, digits, frost, glass, noise, spatter, weather  # noqa: F401
from bench.corruptions.registry import corruption, get_severity_counts, unregister_corruptions
from bench.schema.corruption_groups import BENCHMARK, EXTRA, GROUPS, expand

__all__ = ["BENCHMARK", "EXTRA", "GROUPS", "corruption", "expand", "get_severity_counts", "unregister_corruptions"]
