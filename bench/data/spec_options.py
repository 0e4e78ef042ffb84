"""Parse the `:key=value` options at the end of a dataset spec."""

import re
from collections.abc import Collection

from bench.utils.errors import BenchError, make_unknown_name_error


def split_dataset_options(spec: str, valid_keys: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the part of `spec` before its options, and the options, whose keys must be in `valid_keys`."""
    target, *tokens = re.split(r"(?<!:):([a-z]+)=", spec)
    options = dict(zip(tokens[::2], tokens[1::2], strict=True))
    if 2 * len(options) != len(tokens):
        raise BenchError(f"The dataset '{spec}' repeats an option. Give each once.")
    for key in options:
        if key not in valid_keys:
            raise make_unknown_name_error("dataset option", key, valid_keys)
    return target, options
