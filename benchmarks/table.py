"""The Markdown file that holds a benchmark's rows."""

import re
from pathlib import Path

from bench.utils.files import write_file

TABLE_DIRECTORY = Path(__file__).parents[1] / "docs" / "benchmarks"


def get_default_path(title: str) -> Path:
    """Return the file in the documentation for the table with this `title`."""
    return TABLE_DIRECTORY / f"{re.sub(r'[^a-z0-9]+', '-', title.lower()).strip('-')}.md"


class TableFile:
    """A table that is saved after each row. It keeps the other rows of an earlier run with the same header.

    Args:
        path: The Markdown file.
        title: The heading.
        caption: The conditions of the measurement.
        columns: The column names. The first column identifies a row.
    """

    def __init__(self, path: Path, title: str, caption: str, columns: list[str]) -> None:
        self._path = path
        self.header = f"# {title}\n\n{caption}\n\n| {' | '.join(columns)} |\n|{'---|' * len(columns)}\n"
        text = path.read_text("utf-8") if path.exists() else ""
        lines = text.removeprefix(self.header).splitlines() if text.startswith(self.header) else []
        self._rows = {line.partition(" | ")[0].removeprefix("| "): line for line in lines}

    def save_row(self, name: str, entries: list[str]) -> str:
        """Add or replace the row `name`, write the file, and return the row's text."""
        self._rows[name] = f"| {name} | {' | '.join(entries)} |"
        write_file(self._path, (self.header + "".join(f"{row}\n" for row in self._rows.values())).encode())
        return self._rows[name]
