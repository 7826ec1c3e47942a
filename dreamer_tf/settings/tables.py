"""Reads CSV tables as spreadsheets and loggers save them."""

import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from dreamer_tf.errors import UsageError
from dreamer_tf.settings.files import MOST_BYTES, reading

Row = tuple[int, list[str]]  # A line's number, and its cells.

_HEAD = 100  # The lines from which the separator and the decimal mark are inferred.
_SEPARATORS = ";\t|,"
_THOUSANDS = {".": ", \xa0\u202f'", ",": ". \xa0\u202f'"}  # By decimal mark.
_NUMBERS = {
    mark: re.compile(rf"[-+−]?([1-9]\d?\d?([{others}]\d\d\d)+|\d+)([{mark}]\d+)?([eE][-+]?\d+)?")
    for mark, others in _THOUSANDS.items()
}


def csv_rows(path: Path) -> Iterator[Row]:
    """Yields the column names, and then each row that is not blank. An empty file yields nothing.

    Titles above the names, units below them and comments are skipped. Cells are stripped, and
    numbers are spelt as `float` reads them. A row may have fewer cells than there are names. Empty
    cells beyond the last name are dropped.

    Raises:
        UsageError: The file is not a table, or has a number that can be read in two ways.
    """
    lines = _lines(path)
    head = list(itertools.islice(lines, _HEAD))
    tables = {separator: list(_split(path, head, separator)) for separator in _SEPARATORS}
    separator = max(tables, key=lambda each: _fit(tables[each]))
    if not (rows := tables[separator]):
        return
    start, names = _header(path, rows)
    yield start, names
    readings = [_readings(cell) for line, cells in rows if line > start for cell in cells]
    marks = {mark for each in readings if len(each) == 1 for mark in each}
    unusual = re.compile("[.,−]" if "," in marks else "[,−\xa0\u202f']|[0-9] [0-9]")
    body = _split(path, itertools.chain(head, lines), separator)
    for line, cells in itertools.dropwhile(lambda row: row[0] <= start or _is_text(row[1]), body):
        if cells[0].startswith(("#", "```")) and len(cells) != len(names):
            continue
        if unusual.search(";".join(cells)):
            cells = [_plain(cell, marks, f"Line {line} of {path}") for cell in cells]
        yield line, cells if any(cells[len(names) :]) else cells[: len(names)]


def _lines(path: Path) -> Iterator[str]:
    # Numbers are the same in every code page, so a note in another one does no harm.
    with reading(path), path.open(encoding="utf-8-sig", errors="backslashreplace") as file:
        for line in iter(functools.partial(file.readline, MOST_BYTES), ""):
            if len(line) == MOST_BYTES:
                raise UsageError(f"A line of {path} is larger than the limit of 1 MiB.")
            yield line


def _split(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UsageError(f"{path} is not valid CSV, in line {reader.line_num}: {error}.") from None


def _fit(rows: Sequence[Row]) -> tuple[int, int]:
    """Ranks a separator by how many numbers it gives, and then by how many cells."""
    cells = [cell for _, row in rows for cell in row]
    return sum(map(bool, map(_readings, cells))), len(cells)


def _header(path: Path, rows: Sequence[Row]) -> Row:
    """Returns the first row with the most distinct words. One wider than the data ranks lower."""
    width = max((len(cells) for _, cells in rows if not _is_text(cells)), default=len(rows[-1][1]))

    def rank(row: Row) -> tuple[bool, int, bool]:
        words = len({cell for cell in row[1] if cell and not _readings(cell)})
        return words > 1, words - 2 * max(words - width, 0), not row[1][0].startswith("#")

    line, names = best = max(rows, key=rank)
    if "\0" in "".join(names):
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    if not rank(best)[0]:
        raise UsageError(
            f"{path} has no line of column names, separated by commas, semicolons or tabs."
        )
    return line, [names[0].lstrip("# "), *names[1:]]  # NumPy writes them as a comment.


def _is_text(cells: Sequence[str]) -> bool:
    return not any(re.match(r"(?i)[-+−]?([.,]?\d|nan$|inf$)", cell) for cell in cells)


def _readings(cell: str) -> dict[str, str]:
    """Maps each decimal mark with which the cell is a number to that number's Python spelling."""
    return {
        mark: re.sub(f"[{_THOUSANDS[mark]}]", "", cell).replace(mark, ".").replace("−", "-")
        for mark, number in _NUMBERS.items()
        if number.fullmatch(cell)
    }


def _plain(cell: str, marks: Collection[str], place: str) -> str:
    """Respells a number. One such as 1,234 takes the decimal mark that the file's others show."""
    readings = _readings(cell)
    if len({*readings.values()}) < 2:
        return next(iter(readings.values()), cell)
    if len(marks) != 1 and "," in cell:
        raise UsageError(
            f"{place} has {cell}, which could be {' or '.join(readings.values())}. Save the file "
            "with decimal points, and with no thousands separator."
        )
    return readings["." if "." in marks or not marks else ","]
