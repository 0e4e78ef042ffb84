"""Parse the options whose values are key-value pairs: --set and --slurm."""

import json
import re
from collections.abc import Mapping
from typing import Any

from bench.schema.axes import parse_list
from bench.utils.errors import BenchError


def parse_settings(raw_value: Any) -> dict[str, list[Any]]:
    """Return the values of each "method.parameter".

    Args:
        raw_value: `{"tent.lr": ...}`, `{"tent": {"lr": ...}}`, or one or more strings such as "tent.lr=1e-3,1e-4".
    """
    settings: dict[str, list[Any]] = {}
    if isinstance(raw_value, Mapping):
        for key, value in raw_value.items():
            if isinstance(value, Mapping):
                settings |= parse_settings({f"{key}.{name}": nested_value for name, nested_value in value.items()})
            elif values := parse_list(value):
                settings[key] = values
            else:
                raise BenchError(f"The setting {key} has no value. Give it a value, or remove it.")
        return settings
    for text in [raw_value] if isinstance(raw_value, str) else parse_list(raw_value):
        if not (match := re.fullmatch(r"\s*(\S+?\.\w+)\s*=\s*(.*[^,\s].*)", str(text))):
            raise BenchError(f"--set expects METHOD.PARAMETER=VALUE, such as name.lr=1e-3,1e-4, but got '{text}'.")
        settings.setdefault(match[1], []).extend([match[2]] if match[2].startswith("[") else parse_list(match[2]))
    return settings


def parse_slurm_options(raw_value: Any) -> dict[str, str]:
    """Return sbatch options by name, from `{"partition": "gpu"}` or one or more strings such as "partition=gpu"."""
    if isinstance(raw_value, Mapping):
        return {str(key): str(value) for key, value in raw_value.items()}
    options = {}
    for text in raw_value if isinstance(raw_value, list | tuple) else [raw_value]:
        key, separator, value = str(text).partition("=")
        if not separator or not key.strip():
            raise BenchError(f"--slurm expects KEY=VALUE, such as partition=gpu, but got '{text}'.")
        options[key.strip()] = value
    return options


def format_parameter_value(value: Any) -> str:
    """Format a hyperparameter's value as --set parses it."""
    return value if isinstance(value, str) else "none" if value is None else json.dumps(value)
