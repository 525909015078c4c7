"""CSV, and text with tabs, semicolons or bars between its cells."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TextIO

from pangu_dialogue.data_pipeline.readers.containers.headers import HEADER_WITHIN_ROWS, RowRecords, by_number, is_header
from pangu_dialogue.data_pipeline.readers.containers.lines import Frame
from pangu_dialogue.data_pipeline.readers.containers.text import numbered_lines, open_text
from pangu_dialogue.data_pipeline.readers.layouts.base import faulty_record
from pangu_dialogue.data_pipeline.readers.layouts.common import Columns
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.readers.sources import Source

DELIMITERS = ("\t", ",", ";", "|")

# A row's number, and its cells or why it has none.
Row = tuple[int, list[str] | str]


def escapes_with_backslash(lines: Iterable[tuple[int, str]], delimiter: str) -> bool:
    r"""Whether a quote in a cell is written \" (as by MySQL, Spark and R) and not "" (as by spreadsheets).

    It takes a \" that cannot end a cell, as the one in "C:\" does, and no quote in a cell without its backslash.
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
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()
    escape = re.compile(rf'(\\(?:["\\{re.escape(delimiter)}]|$))|\\')

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(remaining, None):
            taken.append(line)
            # The csv module would also drop the backslash of C:\temp.
            text = escape.sub(lambda match: match[1] or "\\\\", line[1]) if backslashes else line[1]
            yield text.replace("\r", " ") + "\n"

    escapechar = "\\" if backslashes else None
    new_reader = partial(csv.reader, delimiter=delimiter, escapechar=escapechar, strict=True, skipinitialspace=True)
    reader = new_reader(feed())
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            # A stray quote has swallowed the lines after it. Only its own line is at fault.
            again.extendleft(reversed(taken[1:]))
            reader = new_reader(feed())
            number, line = taken[0]
            if '\\"' in line and not backslashes:
                yield number, 'it writes a quote as \\", and other rows do not. Write it as ""'
                continue
            if line.count('"') % 2 or '\\"' in line:
                yield number, "a quote is not closed, or the file is cut short"
                continue
            cells = line.split(delimiter)  # The quotes are the writer's own, as in "红楼梦"好看吗.
        if any(cells := [cell.strip() for cell in cells]):
            yield taken[0][0], cells


def file_rows(source: Source, encoding: str, delimiter: str) -> Iterator[Row]:
    with open_text(source, encoding) as text:
        has_backslash = any("\\" in chunk for chunk in iter(partial(text.read, 2**20), ""))
    with open_text(source, encoding) as text:
        backslashes = has_backslash and escapes_with_backslash(numbered_lines(text, source), delimiter)
    with open_text(source, encoding) as text:
        yield from csv_rows(numbered_lines(text, source), delimiter, backslashes=backslashes)


def unquoted_line_frames(text: TextIO, place: object, *, backslashes: bool) -> Iterator[Frame]:
    """Tab-separated lines that a program saved, without the quotes that it put around cells."""
    for line, cells in csv_rows(numbered_lines(text, place), "\t", backslashes=backslashes):
        yield (
            line,
            None,
            faulty_record(cells) if isinstance(cells, str) else "\t".join(c.replace("\t", " ") for c in cells),
        )


@dataclass(frozen=True)
class CsvContainer:
    encoding: str
    delimiter: str
    columns: Columns | None
    names_splits: bool = False
    companions: Sequence[Source] = ()

    def frames(self, source: Source) -> Iterator[Frame]:
        rows, header = file_rows(source, self.encoding, self.delimiter), None
        if not by_number(self.columns):
            candidates = (cells for _, cells in islice(rows, HEADER_WITHIN_ROWS) if not isinstance(cells, str))
            if not (header := next((cells for cells in candidates if is_header(cells, self.columns)), None)):
                return
        records = RowRecords(header)
        for line, cells in rows:
            if isinstance(cells, str):
                yield line, None, faulty_record(cells)
            elif header and any(cells[len(header) :]):
                yield line, None, faulty_record(f"it has {len(cells)} cells under a header of {len(header)}")
            elif record := records.record(cells):
                yield line, None, record
