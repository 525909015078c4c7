"""CSV, xlsx and Parquet. Each row becomes a JSON record, so that the same layouts read it."""

import csv
import json
import warnings
import zipfile
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, time
from functools import partial
from itertools import islice
from typing import Any, TextIO

import orjson

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.reading.common_layouts import Columns, qa_keys
from pangu_dialogue.data_pipeline.reading.encoding import detect_encoding, numbered_lines, open_text, record_too_large
from pangu_dialogue.data_pipeline.reading.frames import Frame
from pangu_dialogue.data_pipeline.reading.layouts import faulty_record, plain_name
from pangu_dialogue.data_pipeline.reading.limits import MAX_RECORD_CHARS, expansion_limit
from pangu_dialogue.data_pipeline.reading.sources import (
    ZIP_MAGIC,
    Source,
    check_expansion,
    split_in_name,
    too_expansive,
)
from pangu_dialogue.errors import CorpusError, first_line

DELIMITERS = ("\t", ",", ";", "|")
# Titles and notes may stand above the header.
HEADER_WITHIN_ROWS = 30
NAME_THE_COLUMNS = (
    "Add a header such as question,answer or 问题,答案, or name the two columns with `data clean --columns`, "
    "by header or by number (--columns 1,2)."
)
_ALPACA_NAMES = ("instruction", "input", "output", "system")

# A row's number, and its cells or why it has none.
Row = tuple[int, list[str] | str]


def by_number(columns: Columns | None) -> bool:
    return columns is not None and all(column.isdecimal() for column in columns)


def is_header(cells: Sequence[str], columns: Columns | None) -> bool:
    return len(cells) > 1 and all(qa_keys(tuple(cells), columns)[:2])


def _keys(header: Sequence[str]) -> list[str]:
    """A repeated header gets a suffix, so that it is reported as a rival instead of overwriting the first."""
    keys, seen = [], Counter[str]()
    for cell in header:
        key = plain_name(cell) if plain_name(cell) in _ALPACA_NAMES else cell
        seen[key] += 1
        keys.append(key if seen[key] == 1 else f"{key} ({seen[key]})")
    return keys


def _records(rows: Iterator[Row], columns: Columns | None, *, check_width: bool) -> Iterator[tuple[int, str]] | None:
    """The rows below the header as JSON, or None if there is no header."""
    header: list[str] | None = None
    if not by_number(columns):
        candidates = (cells for _, cells in islice(rows, HEADER_WITHIN_ROWS) if not isinstance(cells, str))
        header = next((cells for cells in candidates if is_header(cells, columns)), None)
        if header is None:
            return None

    def records() -> Iterator[tuple[int, str]]:
        keys = _keys(header) if header else []
        for number, cells in rows:
            if isinstance(cells, str):
                yield number, faulty_record(cells)
            elif header is None:
                if not is_header(cells, None):
                    yield number, _as_json({str(place): cell for place, cell in enumerate(cells, start=1)})
            elif check_width and any(cells[len(header) :]):
                yield number, faulty_record(f"it has {len(cells)} cells under a header of {len(header)}")
            elif cells != header:  # Files that were joined end to end repeat it.
                yield number, _as_json(dict(zip(keys, [*cells, *[""] * len(keys)], strict=False)))

    return records()


def _as_json(record: dict[str, str]) -> str:
    return json.dumps(record, ensure_ascii=False)


def csv_rows(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Row]:
    """The rows that hold anything, each with the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS))
    remaining = iter(lines)
    taken: list[tuple[int, str]] = []
    again: deque[tuple[int, str]] = deque()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(remaining, None):
            taken.append(line)
            yield line[1].replace("\r", " ") + "\n"

    new_reader = partial(csv.reader, delimiter=delimiter, strict=True, skipinitialspace=True)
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
            if taken[0][1].count('"') % 2:
                yield taken[0][0], "a quote is not closed, or the file is cut short"
                continue
            cells = taken[0][1].split(delimiter)  # The quotes are the writer's own, as in "红楼梦"好看吗.
        if any(cells := [cell.strip() for cell in cells]):
            yield taken[0][0], cells


def unquoted_line_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Tab-separated lines that a spreadsheet saved, without the quotes that it put around cells."""
    for line, cells in csv_rows(numbered_lines(text, place), "\t"):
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
        with open_text(source, self.encoding) as text:
            rows = csv_rows(numbered_lines(text, source), self.delimiter)
            for line, record in _records(rows, self.columns, check_width=True) or ():
                yield line, None, record


