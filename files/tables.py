"""Tables of numbers, as spreadsheets and scripts save them."""

import csv
import re
import statistics
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from .archives import read_unpacked
from .reading import FileError, decode_text

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.ASCII | re.I)
_ASIDE = re.compile(r"\s*(#+(\s|$)|```)")  # a comment or a fence, but not a spreadsheet's #DIV/0!
_NOTE = re.compile(r"(?!(n/?a|null|none)$)[^\W\d]\D*$", re.I)  # words, but not a missing number
_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
MAX_LINES, MAX_LINE_CHARACTERS = 1 << 23, 1 << 20
_PREAMBLE = 50  # lines before the first row of numbers


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.replace('"', "").split()
    return [x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def read_table(
    path: Path, dtype: DTypeLike = np.float32, labelled: bool = False
) -> tuple[list[str], np.ndarray]:
    """The column names, if there is a header, and the rows.

    It takes commas, semicolons, tabs, bars or spaces, and passes over titles, empty rows and a
    last column of words. If `labelled`, a first column of words, or of row numbers under a blank or
    `id`, is left out too.
    """
    text = decode_text(path, read_unpacked(path)).replace("\N{MINUS SIGN}", "-")
    if text.count("\n") > MAX_LINES:
        raise FileError(f"{path} has more than the limit of {MAX_LINES:,} lines: save it as .npy")
    if text.lstrip()[:1] == "<":
        raise FileError(f"{path} is an HTML page, not a table")
    lines = [
        (n, x)
        for n, x in enumerate(text.split("\n"), 1)
        if x.strip(' \t,;|"') and not _ASIDE.match(x)
    ]
    if not lines:
        raise FileError(f"{path} is empty")
    if (longest := max(lines, key=lambda line: len(line[1])))[1][MAX_LINE_CHARACTERS:]:
        limit = f"the limit of {MAX_LINE_CHARACTERS:,} characters"
        raise FileError(f"{path}, line {longest[0]}: it is longer than {limit}")
    widest = max((line for _, line in lines[:_PREAMBLE]), key=len)
    marks = [mark for mark in "\t;|," if mark in widest.strip()] or [" "]
    delimiter = next((mark for mark in marks if mark in lines[:_PREAMBLE][-1][1]), marks[0])
    try:
        if labelled:
            lines = _without_labels(lines, delimiter)
        lines = _without_notes(lines, delimiter)
        first, names = _find_start(path, [_cells(line, delimiter) for _, line in lines[:_PREAMBLE]])
    except csv.Error as error:
        raise FileError(f"{path} is not a table: {error}") from None
    rows = [
        line.strip(" " + delimiter) if line[:1] == " " else line.rstrip(" " + delimiter)
        for _, line in lines[first:]
    ]
    rows = [
        row.replace('"', "") if delimiter == "," else row.replace('"', "").replace(",", ".")
        for row in rows
    ]
    separator = None if delimiter == " " else delimiter
    try:
        if not all(rows):  # NumPy would pass over it.
            raise ValueError("a row has a label and no values")
        values = np.loadtxt(rows, dtype, delimiter=separator, comments=None, ndmin=2)
    except ValueError as error:
        raise FileError(f"{path}{_fault(lines[first:], rows, separator) or f': {error}'}") from None
    if names and len(names) != values.shape[1]:
        raise FileError(
            f"{path} has {len(names)} names in its header and {values.shape[1]} columns"
        )
    return names, values


def _top_rows(lines: list[tuple[int, str]], delimiter: str) -> list[list[str]]:
    """Those of the commonest width, which leaves titles out."""
    top = [_cells(line, delimiter) for _, line in lines[:_PREAMBLE]]
    width = statistics.mode(len(cells) for cells in reversed(top))
    return [cells for cells in top if len(cells) == width]


def _without_notes(lines: list[tuple[int, str]], delimiter: str) -> list[tuple[int, str]]:
    lasts = [cells[-1] for cells in _top_rows(lines, delimiter) if len(cells) > 1]
    if not any(map(_NOTE.match, lasts[1:])) or any(map(_NUMBER.fullmatch, lasts)):
        return lines

    def shortened(line: str) -> str:
        if delimiter == " ":
            return line.rsplit(None, 1)[0]
        return delimiter.join(_cells(line, delimiter)[:-1] or [line])

    return [(n, shortened(line)) for n, line in lines]


def _without_labels(lines: list[tuple[int, str]], delimiter: str) -> list[tuple[int, str]]:
    top = _top_rows(lines, delimiter)
    width, firsts = len(top[0]), [cells[0] for cells in top if cells] or [""]
    words = sum(not _NUMBER.fullmatch(cell) for cell in firsts[1:])
    numbered = firsts[0].lower() in _ROW_NUMBERS and all(cell.isdigit() for cell in firsts[1:])
    if width < 2 or not (numbered or 2 * words > len(firsts) - 1):
        return lines
    mark = r"\s" if delimiter == " " else re.escape(delimiter)
    label = re.compile(rf' *("([^"]|"")*" *|[^{mark}]*){mark}')
    return [(n, line[found.end() :] if (found := label.match(line)) else line) for n, line in lines]


def _find_start(path: Path, lines: list[list[str]]) -> tuple[int, list[str]]:
    for cells in lines:
        while cells and not cells[-1]:
            cells.pop()
    width = max(map(len, lines))
    for index, cells in enumerate(lines):
        numbers = sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)
        # pandas numbers the columns that have no name.
        counts = any(
            cells[k:] == list(map(str, range(j, j + len(cells) - k)))
            for k in (0, 1, 2)
            for j in (0, 1)
        )
        below = lines[index + 1 : index + 2]
        fractions = any(all(re.search("[.,]", cell) for cell in row) for row in below)
        if 2 * numbers > width and not (counts and (width > 8 or fractions and _counts(cells))):
            above = lines[index - 1] if index else []
            return index, above if 2 * len(above) > width else []
    raise FileError(f"{path} has no row of numbers in its first {_PREAMBLE} lines")


def _counts(cells: list[str]) -> bool:
    return cells == list(map(str, range(len(cells))))


def _fault(lines: list[tuple[int, str]], rows: list[str], separator: str | None) -> str:
    width = len(rows[0].split(separator))
    for (number, _), row in zip(lines, rows, strict=True):
        cells = row.split(separator)
        if len(cells) != width:
            short = ": the file may be truncated" * (number == lines[-1][0])
            return f", line {number}: {len(cells)} values, where other rows have {width}{short}"
        if not (row.isascii() and row.replace(separator or " ", "").isdigit()) or "" in cells:
            for cell in cells:
                if not _NUMBER.fullmatch(cell.strip()):
                    return f", line {number}: {cell[:30]!r} is not a number"
    return ""
