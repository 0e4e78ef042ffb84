"""Render tables as Markdown whose columns also align in a terminal."""

import re

from rich.cells import cell_len

from bench.report.config import ReportConfig
from bench.report.formatting import sanitize_text
from bench.report.table import Entry, Table

# An underscore inside a word has no meaning in Markdown, and is common in names, so it is not escaped.
_SPECIAL_CHARACTER = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def render_markdown(tables: list[Table], config: ReportConfig) -> str:
    """Return `tables` as a Markdown document."""
    blocks: list[str] = []
    full_caption: list[str] = []
    for table in tables:
        # On a scrolling page, repeating a long caption under every table would make the numbers hard to find.
        if full_caption and table.caption[: len(full_caption)] == full_caption:
            caption = ["Settings as above.", *table.caption[len(full_caption) :]]
        else:
            caption = full_caption = table.caption
        footnotes = "\n".join(f"- {_escape_markdown(footnote)}" for footnote in table.footnotes)
        title = f"### {_escape_markdown(table.title)}"
        blocks += title, _render_grid(table), _escape_markdown(" ".join(caption)) * config.provenance, footnotes
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", sanitize_text(text))


def _render_grid(table: Table) -> str:
    label_headers, headers, rows = table.get_printed_grid()
    if table.group_headers:  # Markdown has no cells that span columns
        headers = list(map("{}: {}".format, table.group_headers, headers))
    lines = [[*map(_escape_markdown, label_headers), *(f"{_escape_markdown(header)}  " for header in headers)]]
    lines += [[*map(_escape_markdown, labels), *map(_render_entry, entries)] for labels, entries in rows]
    rules = []
    for index, column in enumerate(zip(*lines, strict=True)):
        width, is_label = max(2, *map(cell_len, column)), index < len(label_headers)
        rules.append(":".ljust(width, "-") if is_label else ":".rjust(width, "-"))
        for line, text in zip(lines, column, strict=True):
            padding = " " * (width - cell_len(text))
            line[index] = text + padding if is_label else padding + text
    lines.insert(1, rules)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _render_entry(entry: Entry) -> str:
    """Pad an entry that is not bold by two characters, so that the decimal points align."""
    return f"**{entry.text}**{entry.worse_marker}" if entry.is_best else f"{entry.text}{entry.worse_marker:2}"
