"""The sheets of an xlsx file, row by row, with what each cell stores and what it shows.

openpyxl finds the sheets and their strings. Its streaming reader tells nothing of merged or hidden cells, nor of
formulas without a value, and its other reader holds every cell in memory, so the rows are read here.
"""

import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, is_date_format, is_timedelta_format
from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter, range_boundaries
from openpyxl.utils.datetime import MAC_EPOCH, from_excel, from_ISO8601, to_excel

from pangu_dialogue.data_pipeline.readers.containers.xlsx_number_formats import (
    BUILT_IN_FORMATS,
    UnreadableNumber,
    shown_number,
    shown_text,
)

_XML = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_ROW, _COLUMN, _VALUE, _FORMULA, _TEXT, _RUN = (_XML + tag for tag in ("row", "col", "v", "f", "t", "r"))
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([^"']+)""")
_ESCAPED_SPACE = re.compile("_x000([9A])_")
_TRUE = ("1", "true")
_MAX_COLUMNS = 16_384
_NOT_CALCULATED = "is a formula that was never calculated. Open the file in Excel or WPS, and save it"


class Cell(NamedTuple):
    """`shown` is the text that Excel displays, and `stored` the unformatted value. `error` says why none is shown.

    `merged_from` is the row and the column of the cell whose text this one shows, if that is another.
    """

    shown: str = ""
    stored: str = ""
    error: str | None = None
    is_hidden: bool = False
    merged_from: tuple[int, int] | None = None


EMPTY = Cell()


class SheetRow(NamedTuple):
    number: int
    cells: list[Cell]
    is_hidden: bool
    # How many cells the file lists. `cells` is as wide as any row before it, since a merged range may reach further.
    width: int


class _Format(NamedTuple):
    """`code` is None for a built-in format that we do not know. `openpyxl_code` decides what is stored as a date."""

    code: str | None
    openpyxl_code: str


class _Range(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int


@dataclass(frozen=True)
class _Workbook:
    archive: zipfile.ZipFile
    strings: Sequence[str]
    formats: Sequence[_Format]
    epoch: datetime
    # A program that cannot calculate stores 0 for each formula, and asks for them to be calculated on opening.
    awaits_calculation: bool

    def cell(self, element: Element) -> Cell:
        kind, value = element.get("t", "n"), element.findtext(_VALUE) or ""
        style = int(element.get("s") or 0)
        number_format = self.formats[style] if style < len(self.formats) else _Format("General", "General")
        is_missing = (not value and kind not in ("str", "inlineStr")) or (value == "0" and self.awaits_calculation)
        if is_missing and element.find(_FORMULA) is not None:
            return Cell(stored=value, error=_NOT_CALCULATED)
        if kind == "inlineStr":
            parts = (part for inline in element for part in inline if part.tag in (_TEXT, _RUN))
            value = "".join((part.text if part.tag == _TEXT else part.findtext(_TEXT)) or "" for part in parts)
        if not value:
            return EMPTY
        if kind == "e":
            return Cell(stored=value, error=f"shows the error {value}. Mend its formula")
        if kind == "b":
            return Cell(str(value in _TRUE).upper(), str(value in _TRUE))
        if kind in ("n", "d"):
            return self._number(value, number_format, is_iso_date=kind == "d")
        text = _stored_text(self.strings[int(value)] if kind == "s" else value)
        shown = _ESCAPED_SPACE.sub(lambda match: chr(int(match[1], 16)), text)
        return Cell(shown and shown_text(shown, number_format.code or "General").strip(), text)

    def _number(self, text: str, number_format: _Format, *, is_iso_date: bool) -> Cell:
        value: Any = from_ISO8601(text) if is_iso_date else float(text) if re.search("[.eE]", text) else int(text)
        number = Decimal(str(to_excel(value, self.epoch) if is_iso_date else text))
        if not is_iso_date and is_date_format(number_format.openpyxl_code):
            with suppress(OverflowError, ValueError):
                value = from_excel(value, self.epoch, timedelta=is_timedelta_format(number_format.openpyxl_code))
        stored = _stored_text(value)
        if number_format.code is None:
            return Cell(stored=stored, error="has a format that depends on the computer's region. Enter it as text")
        if is_iso_date and number_format.code == "General":
            return Cell(stored, stored)
        try:
            return Cell(shown_number(number, number_format.code, from_1904=self.epoch == MAC_EPOCH).strip(), stored)
        except UnreadableNumber as reason:
            return Cell(stored=stored, error=str(reason))


def _stored_text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).replace("_x000D_", "").replace("\r\n", "\n").strip()


@dataclass(frozen=True)
class Sheet:
    title: str
    is_hidden: bool
    _workbook: _Workbook
    _member: str

    def error_at(self, row: SheetRow, column: int) -> str | None:
        error = row.cells[column].error
        return error and f"the cell {self.title}!{get_column_letter(column + 1)}{row.number} {error}"

    def rows(self) -> Iterator[SheetRow]:
        """The rows that are not empty. A row that a filter leaves out counts as hidden."""
        upcoming = sorted(self._merged_ranges(), reverse=True)
        merged: list[tuple[_Range, Cell]] = []
        hidden_columns: list[range] = []
        number = widest = 0
        with self._workbook.archive.open(self._member) as file:
            for _, element in iterparse(file):
                if element.tag == _COLUMN and _is_hidden(element, "width"):
                    hidden_columns.append(range(int(element.attrib["min"]) - 1, int(element.attrib["max"])))
                if element.tag != _ROW:
                    continue
                number = int(float(element.get("r", number + 1)))
                cells, is_hidden = self._cells(element), _is_hidden(element, "ht")
                element.clear()
                merged = [(span, first) for span, first in merged if span.bottom >= number]
                while upcoming and upcoming[-1].top <= number:
                    span = upcoming.pop()
                    if span.bottom >= number:
                        merged.append(
                            (span, cells[span.left] if span.top == number and span.left < len(cells) else EMPTY)
                        )
                if any(cell.stored or cell.error for cell in cells):
                    widest = max(widest, len(cells))
                    displayed = _with_merged_and_hidden(
                        cells + [EMPTY] * (widest - len(cells)), number, merged, hidden_columns
                    )
                    yield SheetRow(number, displayed, is_hidden, len(cells))

    def _cells(self, row: Element) -> list[Cell]:
        cells: list[Cell] = []
        column = -1
        for element in row:
            column = coordinate_to_tuple(place)[1] - 1 if (place := element.get("r")) else column + 1
            cells += [EMPTY] * (column + 1 - len(cells))
            cells[column] = self._workbook.cell(element)
        return cells

    def _merged_ranges(self) -> Iterator[_Range]:
        """Merged ranges are listed after the rows. A text search finds them much faster than parsing the XML twice."""
        with self._workbook.archive.open(self._member) as file:
            rest = b""
            while chunk := file.read(2**20):
                tags, _, rest = (rest + chunk).rpartition(b">")
                for reference in _MERGED_RANGE.findall(tags):
                    left, top, right, bottom = range_boundaries(reference.decode())
                    yield _Range(top or 1, bottom or 2**20, (left or 1) - 1, (right or _MAX_COLUMNS) - 1)


def _is_hidden(element: Element, size: str) -> bool:
    return element.get("hidden") in _TRUE or float(element.get(size) or 1) == 0


def _with_merged_and_hidden(
    cells: list[Cell], row: int, merged: Sequence[tuple[_Range, Cell]], hidden_columns: Sequence[range]
) -> list[Cell]:
    for span, first in merged:
        for column in range(span.left + (span.top == row), min(span.right + 1, len(cells))):
            cells[column] = first._replace(stored=cells[column].stored, merged_from=(span.top, span.left))
    for columns in hidden_columns:
        for column in range(columns.start, min(columns.stop, len(cells))):
            cells[column] = Cell(stored=cells[column].stored, is_hidden=True)
    return cells


def _formats(archive: zipfile.ZipFile) -> list[_Format]:
    """The number format of each cell style."""
    if "xl/styles.xml" not in archive.namelist():
        return []
    styles = fromstring(archive.read("xl/styles.xml"))
    custom = {int(tag.attrib["numFmtId"]): tag.attrib["formatCode"] for tag in styles.iterfind("{*}numFmts/{*}numFmt")}
    ids = [int(style.get("numFmtId") or 0) for style in styles.iterfind("{*}cellXfs/{*}xf")]
    codes, openpyxl_codes = BUILT_IN_FORMATS | custom, BUILTIN_FORMATS | custom
    return [_Format(codes.get(format_id), openpyxl_codes.get(format_id, "")) for format_id in ids]


def read_sheets(file: IO[bytes]) -> list[Sheet]:
    """The sheets can be read for as long as `file` is open."""
    reader: Any = ExcelReader(file, read_only=True, keep_links=False)
    reader.read_manifest()
    reader.read_strings()
    reader.read_workbook()
    archive = reader.archive
    calculation = fromstring(archive.read(reader.parser.workbook_part_name)).find("{*}calcPr")
    awaits_calculation = calculation is not None and calculation.get("fullCalcOnLoad") in _TRUE
    workbook = _Workbook(archive, reader.shared_strings, _formats(archive), reader.wb.epoch, awaits_calculation)
    return [
        Sheet(sheet.name, sheet.state not in (None, "visible"), workbook, link.target)
        for sheet, link in reader.parser.find_sheets()
        if link.Type.endswith("/worksheet")
    ]
