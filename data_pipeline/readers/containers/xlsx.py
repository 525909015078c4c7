"""xlsx workbooks."""

import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

from pangu_dialogue.console import warn_once
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.columns import Columns, by_number, is_text_key
from pangu_dialogue.data_pipeline.readers.containers.base import Container, SizeBudget, reporting_damage
from pangu_dialogue.data_pipeline.readers.containers.headers import (
    COLUMNS_ADVICE,
    HEADER_WITHIN_ROWS,
    Row,
    RowRecords,
    is_header,
    text_columns,
)
from pangu_dialogue.data_pipeline.readers.frames import Frame, RawRecord
from pangu_dialogue.data_pipeline.readers.sources import SourceFile, check_expansion
from pangu_dialogue.data_pipeline.readers.split_names import splits_in_names
from pangu_dialogue.errors import CorpusError

if TYPE_CHECKING:
    from pangu_dialogue.data_pipeline.readers.containers.xlsx_sheets import Sheet, SheetRow


@contextmanager
def _open_workbook(source: SourceFile) -> Iterator[tuple[Sequence["Sheet"], SizeBudget]]:
    # Imported here, since openpyxl is slow to import.
    from pangu_dialogue.data_pipeline.readers.containers.xlsx_sheets import read_sheets

    with source.open_seekable() as file, reporting_damage(source, "xlsx"):
        check_expansion(zipfile.ZipFile(file), source)
        budget = SizeBudget(source, file)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # About parts that we don't read.
            sheets = read_sheets(file)
        yield sheets, budget


@dataclass(frozen=True)
class XlsxContainer(Container):
    """Every sheet that has a header is read. A sheet called train, valid or test belongs to that split."""

    columns: Columns | None

    @property
    def names_splits(self) -> bool:
        return True

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        without_header, found = [], False
        with _open_workbook(source) as (sheets, budget):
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
                    budget.spend(record, number)
                    yield number, splits[sheet.title], record
        if without_header and not found:
            raise CorpusError(f"{source}: no sheet shows a question and an answer column. {COLUMNS_ADVICE}")
        for title in without_header:
            warn_once(f"{source}: the sheet {title} shows no question and answer columns, so it was not read.")

    def _header(self, rows: Iterator["SheetRow"]) -> "SheetRow | None":
        return next(
            (row for row in islice(rows, HEADER_WITHIN_ROWS) if is_header(self._names(row), self.columns)), None
        )

    def _names(self, header: "SheetRow") -> list[str]:
        """The column names. A hidden question or answer column gets none, so that it is not read."""
        cells = header.cells[: header.width]
        return ["" if cell.is_hidden and is_text_key(cell.stored, self.columns) else cell.stored for cell in cells]

    def _records(
        self, sheet: "Sheet", header: "SheetRow | None", rows: Iterator["SheetRow"]
    ) -> Iterator[tuple[int, RawRecord]]:
        """Text columns are read as Excel shows them. The others keep their stored values, and may hold errors."""
        names = self._names(header) if header else None
        records, used = RowRecords(names), text_columns(names, self.columns)
        for row in rows:
            texts = [cell.stored for cell in row.cells[: row.width]]
            shown = _shown_columns(row, used, header.number if header else 0)
            texts += [""] * (max((column for column in shown if row.cells[column].shown), default=-1) + 1 - len(texts))
            for column in (column for column in shown if column < len(texts)):
                texts[column] = row.cells[column].shown
            if not (record := records.record(texts)):
                continue
            if sheet.is_hidden or row.is_hidden:
                record = SkippedRecord("hidden_sheet" if sheet.is_hidden else "hidden_row")
            elif hidden := [column + 1 for column in shown if row.cells[column].is_hidden]:
                record = BadRecord(f"column {hidden[0]} of the sheet {sheet.title} is hidden. Unhide it")
            elif error := next(filter(None, (sheet.error_at(row, column) for column in shown)), None):
                record = BadRecord(error)
            yield row.number, record


def _shown_columns(row: "SheetRow", used: Sequence[int], header_row: int) -> list[int]:
    """The `used` columns to read in this row. A merged cell is read once per row, however many columns it spans."""
    origins = {column: row.cells[column].merged_from for column in used if 0 <= column < len(row.cells)}
    unmerged = [column for column, origin in origins.items() if origin is None]
    # A row with no text of its own is a heading across the table, or the lower part of a tall row.
    if not any(row.cells[column].shown or row.cells[column].error for column in unmerged):
        return unmerged
    seen, shown = {(row.number, column) for column in unmerged}, list(unmerged)
    for column, origin in origins.items():
        if origin and origin not in seen and origin[0] > header_row:
            seen.add(origin)
            shown.append(column)
    return shown


def visible_rows(source: SourceFile) -> list[tuple[str, list[Row]]]:
    """Each sheet's title and rows, with every cell as Excel shows it. Hidden rows and sheets are left out."""
    tables, num_hidden = [], 0
    with _open_workbook(source) as (sheets, budget):
        for sheet in sheets:
            rows: list[Row] = []
            for row in sheet.rows():
                if sheet.is_hidden or row.is_hidden:
                    num_hidden += 1
                    continue
                # A merged cell counts for each of its rows, but only for its first column.
                texts = [
                    cell.shown if not cell.merged_from or cell.merged_from[1] == column else ""
                    for column, cell in enumerate(row.cells)
                ]
                budget.spend("".join(texts), row.number)
                if error := next(filter(None, (sheet.error_at(row, column) for column in range(len(texts)))), None):
                    rows.append((row.number, BadRecord(error)))
                elif any(texts):
                    rows.append((row.number, texts))
            if rows:
                tables.append((sheet.title, rows))
    if num_hidden:
        warn_once(f"{source}: hidden rows, and those of hidden sheets, were left out: {num_hidden:,}.")
    return tables
