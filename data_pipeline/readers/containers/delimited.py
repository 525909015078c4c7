"""CSV files, with commas, tabs, semicolons or bars between their cells."""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TextIO

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.columns import Columns, by_number
from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.containers.headers import HEADER_WITHIN_ROWS, Row, RowRecords, is_header
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines, open_text
from pangu_dialogue.data_pipeline.readers.frames import Frame
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.readers.sources import SourceFile

_DELIMITERS = ("\t", ",", ";", "|")


def first_rows(lines: Iterable[tuple[int, str]], delimiter: str) -> list[list[str]]:
    """The readable rows among those that could be the header."""
    return [cells for _, cells in islice(csv_rows(lines, delimiter), HEADER_WITHIN_ROWS) if isinstance(cells, list)]


def find_delimiter(lines: Sequence[tuple[int, str]], fits: Callable[[list[list[str]]], bool]) -> str | None:
    """The first delimiter under which `fits` accepts the first rows.

    Not `csv.Sniffer`: it fails on about half of the tables that have a title above their header.
    """
    return next((delimiter for delimiter in _DELIMITERS if (rows := first_rows(lines, delimiter)) and fits(rows)), None)


def escapes_with_backslash(lines: Iterable[tuple[int, str]], delimiter: str) -> bool:
    r"""Whether a quote in a cell is written \" (as by MySQL, Spark and R) and not "" (as by spreadsheets).

    That needs a \" in the middle of a cell, since one at the end may be a path such as "C:\". Any quote without
    its backslash inside a cell rules it out.
    """
    edge = re.escape(delimiter)
    escaped = re.compile(rf'\\"(?! *(?:{edge}|$))')
    bare_in_cell = re.compile(rf'[^{edge} ] *"(?! *(?:{edge}|$))')
    has_escaped = has_backslash = has_bare = False
    for _, line in lines:
        if '"' in line:
            rest = re.sub(r"\\.", "_", line)
            if bare_in_cell.search(rest):
                return False
            has_escaped |= bool(escaped.search(line))
            has_backslash |= '\\"' in line
            has_bare |= '"' in rest
    return has_escaped or (has_backslash and not has_bare)


def csv_rows(lines: Iterable[tuple[int, str]], delimiter: str, *, backslashes: bool = False) -> Iterator[Row]:
    """The rows that hold anything, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    remaining = iter(lines)
    row_lines: list[tuple[int, str]] = []
    to_reread: deque[tuple[int, str]] = deque()
    escape = re.compile(rf'(\\(?:["\\{re.escape(delimiter)}]|$))|\\')

    def feed() -> Iterator[str]:
        while line := to_reread.popleft() if to_reread else next(remaining, None):
            row_lines.append(line)
            # The csv module would also drop the backslash of C:\temp.
            text = escape.sub(lambda match: match[1] or "\\\\", line[1]) if backslashes else line[1]
            yield text.replace("\r", " ") + "\n"

    escapechar = "\\" if backslashes else None
    new_reader = partial(csv.reader, delimiter=delimiter, escapechar=escapechar, strict=True, skipinitialspace=True)
    reader = new_reader(feed())
    while True:
        row_lines.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A stray quote has swallowed the lines after it. Blame its line, and read the others again.
            to_reread.extendleft(reversed(row_lines[1:]))
            reader = new_reader(feed())
            number, line = row_lines[0]
            if '\\"' in line and not backslashes:
                yield number, BadRecord('it writes a quote as \\", and other rows do not. Write it as ""')
                continue
            if line.count('"') % 2 or '\\"' in line:
                yield number, BadRecord("a quote is not closed, or the file is cut short")
                continue
            cells = line.split(delimiter)  # The quotes are part of the text, as in "红楼梦"好看吗.
        if any(cells := [cell.strip() for cell in cells]):
            yield row_lines[0][0], cells


def file_rows(source: SourceFile, encoding: str, delimiter: str) -> Iterator[Row]:
    with open_text(source, encoding) as text:
        has_backslash = any("\\" in chunk for chunk in iter(partial(text.read, 2**20), ""))
    with open_text(source, encoding) as text:
        backslashes = has_backslash and escapes_with_backslash(numbered_lines(text, source), delimiter)
    with open_text(source, encoding) as text:
        yield from csv_rows(numbered_lines(text, source), delimiter, backslashes=backslashes)


def unquoted_line_frames(text: TextIO, place: object, *, backslashes: bool) -> Iterator[Frame]:
    """Tab-separated lines that a program saved, without the quotes that it put around cells."""
    for line, cells in csv_rows(numbered_lines(text, place), "\t", backslashes=backslashes):
        if isinstance(cells, BadRecord):
            yield line, None, cells
        else:
            yield line, None, "\t".join(cell.replace("\t", " ") for cell in cells)


@dataclass(frozen=True)
class CsvContainer(Container):
    encoding: str
    delimiter: str
    columns: Columns | None

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        rows, header = file_rows(source, self.encoding, self.delimiter), None
        if not by_number(self.columns):
            candidates = (cells for _, cells in islice(rows, HEADER_WITHIN_ROWS) if isinstance(cells, list))
            if not (header := next((cells for cells in candidates if is_header(cells, self.columns)), None)):
                return
        records = RowRecords(header)
        for line, cells in rows:
            if isinstance(cells, BadRecord):
                yield line, None, cells
            elif header and any(cells[len(header) :]):
                yield line, None, BadRecord(f"it has {len(cells)} cells under a header of {len(header)}")
            elif record := records.record(cells):
                yield line, None, record