@contextmanager
def _reading(source: Source, kind: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About styles that we don't read.
            yield
    except CorpusError:
        raise
    except Exception as error:  # These parsers raise many kinds of error for a damaged file.
        raise CorpusError(
            f"{source}: it does not read as {kind} ({first_line(error)}). It may be cut short. Save it again."
        ) from None


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value).replace("_x000D_", "").replace("\r\n", "\n").strip()


@dataclass(frozen=True)
class XlsxContainer:
    """Every sheet that has a header is read, and one called train, valid or test is that split."""

    columns: Columns | None
    names_splits: bool = True
    companions: Sequence[Source] = ()

    def frames(self, source: Source) -> Iterator[Frame]:
        with _workbook(source) as (sheets, allowance):
            without_header, found = [], False
            for sheet in sheets:
                if next(_sheet_rows(sheet), None) is None:
                    continue
                records = _records(_sheet_rows(sheet), self.columns, check_width=False)
                if records is None:
                    without_header.append(sheet.title)
                found |= records is not None
                for row, record in records or ():
                    allowance = _spend(allowance, record, source, row)
                    yield row, split_in_name(sheet.title), record
        if without_header and not found:
            raise CorpusError(f"{source}: no sheet has a question and an answer column. {NAME_THE_COLUMNS}")
        for title in without_header:
            warn(f"{source}: the sheet {title} has no question and answer columns, so it was not read.")


@contextmanager
def _workbook(source: Source) -> Iterator[tuple[Sequence[Any], int]]:
    """Its sheets, and how many characters they may hold."""
    from openpyxl import load_workbook  # Slow to import.

    with source.open_seekable() as file, _reading(source, "xlsx"):
        check_expansion(zipfile.ZipFile(file), source)
        allowance = expansion_limit(file.seek(0, 2))
        yield load_workbook(file, read_only=True, data_only=True).worksheets, allowance


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would silently cut the sheet.
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        if any(cells := list(map(_cell_text, values))):
            yield number, cells


def readings_as_table(source: Source) -> Iterator[tuple[str | None, Iterable[Row]]]:
    """For small tables that are no corpus: each sheet of a workbook with its title, or a text under each delimiter."""
    with source.open() as stream:
        is_workbook = stream.read(len(ZIP_MAGIC)) == ZIP_MAGIC
    if not is_workbook:
        for delimiter in DELIMITERS:
            with open_text(source, detect_encoding(source)) as text:
                yield None, csv_rows(numbered_lines(text, source), delimiter)
        return
    with _workbook(source) as (sheets, allowance):
        for sheet in sheets:
            rows = []
            for number, cells in _sheet_rows(sheet):
                allowance = _spend(allowance, "".join(cells), source, number)
                rows.append((number, cells))
            if rows:
                yield sheet.title, rows


def _spend(allowance: int, record: str, source: Source, row: int) -> int:
    """Both formats store a repeated text once, so their true size shows only as they are read."""
    if len(record) > MAX_RECORD_CHARS:
        raise record_too_large(source, row)
    if len(record) > allowance:
        raise too_expansive(source)
    return allowance - len(record)


@dataclass(frozen=True)
class ParquetContainer:
    names_splits: bool = False
    companions: Sequence[Source] = ()

    def frames(self, source: Source) -> Iterator[Frame]:
        from pyarrow.parquet import ParquetFile  # Slow to import.

        with source.open_seekable() as file, _reading(source, "Parquet"):
            allowance = expansion_limit(file.seek(0, 2))
            table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            if (
                sum(table.metadata.row_group(group).total_byte_size for group in range(table.num_row_groups))
                > allowance
            ):
                raise too_expansive(source)
            rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                record = orjson.dumps(row, default=str).decode()
                allowance = _spend(allowance, record, source, number)
                yield number, None, record
