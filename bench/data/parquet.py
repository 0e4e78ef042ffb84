"""Read Hugging Face's Parquet datasets. Their images are extracted into the cache once, for random access."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bench.data.digest_cache import get_file_hash
from bench.data.directory_scan import TEST_NAMES, TRAIN_NAMES, ClassImages, normalize_name
from bench.data.label_list import LABEL_COLUMNS
from bench.utils.console import track_progress
from bench.utils.errors import BenchError
from bench.utils.files import get_cache_directory, hash_json, lock_file

ROWS_PER_READ = 64
READ_BUFFER_BYTES = 1 << 20


def group_by_split(root: Path, names: Sequence[str]) -> dict[str, tuple[Path, ...]]:
    """Group the Parquet files `names`, relative to `root`, by the split in their paths, or else under ""."""
    splits = defaultdict(list)
    for name in sorted(names):
        words = reversed(re.split("[^a-z]+", name.lower()))
        splits[next((word for word in words if word in TRAIN_NAMES + TEST_NAMES), "")].append(root / name)
    for paths in splits.values():
        if len({path.parent for path in paths}) > 1:
            raise BenchError(
                f"{root} has several Parquet datasets, such as {paths[0].parent} and {paths[-1].parent}. "
                "Pass the directory of one."
            )
    return {split: tuple(paths) for split, paths in splits.items()}


def read_labels(paths: Sequence[Path], label_column: str | None) -> tuple[list[str | None], list[str]]:
    """Return each row's class name (None if it is unlabeled), and the class list that the files declare, if any."""
    labels: list[str | None] = []
    for path in paths:
        with _open_parquet(path) as file:
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            class_lists = {name: feature["names"] for name, feature in features.items() if "names" in feature}
            candidates = [name for name in schema.names if name.lower() in LABEL_COLUMNS] or list(class_lists)
            column = label_column or (candidates[0] if len(candidates) == 1 else None)
            if column not in schema.names:
                raise BenchError(
                    f"{path} has the columns {', '.join(schema.names)}. Append :label=COLUMN to the dataset, with "
                    "the one that contains the labels."
                )
            classes = [normalize_name(name) for name in class_lists.get(column, [])]
            if len(set(classes)) < len(classes):  # ImageNet has two classes named "crane"
                classes = [
                    name if name not in classes[:index] else f"{name}, {index}" for index, name in enumerate(classes)
                ]
            for value in file.read([column])[column].to_pylist():
                if value is None or value == -1:
                    labels.append(None)
                elif isinstance(value, str):
                    labels.append(normalize_name(value))
                elif isinstance(value, int) and value >= 0 and (not classes or value < len(classes)):
                    labels.append(classes[value] if classes else str(int(value)))
                else:
                    raise BenchError(
                        f"{path} has the value {str(value)[:80]} in the column '{column}', which is no class name or "
                        "index. Correct it, or select another column with :label=COLUMN."
                    )
    return labels, classes


def extract_images(paths: Sequence[Path], label_column: str | None) -> tuple[Path, ClassImages, list[str]]:
    """Return the directory of the extracted images, their names by class, and the declared class list, if any."""
    labels, classes = read_labels(paths, label_column)
    class_images = defaultdict(list)
    for row, label in enumerate(labels):
        if label is None:
            raise BenchError(
                f"{labels.count(None):,} of the {len(labels):,} images in {paths[0]} and its shards have no label. "
                "Pass the files of a labeled split."
            )
        class_images[label].append(_get_file_name(row))
    directory = get_cache_directory() / "parquet" / hash_json([get_file_hash(path) for path in paths])
    if not directory.is_dir():
        with lock_file(directory, f"another process to extract {paths[0]}"):
            if not directory.is_dir():
                _write_images(paths, directory, len(labels))
    return directory, {label: tuple(names) for label, names in class_images.items()}, classes


def _get_file_name(row: int) -> str:
    return f"row-{row:09}"


def _open_parquet(path: Path) -> pq.ParquetFile:
    try:
        return pq.ParquetFile(path, buffer_size=READ_BUFFER_BYTES)
    except (OSError, pa.ArrowException) as error:
        raise BenchError(
            f"Cannot read {path}: {error}. Download it again; a Git clone needs `git lfs pull`."
        ) from error


def _is_image_type(data_type: pa.DataType) -> bool:
    if pa.types.is_struct(data_type):
        return data_type.get_field_index("bytes") >= 0
    return data_type in (pa.binary(), pa.large_binary())


def _write_images(paths: Sequence[Path], directory: Path, row_count: int) -> None:
    staging_directory, row = directory.with_suffix(".part"), 0
    try:
        staging_directory.mkdir(exist_ok=True)
        with track_progress(f"Extracting the images of {paths[0].parent}", row_count) as advance:
            for path in paths:
                with _open_parquet(path) as file:
                    columns = [field.name for field in file.schema_arrow if _is_image_type(field.type)]
                    if len(columns) != 1:
                        raise BenchError(f"{path} has {len(columns)} columns of embedded images, expected 1.")
                    for batch in file.iter_batches(ROWS_PER_READ, columns=columns):
                        for value in batch.column(0).to_pylist():
                            if not (content := value["bytes"] if isinstance(value, dict) else value):
                                raise BenchError(f"{path} has a row without image bytes. Embed the images in the file.")
                            (staging_directory / _get_file_name(row)).write_bytes(content)
                            row += 1
                        advance(len(batch))
        staging_directory.rename(directory)
    except (OSError, pa.ArrowException) as error:
        raise BenchError(
            f"Cannot extract {paths[0]} into {directory}: {error}. Check the file, free some space or set BENCH_CACHE."
        ) from error
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
