"""Read a CSV or text file that lists image paths and their labels."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

from bench.data.directory_scan import IMAGE_SUFFIXES, ClassImages, normalize_name
from bench.data.text_list import read_text
from bench.utils.errors import BenchError

LABEL_COLUMNS = ("label", "labels", "class", "class_name", "category", "target", "fine_label")
DELIMITERS = "\t;,|"
MISSING_LABELS = ("", "nan", "n/a", "#n/a", "null", "-1")
SPACED_LINE_PATTERN = re.compile(rf'(?i)"?(.*?\.(?:{"|".join(sorted(IMAGE_SUFFIXES))}))"?(\s.*|)')
FORMAT_HINT = "Each line needs an image path with its extension and a label, such as: images/1.jpg,cat"

type Row = tuple[int, list[str]]  # a line number and that line's fields


def read_label_list(path: Path, label_column: str | None) -> ClassImages:
    """Map each label in the list at `path` to its images, which are absolute or relative to the list's directory.

    Args:
        path: A file with comma-, semicolon-, tab- or space-separated columns, and an optional header.
        label_column: The header of the label column, or None to detect it.
    """
    rows = _parse_rows(path)
    start = next((index for index, (_, fields) in enumerate(rows) if any(map(_is_image_path, fields))), None)
    if start is None:
        raise BenchError(f"{path} lists no images. {FORMAT_HINT}")
    for line_number, fields in rows[:start]:  # a title and a header may precede the first image
        if any(field and _is_file(path.parent / field) for field in fields):
            raise BenchError(f"{path}, line {line_number}: the file name has no image extension. {FORMAT_HINT}")
    # The header is the last row before the images that names a label column, or else simply the last.
    headers = [fields for _, fields in reversed(rows[:start]) if len(fields) > 1]
    header = max(headers, key=lambda fields: any(map(_is_label_column, fields)), default=[])
    path_index = [*map(_is_image_path, rows[start][1])].index(True)
    label_index = _find_label_index(path, header, rows[start:], path_index, label_column)
    class_images, line_by_name, label_by_spelling = defaultdict(list), dict[str, int](), dict[str, str]()
    for line_number, fields in rows[start:]:
        if fields == header:  # concatenated files repeat it
            continue
        location = f"{path}, line {line_number}"
        if len(fields) > len(header) > 0:
            raise BenchError(
                f"{location} has {len(fields)} fields, but the header has {len(header)}. "
                "Quote the values that contain the delimiter."
            )
        name, label = (fields[index] if index < len(fields) else "" for index in (path_index, label_index))
        name = name.replace("\\", "/").removeprefix("./")
        label = re.sub(r"^(-?\d+)[.,]0+$", r"\1", normalize_name(label))
        if not name or not _is_file(path.parent / name):
            raise BenchError(f"{location}: there is no file '{name}'. Paths are absolute or relative to {path.parent}.")
        if label.lower() in MISSING_LABELS:
            raise BenchError(f"{location}: {name} has the label '{label}', which is no class. Label or remove it.")
        if (first_line := line_by_name.setdefault(name, line_number)) != line_number:
            raise BenchError(f"{location}: {name} is already listed on line {first_line}. Remove one of the lines.")
        spelling = unicodedata.normalize("NFKC", label).casefold().strip(".\0")
        if (first_label := label_by_spelling.setdefault(spelling, label)) != label and len(label) > 1:
            raise BenchError(f"{location}: the labels {label!r} and {first_label!r} are two spellings. Use one.")
        class_images[label].append(name)
    return {label: tuple(names) for label, names in class_images.items()}


def _is_image_path(field: str) -> bool:
    stem, _, suffix = field.rpartition(".")
    return bool(stem) and suffix.lower() in IMAGE_SUFFIXES


def _is_label_column(name: str) -> bool:
    return re.sub(r"[\s-]+", "_", name.lower()) in LABEL_COLUMNS


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file raises on an overlong name before Python 3.14)


def _parse_rows(path: Path) -> list[Row]:
    """Return the nonblank rows, split at the delimiter that separates the most image paths from other fields."""
    text = read_text(path)
    spaced_rows = [(number, _split_at_spaces(line.strip())) for number, line in enumerate(text.split("\n"), 1)]
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            candidates.append([(reader.line_num, [field.strip() for field in fields]) for fields in reader])
        except csv.Error as error:
            raise BenchError(f"{path}, line {reader.line_num}: {error}. Check its quotation marks.") from error
    rows = max(
        [*candidates, spaced_rows],
        key=lambda rows: sum(len(fields) > 1 and any(map(_is_image_path, fields)) for _, fields in rows),
    )
    for _, fields in rows:
        while fields and not fields[-1]:
            fields.pop()
    return [(number, fields) for number, fields in rows if fields and not _is_comment(path, fields)]


def _split_at_spaces(line: str) -> list[str]:
    """Split a line of a space-separated list. A leading path ends at its extension, so it may contain spaces."""
    match = SPACED_LINE_PATTERN.fullmatch(line)
    return [match[1], *match[2].split()] if match else line.split()


def _is_comment(path: Path, fields: list[str]) -> bool:
    return bool(re.match(r"#(\s|$)", fields[0])) and not _is_file(path.parent / fields[0])


def _find_label_index(path: Path, header: list[str], rows: list[Row], path_index: int, label_column: str | None) -> int:
    if header:
        names = [name for name in header if _is_label_column(name)] if label_column is None else [label_column]
        indices = {index for index, name in enumerate(header) if name in names}
    else:
        indices = {index for _, fields in rows for index, field in enumerate(fields) if field and label_column is None}
    if len(indices := indices - {path_index}) == 1:
        return indices.pop()
    if header:
        raise BenchError(
            f"{path} has the columns {', '.join(header)}. Append :label=COLUMN to the dataset, with the one that "
            "contains the labels."
        )
    raise BenchError(
        f"{path} has {'several columns that could contain labels' if indices else 'no label column'}. {FORMAT_HINT}\n"
        "With more columns, add a header line and append :label=COLUMN to the dataset."
    )
