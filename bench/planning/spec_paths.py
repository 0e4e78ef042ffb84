"""Normalize the paths in model and dataset specs, so that a store recognizes a file under any spelling.

Paths become relative to the store's parent directory, and therefore survive when the whole project moves.
"""

import re
from pathlib import Path

from bench.hashing.inputs import list_relative_paths
from bench.models.clip.templates import TEMPLATE_SETS
from bench.models.loaders.spec import split_options

# The path is the part between an optional `ARCH@` and an optional `:factory`.
_MODEL_TARGET = re.compile(r"([^/\\@]+@)?(.+?)((?<=\.py):\w+)?")
_DIRECTORY_DATASET = re.compile(r"(folder:|masks:)(.+?)((?:(?<!:):[a-z]+=[^:]*)*)")
_PATH_OPTIONS = ("autoencoder", "dir", "class-map")


def _make_relative(path: str | Path, results_directory: Path) -> str:
    return list_relative_paths([str(Path(path).expanduser().absolute())], str(results_directory / ".."))[0]


def normalize_model_spec(spec: str, class_map: Path | None, results_directory: Path) -> str:
    """Return the spec of a trained model with normalized paths and sorted options, including `class_map`."""
    target, options = split_options(spec)
    if Path(target).expanduser().is_file():
        target = _make_relative(target, results_directory)
    elif (match := _MODEL_TARGET.fullmatch(target)) and (match[1] or match[3]):
        target = f"{match[1] or ''}{_make_relative(match[2], results_directory)}{match[3] or ''}"
    if class_map:
        options["class-map"] = str(class_map)
    path_options = _PATH_OPTIONS if options.get("templates") in TEMPLATE_SETS else (*_PATH_OPTIONS, "templates")
    options |= {name: _make_relative(options[name], results_directory) for name in path_options if name in options}
    return target + "".join(f":{name}={value}" for name, value in sorted(options.items()))


def normalize_dataset_spec(spec: str, data_directory: Path | None, results_directory: Path) -> str:
    """Return `spec` with normalized paths. Pass `data_directory` if it determines a named dataset's identity."""
    if match := _DIRECTORY_DATASET.fullmatch(spec):
        paths = "::".join(_make_relative(path, results_directory) for path in match[2].split("::"))
        return f"{match[1]}{paths}{match[3] or ''}"
    return f"{spec}@{_make_relative(data_directory, results_directory)}" if data_directory else spec
