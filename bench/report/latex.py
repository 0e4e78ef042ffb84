"""Render tables as LaTeX, for \\input into a document that loads booktabs and graphicx."""

import math
import re
import unicodedata
from collections.abc import Iterator
from itertools import groupby, product

from bench.report.config import ReportConfig
from bench.report.formatting import sanitize_text
from bench.report.table import Entry, Table

MAX_WORD_LENGTH = 30
# A larger table is split into parts, because it would be scaled to an unreadable size or overflow the page.
MAX_WIDTH_CHARACTERS = 150
MAX_ROWS = 32
MAX_PENDING_FLOATS = 12  # LaTeX fails if too many floats wait for a page

# All of these commands work in the default font encoding, without a package.
_MATH_SYMBOLS = {"†": r"^\dagger", "‡": r"^\ddagger", "§": r"^\S", "±": r"\pm", "×": r"\times", "→": r"\to"}
_MATH_SYMBOLS |= {"↓": r"^\downarrow", "↑": r"^\uparrow", "✓": r"\surd"}
_MATH_SYMBOLS |= {
    letter: "\\" + unicodedata.name(letter).split()[-1].lower().replace("md", "mbd")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
_LETTERS = {"ß": "ss", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE"}
_COMMANDS = (
    {character: "\\" + character for character in "#$%&_{}"}
    | {character: f"{{{character}}}" for character in "[]*`"}  # special after \\, or part of a ligature
    | {symbol: rf"\ensuremath{{{_MATH_SYMBOLS.get(symbol, symbol)}}}" for symbol in (*"<>|", *_MATH_SYMBOLS)}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {'"': r"\texttt{\char34}", "–": r"\textendash{}", "—": r"\textemdash{}"}
    | {letter: rf"\{name}{{}}" for letter, name in _LETTERS.items()}
)
_COMBINING_MARKS = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING_MARKS, "`'^~=u.\"rHvc", strict=True))

_PREAMBLE = "% Needs \\usepackage{booktabs,graphicx}.\n\\providecommand{\\resizebox}[3]{#3}\n\n"
_TABULAR_TEMPLATE = r"""\begin{tabular}{%(columns)s}
\toprule
%(header)s \\
\midrule
%(body)s \\
\bottomrule
\end{tabular}"""
_FLOAT_TEMPLATE = r"""\begin{%(environment)s}[%(placement)s]
\centering
\caption{%(title)s}%(label)s
\smallskip
\setlength{\tabcolsep}{4pt}
\sbox0{%(tabular)s}
\ifdim\wd0>\linewidth \resizebox{\linewidth}{!}{\usebox0}\else\usebox0\fi
%(notes)s\end{%(environment)s}
"""
_NOTES_TEMPLATE = "\\par\\smallskip\n\\parbox{\\linewidth}{\\footnotesize\\raggedright %s}\n"


def render_latex(tables: list[Table], config: ReportConfig) -> str:
    """Return `tables` in the LaTeX environment that `config` selects. Text that is not typeset becomes comments."""
    if config.environment == "tabular":
        # The final % prevents a space after \input, which would shift a centered or scaled table.
        return "\n".join(
            _render_comments([table.title, *table.caption, *table.footnotes]) + _render_tabular(table) + "%\n"
            for table in tables
        )
    parts = [(table, *part) for table in tables for part in _split_table(table)]
    floats = [_render_float(*part, config, number) for number, part in enumerate(parts, 1)]
    batches = (floats[start : start + MAX_PENDING_FLOATS] for start in range(0, len(floats), MAX_PENDING_FLOATS))
    return _PREAMBLE + "\n\\clearpage\n\n".join(map("\n".join, batches))


