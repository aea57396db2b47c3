"""Tables of numbers, as spreadsheets and scripts save them."""

import csv
import itertools
import re
import statistics
import warnings
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from .archives import read_unpacked
from .reading import FileError, decode_text, read_text

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.ASCII | re.I)
_ASIDE = re.compile(r"\s*(#+(\s|$)|```)")  # a comment or a fence, but not a spreadsheet's #DIV/0!
_MISSING = re.compile(r"<?n/?a>?|null|none|missing|[-?.]*|#[a-z/0]+[!?]?", re.I)
# Such as "tall" or "cluster 3", but not a number in disguise, such as "USD 1.50" or "x=3".
_WORDS = re.compile(rf"(?!({_MISSING.pattern})$|.*(\d[.,]\d|= *-?\d))[^\W\d]", re.I)
_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A)|^\s*```|^sep=")  # also after a row, and Excel's hint
_QUOTED_COMMA = re.compile(r'"[-+]?\d+,\d[^"]*",|,"[-+]?\d+,\d[^"]*"')  # in one cell of several
_MINUS = "\N{MINUS SIGN}"
_ROW_NUMBERS = ("", "id", "index", "unnamed: 0")
MAX_LINES, MAX_LINE_CHARACTERS = 1 << 23, 1 << 20
_PREAMBLE = 50  # lines before the first row of numbers

Lines = list[tuple[int, str]]  # each with its number


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        return line.replace('"', "").split()
    return [x.strip() for x in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def read_table(
    path: Path, dtype: DTypeLike = np.float32, labelled: bool = False
) -> tuple[list[str], np.ndarray]:
    """The column names, if there is a header, and the rows.

    It takes commas, semicolons, tabs, bars or spaces, and passes over titles, empty rows and a
    last column of words. If `labelled`, every column of words is left out, and so are row numbers
    under a blank or `id`.
    """
    text = decode_text(path, read_unpacked(path)).replace(_MINUS, "-")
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
    as_saved = dict(lines[:_PREAMBLE])
    try:
        lines = _without_text(lines, delimiter, labelled)
        first, names = _find_start(path, [line for _, line in lines[:_PREAMBLE]], delimiter)
        top = lines[first - bool(names)][0]
        _tell_if_ambiguous(path, top, _cells(as_saved[top], delimiter), bool(names))
    except csv.Error as error:
        raise FileError(f"{path} is not a table: {error}") from None
    values = _numbers(path, lines[first:], delimiter, dtype)
    if names and len(names) != values.shape[1]:
        raise FileError(
            f"{path} has {len(names)} names in its header and {values.shape[1]} columns"
        )
    return names, values


def read_matrices(path: Path) -> list[tuple[str, np.ndarray]]:
    """Tables without headers, with blank lines between them. Each comes with its first line."""
    blocks: list[Lines] = [[]]
    for number, line in enumerate(read_text(path).replace(_MINUS, "-").split("\n"), 1):
        if row := _REMARK.split(line)[0].replace('"', "").rstrip(" \t,;").strip():
            blocks[-1].append((number, row if ";" in row else re.sub(r"\s*,\s*|\s+", ";", row)))
        elif not _REMARK.search(line):
            blocks.append([])
    return [(f"line {x[0][0]}", _numbers(path, x, ";", np.float64)) for x in blocks if x]


def _numbers(path: Path, lines: Lines, delimiter: str, dtype: DTypeLike) -> np.ndarray:
    """Where commas do not separate the cells, they are decimal commas."""
    for number, line in lines if delimiter == "," else ():
        if '"' in line and (found := _QUOTED_COMMA.search(line)):
            raise FileError(
                f"{path}, line {number}: {found[0].strip(',')} is ambiguous, as its comma may mark "
                "decimals or thousands: save the table with decimal points, or with semicolons"
            )
    ends, point = " " + delimiter, "," if delimiter == "," else "."
    rows = [line.strip(ends) if line[:1] == " " else line.rstrip(ends) for _, line in lines]
    rows = [row.replace('"', "").replace(",", point) for row in rows]
    separator = None if delimiter == " " else delimiter
    try:
        if not all(rows):  # NumPy would pass over it.
            raise ValueError("a row has a label and no values")
        return np.loadtxt(rows, dtype, delimiter=separator, comments=None, ndmin=2)
    except ValueError as error:
        raise FileError(f"{path}{_fault(lines, rows, separator) or f': {error}'}") from None


def _top_rows(lines: Lines, delimiter: str) -> list[list[str]]:
    """Those of the commonest width, which leaves titles out."""
    top = [_cells(line, delimiter) for _, line in lines[:_PREAMBLE]]
    width = statistics.mode(len(cells) for cells in reversed(top))
    return [cells for cells in top if len(cells) == width]


def _label_columns(top: list[list[str]]) -> set[int]:
    """Row numbers, and the label that opens a row. A few labels may be numbers, such as 1984."""
    if len(top[0]) < 2:
        return set()
    heading, *firsts = (cells[0] for cells in top)
    numbered = heading.lower() in _ROW_NUMBERS and all(cell.isdigit() for cell in firsts)
    if not numbered:
        return {0} if 2 * sum(not _is_value(cell) for cell in firsts) > len(firsts) else set()
    words = sum(bool(_WORDS.match(cells[1])) for cells in top[1:])
    return {0, 1} if words > 1 and 2 * words > len(firsts) else {0}


def _text_columns(top: list[list[str]]) -> set[int]:
    """Those with words and no number, so that a mistyped number does not hide its column."""
    rows = [cells for cells in top if any(map(_NUMBER.fullmatch, cells))]
    return {
        index
        for index, column in enumerate(zip(*rows, strict=True))
        if any(map(_WORDS.match, column)) and not any(map(_NUMBER.fullmatch, column))
    }


def _without_text(lines: Lines, delimiter: str, labelled: bool) -> Lines:
    top = _top_rows(lines, delimiter)
    unwanted = _text_columns(top) if len(lines) > 1 else set()
    if labelled:
        unwanted |= _label_columns(top)
    else:
        unwanted -= set(range(max(len(_trimmed(cells)) for cells in top) - 1))
    if not unwanted:
        return lines
    mark = r"\s" if delimiter == " " else re.escape(delimiter)
    cell = re.compile(rf' *("([^"]|"")*" *|[^{mark}]*)({mark}|$)')

    def shortened(line: str) -> str:
        cells = list(itertools.islice(cell.finditer(line), max(unwanted) + 1))
        kept = (found[0] for index, found in enumerate(cells) if index not in unwanted)
        return "".join(kept) + line[cells[-1].end() :]

    # A title stands in the first column, and would look like an empty row without it.
    opening = (_cells(line, delimiter) for _, line in lines[:_PREAMBLE])
    numeric = (n for n, cells in enumerate(opening) if any(map(_NUMBER.fullmatch, cells)))
    titles = max(next(numeric, 0) - 1, 0)
    return lines[:titles] + [(number, shortened(line)) for number, line in lines[titles:]]


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that trailing separators make."""
    return cells[: max((n for n, cell in enumerate(cells, 1) if cell), default=0)]


def _is_value(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell))


def _find_start(path: Path, texts: list[str], delimiter: str) -> tuple[int, list[str]]:
    """The first row, which may have a fault, and the header above it."""
    whole = [_cells(text, delimiter) for text in texts]
    lines = [_trimmed(cells) for cells in whole]
    width, has_header = max(map(len, lines)), False
    for index, cells in enumerate(lines):
        numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        is_full, is_fraction = len(whole[index]) >= width, any(map(_is_fraction, numbers))
        is_row = 2 * len(numbers) > width or has_header and bool(numbers)
        is_row |= all(map(_is_value, cells)) and (is_full or is_fraction or has_header)
        is_row |= is_full and is_fraction and (delimiter != " " or cells[0] in numbers)
        if is_row and (
            has_header or not _numbers_columns(cells, lines[index + 1 : index + 2], width)
        ):
            above = lines[index - 1] if index else []
            return index, above if 2 * len(above) > width else []
        has_header = len(cells) == width and (is_row or not numbers)
    raise FileError(f"{path} has no row of numbers in its first {_PREAMBLE} lines")


def _is_fraction(cell: str) -> bool:
    return bool(re.search("[.,]", cell))


def _numbers_columns(cells: list[str], below: list[list[str]], width: int) -> bool:
    """As pandas does with columns that have no name."""
    if width > 8:
        return any(_counts(cells[skipped:], first) for skipped in (0, 1, 2) for first in (0, 1))
    return _counts(cells) and any(all(map(_is_fraction, row)) for row in below)


def _counts(cells: list[str], first: int = 0) -> bool:
    return cells == list(map(str, range(first, first + len(cells))))


def _tell_if_ambiguous(path: Path, number: int, cells: list[str], is_header: bool) -> None:
    if all(map(_NUMBER.fullmatch, cells)) and (is_header or len(cells) > 1 and _counts(cells)):
        warnings.warn(
            f"{path}, line {number} is ambiguous: it may be a row, or a header that numbers the "
            f"columns, as pandas writes. It is taken for a {'header' if is_header else 'row'}; "
            "a header of names settles it",
            stacklevel=3,
        )


def _fault(lines: Lines, rows: list[str], separator: str | None) -> str:
    width = max(statistics.multimode(len(row.split(separator)) for row in rows[:_PREAMBLE]))
    for (number, _), row in zip(lines, rows, strict=True):
        cells = row.split(separator)
        if len(cells) != width:
            short = ": the file may be truncated" * (number == lines[-1][0])
            others = f"the rows {'below' if number == lines[0][0] else 'above'} have {width}"
            return f", line {number}: {len(cells)} values, where {others}{short}"
        if not (row.isascii() and row.replace(separator or " ", "").isdigit()) or "" in cells:
            for cell in cells:
                if not _NUMBER.fullmatch(cell.strip()):
                    return f", line {number}: {cell[:30]!r} is not a number"
    return ""
