"""Read text files that list one file or class per line."""

import re
from pathlib import Path

from bench.utils.errors import BenchError

# Döbler et al.'s repository has the lists of DomainNet-126, and the split files that CoOp keeps on Google Drive.
LISTS_URL = (
    "https://raw.githubusercontent.com/mariodoebler/test-time-adaptation/8b2ed63255d906b6b0afaefc6ae630b9ec4bdaa1"
    "/classification/datasets"
)


def read_text(path: Path) -> str:
    """Return the content of the UTF-8 file at `path`."""
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BenchError(f"Cannot read {path}: {error}. It must be a UTF-8 text file.") from error


def read_rows(path: Path) -> list[list[str]]:
    """Return the whitespace-separated fields of each nonblank line of the file at `path`."""
    if not (rows := [fields for line in read_text(path).splitlines() if (fields := line.split())]):
        raise BenchError(f"{path} is empty. Restore it from the dataset's archive.")
    return rows


def read_names(path: Path, pattern: str, example: str) -> list[str]:
    """Read one unique name per line.

    Args:
        path: The text file.
        pattern: The regular expression that each name must match.
        example: A valid name, shown in error messages.
    """
    names: dict[str, None] = {}
    for fields in read_rows(path):
        name = " ".join(fields).replace("\\", "/")
        if name in names or not re.fullmatch(pattern, name):
            problem = "is listed twice" if name in names else f"is not of the form {example}"
            raise BenchError(f"{path}: the line {name[:80]!r} {problem}. Correct or delete it.")
        names[name] = None
    return list(names)
