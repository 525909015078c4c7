"""xlsx and Parquet files as containers of records."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import IO, TYPE_CHECKING, Any

import orjson

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.containers.headers import (
    HEADER_WITHIN_ROWS,
    NAME_THE_COLUMNS,
    RowRecords,
    by_number,
    is_header,
    text_columns,
)
from pangu_dialogue.data_pipeline.readers.containers.lines import Frame
from pangu_dialogue.data_pipeline.readers.containers.text import record_too_large
from pangu_dialogue.data_pipeline.readers.layouts.base import faulty_record, unwanted_record
from pangu_dialogue.data_pipeline.readers.layouts.common import Columns, is_text_key
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS, expansion_limit
from pangu_dialogue.data_pipeline.readers.sources import Source, check_expansion, too_expansive
from pangu_dialogue.data_pipeline.readers.split_names import splits_in_names
from pangu_dialogue.errors import CorpusError, first_line

if TYPE_CHECKING:
    from pangu_dialogue.data_pipeline.readers.containers.xlsx_sheets import Sheet, SheetRow

_LIST_KEYS = ("turns", "dialog", "dialogue", "messages", "conversations", "conversation", "items", "history", "content")


class Allowance:
    """Both formats store a repeated text once, so their true size shows only as they are read."""

    def __init__(self, source: Source, file: IO[bytes]) -> None:
        self._source, self.chars = source, expansion_limit(file.seek(0, 2))

    def spend(self, record: str, row: int) -> None:
        if len(record) > MAX_RECORD_CHARS:
            raise record_too_large(self._source, row)
        self.chars -= len(record)
        if self.chars < 0:
            raise too_expansive(self._source)


@contextmanager
def _reading(source: Source, kind: str) -> Iterator[None]:
    try:
        yield
    except CorpusError:
        raise
    except Exception as error:  # These parsers raise many kinds of error for a damaged file.
        raise CorpusError(
            f"{source}: it does not read as {kind} ({first_line(error)}). It may be cut short. Save it again."
        ) from None


@contextmanager
def open_workbook(source: Source) -> Iterator[tuple[Sequence["Sheet"], Allowance]]:
    from pangu_dialogue.data_pipeline.readers.containers.xlsx_sheets import read_sheets  # openpyxl is slow to import.

    with source.open_seekable() as file, _reading(source, "xlsx"):
        check_expansion(zipfile.ZipFile(file), source)
        allowance = Allowance(source, file)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About parts that we don't read.
            sheets = read_sheets(file)
        yield sheets, allowance


@dataclass(frozen=True)
class XlsxContainer:
    """Every sheet that has a header is read, and one called train, valid or test is that split."""

    columns: Columns | None
    names_splits: bool = True
    companions: Sequence[Source] = ()

    def frames(self, source: Source) -> Iterator[Frame]:
        without_header, found = [], False
        with open_workbook(source) as (sheets, allowance):
            splits = splits_in_names([sheet.title for sheet in sheets], f"{source}, sheet ")
            for sheet in sheets:
                rows, header = sheet.rows(), None
                if not (first := next(rows, None)):
                    continue
                rows = chain([first], rows)
                if not by_number(self.columns) and not (header := self._header(rows)):
                    without_header.append(sheet.title)
                    continue
                found = True
                for number, record in self._records(sheet, header, rows):
                    allowance.spend(record, number)
                    yield number, splits[sheet.title], record
        if without_header and not found:
            raise CorpusError(f"{source}: no sheet shows a question and an answer column. {NAME_THE_COLUMNS}")
        for title in without_header:
            warn_once(f"{source}: the sheet {title} shows no question and answer columns, so it was not read.")

    def _header(self, rows: Iterator["SheetRow"]) -> "SheetRow | None":
        return next(
            (row for row in islice(rows, HEADER_WITHIN_ROWS) if is_header(self._names(row), self.columns)), None
        )

    def _names(self, header: "SheetRow") -> list[str]:
        """A hidden column loses its name if it would otherwise be learned from."""
        cells = header.cells[: header.width]
        return ["" if cell.is_hidden and is_text_key(cell.stored, self.columns) else cell.stored for cell in cells]

    def _records(
        self, sheet: "Sheet", header: "SheetRow | None", rows: Iterator["SheetRow"]
    ) -> Iterator[tuple[int, str]]:
        """Columns that are not learned from keep their bare values, and may hold errors."""
        names = self._names(header) if header else None
        records, used = RowRecords(names), text_columns(names, self.columns)
        for row in rows:
            texts = [cell.stored for cell in row.cells[: row.width]]
            shown = _shown_columns(row, used, header.number if header else 0)
            texts += [""] * (max((at for at in shown if row.cells[at].shown), default=-1) + 1 - len(texts))
            for column in (column for column in shown if column < len(texts)):
                texts[column] = row.cells[column].shown
            if not (record := records.record(texts)):
                continue
            if sheet.is_hidden or row.is_hidden:
                record = unwanted_record("hidden_sheet" if sheet.is_hidden else "hidden_row")
            elif hidden := [column + 1 for column in shown if row.cells[column].is_hidden]:
                record = faulty_record(f"column {hidden[0]} of the sheet {sheet.title} is hidden. Unhide it")
            elif fault := next(filter(None, (sheet.fault_at(row, column) for column in shown)), None):
                record = faulty_record(fault)
            yield row.number, record


def _shown_columns(row: "SheetRow", used: Sequence[int], header_row: int) -> list[int]:
    """Those of the used columns that have a text of their own, or a merged cell's that counts for this row."""
    origins = {column: row.cells[column].merged_from for column in used if 0 <= column < len(row.cells)}
    own = [column for column, origin in origins.items() if origin is None]
    # A heading across the table is no question and answer, and a tall row of merged cells is only one.
    if not any(row.cells[column].shown or row.cells[column].fault for column in own):
        return own
    seen, shown = {(row.number, column) for column in own}, list(own)
    for column, origin in origins.items():
        if origin and origin not in seen and origin[0] > header_row:
            seen.add(origin)
            shown.append(column)
    return shown


@dataclass(frozen=True)
class ParquetContainer:
    """Impala, Hive and older writers store text as binary, which is decoded with `encoding`."""

    columns: Columns | None
    encoding: str
    names_splits: bool = False
    companions: Sequence[Source] = ()

    def frames(self, source: Source) -> Iterator[Frame]:
        from pyarrow.parquet import ParquetFile  # Slow to import.

        with source.open_seekable() as file, _reading(source, "Parquet"):
            allowance = Allowance(source, file)
            table = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            if sum(group.total_byte_size for group in groups) > allowance.chars:
                raise too_expansive(source)
            rows = (row for batch in table.iter_batches(batch_size=256) for row in batch.to_pylist())
            for number, row in enumerate(rows, start=1):
                record = self._record(row)
                allowance.spend(record, number)
                yield number, None, record

    def _record(self, row: dict[str, Any]) -> str:
        undecodable: list[bytes] = []

        def as_text(value: Any) -> str:
            try:
                return value.decode(self.encoding) if isinstance(value, bytes) else str(value)
            except UnicodeError:
                undecodable.append(value)
                return str(value)

        record = orjson.dumps(row, default=as_text).decode()
        # A picture in a column that nothing reads does no harm.
        for key in [key for key in row if key in _LIST_KEYS or is_text_key(key, self.columns)] if undecodable else ():
            undecodable.clear()
            orjson.dumps(row[key], default=as_text)
            if undecodable:
                return faulty_record(f"its {key} is not {self.encoding} text, and may need --encoding")
        return record