def _split_table(table: Table) -> Iterator[tuple[str, str]]:
    """Yield the title and the tabular environment of each part of `table`."""
    _, headers, rows = table.get_printed_grid()
    width = sum(2 + max(len(text), *(len(row[index].text) for _, row in rows)) for index, text in enumerate(headers))
    row_slices = _split_range(len(rows), len(rows) / MAX_ROWS)
    parts = list(product(row_slices, _split_range(len(headers), width / MAX_WIDTH_CHARACTERS)))
    for number, slices in enumerate(parts, 1):
        yield table.title + f" (part {number} of {len(parts)})" * (len(parts) > 1), _render_tabular(table, *slices)


def _render_float(table: Table, title: str, tabular: str, config: ReportConfig, number: int) -> str:
    paragraphs = [" ".join(table.caption)] * config.provenance + table.footnotes
    return _render_comments([] if config.provenance else table.caption) + _FLOAT_TEMPLATE % {
        "environment": config.environment,
        "placement": "tp" if config.environment == "table*" else "htbp",
        "title": escape_latex(title + "." * (not title.endswith((".", "!", "?")))),
        "label": rf"\label{{{config.label}{f'-{number}' * (number > 1)}}}" if config.label else "",
        "tabular": tabular,
        "notes": _NOTES_TEMPLATE % "\\par\n".join(map(_render_paragraph, paragraphs)) if paragraphs else "",
    }


def _render_tabular(table: Table, row_slice: slice = slice(None), columns: slice = slice(None)) -> str:
    label_headers, headers, rows = table.get_printed_grid()
    lines = [[*map(escape_latex, labels), *map(_render_entry, row[columns])] for labels, row in rows[row_slice]]
    group_row = _render_group_headers(table.group_headers[columns], len(label_headers))
    return _TABULAR_TEMPLATE % {
        "columns": "l" * len(label_headers) + "r" * len(headers[columns]),
        "header": group_row + " & ".join(map(escape_latex, [*label_headers, *headers[columns]])),
        "body": " \\\\\n".join(map(" & ".join, lines)),
    }


def _render_group_headers(group_headers: list[str], label_count: int) -> str:
    """Return a row that names each column group, with a rule below each name."""
    cells, rules, end = [""] * label_count, [], label_count
    for header, members in groupby(group_headers):
        start, end = end, end + len(list(members))
        cells.append(rf"\multicolumn{{{end - start}}}{{c}}{{{escape_latex(header)}}}")
        rules.append(rf"\cmidrule(lr){{{start + 1}-{end}}}")
    return f"{' & '.join(cells)} \\\\\n{''.join(rules)}\n" if rules else ""


def _render_comments(sentences: list[str]) -> str:
    return "".join(f"% {sanitize_text(sentence)}\n" for sentence in sentences)


def _split_range(length: int, min_part_count: float) -> list[slice]:
    size = math.ceil(length / math.ceil(min_part_count))
    return [slice(start, start + size) for start in range(0, length, size)]


def _render_entry(entry: Entry) -> str:
    text = escape_latex(entry.text)
    if entry.value is not None:
        text = text.replace("-", r"\ensuremath{-}")
    if entry.worse_marker:  # zero width, so that the decimal points stay aligned
        text += rf"\rlap{{{escape_latex(entry.worse_marker)}}}"
    return rf"\textbf{{{text}}}" if entry.is_best else text if entry.status == "ok" else rf"\textit{{{text}}}"


def _render_paragraph(text: str) -> str:
    """Allow line breaks inside long words, such as a path in an error message, which would overflow the page."""
    return r"\allowbreak{}".join(map(escape_latex, filter(None, re.split(rf"(\S{{{MAX_WORD_LENGTH}}})(?=\S)", text))))


def escape_latex(text: str) -> str:
    """Return ASCII LaTeX source that typesets `text` literally."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", sanitize_text(text)))).replace("--", "-{}-{}")


def _escape_character(character: str) -> str:
    if character in _COMMANDS or character.isascii():
        return _COMMANDS.get(character, character)
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return rf"\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"  # pdflatex has no glyph for this character
