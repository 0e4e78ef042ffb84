"""Parse a model spec: a target to load, followed by any number of `:key=value` options."""

import math
import re
from collections.abc import Collection

from bench.models.components import Normalization
from bench.utils.errors import BenchError, make_unknown_name_error

ModelOptions = dict[str, str]


def split_options(spec: str) -> tuple[str, ModelOptions]:
    """Return the target of `spec` and its options."""
    target, *tokens = re.split(r":([a-z_]+)=", spec)
    options = dict(zip(tokens[::2], tokens[1::2], strict=True))
    if 2 * len(options) != len(tokens):
        raise BenchError(f"The model '{spec}' repeats an option. Give each once.")
    return target, options


def check_options(target: str, options: ModelOptions, allowed: Collection[str]) -> None:
    """Raise `BenchError` if `options` has a key that is neither in `allowed` nor valid for every model."""
    allowed = (*allowed, "mean", "std", "autoencoder")
    for key in options:
        if key not in allowed:
            raise BenchError(f"{target}: {make_unknown_name_error('option', key, allowed)}")


def parse_input_size(options: ModelOptions) -> int | None:
    """Return the `size` option in pixels, or None if it is not set."""
    try:
        return int(options["size"]) if "size" in options else None
    except ValueError:
        raise BenchError(f"A model's size is a number of pixels, such as 224, not '{options['size']}'.") from None


def parse_normalization(options: ModelOptions) -> Normalization | None:
    """Return the `mean` and `std` of a spec's options or a file's metadata, or None if neither is set."""
    if "mean" not in options and "std" not in options:
        return None
    try:
        mean, std = (tuple(map(float, re.split("[/,]", options[key].strip("[]()")))) for key in ("mean", "std"))
    except KeyError, ValueError:
        mean = std = (math.nan,)
    if not (all(0 <= value <= 1 for value in mean) and all(0 < value <= 1 for value in std)):
        raise BenchError(
            f"Cannot use mean '{options.get('mean', '')}' with std '{options.get('std', '')}'. Give both, for "
            "images in [0, 1], as one number or one per channel: :mean=0.485/0.456/0.406:std=0.229/0.224/0.225"
        )
    return Normalization(mean, std)
