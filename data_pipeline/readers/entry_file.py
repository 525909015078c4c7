"""The reader of files that are not corpora: knowledge, prompt sets, replies to score and word lists.

It accepts the same encodings and file formats as the corpus readers. Unlike them, it treats any bad entry as an error,
because a fact or a reply that is silently missing changes the results.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.containers.delimited import file_rows, find_delimiter
from pangu_dialogue.data_pipeline.readers.containers.json_files import array_frames, starts_as_json
from pangu_dialogue.data_pipeline.readers.containers.text import (
    SAMPLE_BYTES,
    UNDECODABLE,
    detect_encoding,
    numbered_lines,
    open_text,
)
from pangu_dialogue.data_pipeline.readers.containers.xlsx import visible_rows
from pangu_dialogue.data_pipeline.readers.frames import checked_utf8
from pangu_dialogue.data_pipeline.readers.limits import MAX_NESTING, MAX_RECORD_CHARS, record_size_error
from pangu_dialogue.data_pipeline.readers.sources import ZIP_MAGIC, SourceFile
from pangu_dialogue.errors import CorpusError

T = TypeVar("T")

_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_DELIMITER_SAMPLE_LINES = 2000


class Entry(NamedTuple):
    """`place` is for error messages. `value` is a line, a JSON value, a row's cells, or a BadRecord."""

    place: str
    value: Any


class Table(NamedTuple):
    """`sheet` is the sheet's title, or None for a text file."""

    sheet: str | None
    rows: Iterator[Entry]


def parse_entries(entries: Iterable[Entry], parse: Callable[[Any], T], advice: str) -> Iterator[T]:
    """Apply `parse` to each value. A BadRecord becomes an error that gives the entry's place and the advice."""
    for place, value in entries:
        try:
            if isinstance(value, BadRecord):
                raise value
            yield parse(value)
        except BadRecord as error:
            raise CorpusError(f"{place}: {error}. {advice}") from None


class EntryFile:
    """A file to read as `lines`, `json_entries` or `tables`."""

    def __init__(self, path: Path, *, max_entry_chars: int = MAX_RECORD_CHARS) -> None:
        self.path, self._source, self._max_entry_chars = path, SourceFile(path), max_entry_chars
        self.suffixes = {suffix.lower() for suffix in path.suffixes}

    @cached_property
    def is_workbook(self) -> bool:
        return self._source.first_bytes(len(ZIP_MAGIC)) == ZIP_MAGIC

    @property
    def is_json(self) -> bool:
        return not self.is_workbook and (bool({".json", ".jsonl"} & self.suffixes) or starts_as_json(self._head))

    @property
    def is_one_json_object(self) -> bool:
        return self._head.lstrip().startswith("{") and not self._is_json_lines

    def text(self, max_chars: int) -> str:
        """The start of the file."""
        with open_text(self._source, self._encoding) as text:
            return text.read(max_chars)

    def lines(self) -> Iterator[Entry]:
        """The lines that are not blank."""
        return (Entry(f"{self.path}:{number}", line) for number, line in self._numbered_lines() if line.strip())

    def json_entries(self) -> Iterator[Entry]:
        """The lines of JSON Lines, the items of an array, or else the file's only value."""
        if _ARRAY_OF_OBJECTS.match(self._head):
            with open_text(self._source, self._encoding) as text:
                for count, (line, _, item) in enumerate(array_frames(text, self.path, self._max_entry_chars), start=1):
                    yield Entry(f"{self.path}:{line}" if line > 1 else f"{self.path}:1, entry {count}", _loads(item))
        elif self._is_json_lines:
            yield from (Entry(place, _loads(line)) for place, line in self.lines())
        elif first := next(self.lines(), None):
            if len(document := self.text(self._max_entry_chars + 1)) > self._max_entry_chars:
                raise record_size_error(self.path, 1, self._max_entry_chars)
            if isinstance(value := _loads(document), list):
                yield from (Entry(f"{self.path}, entry {count}", item) for count, item in enumerate(value, start=1))
            else:
                damaged = (line for line in self.lines() if UNDECODABLE in line.value)
                yield Entry((next(damaged, first) if isinstance(value, BadRecord) else first).place, value)

    def tables(self, fits: Callable[[list[list[str]]], bool]) -> Iterator[Table]:
        """Each visible sheet of a workbook, or a text file as one table.

        A text file's delimiter is the first under which `fits` accepts its first rows, or else a comma.
        """
        if self.is_workbook:
            for title, rows in visible_rows(self._source):
                yield Table(title, _entries(f"{self.path}, sheet {title}, row ", rows))
        else:
            delimiter = find_delimiter(list(islice(self._numbered_lines(), _DELIMITER_SAMPLE_LINES)), fits) or ","
            yield Table(None, _entries(f"{self.path}:", file_rows(self._source, self._encoding, delimiter)))

    @cached_property
    def _encoding(self) -> str:
        return detect_encoding(self._source)

    @cached_property
    def _head(self) -> str:
        return self.text(SAMPLE_BYTES)

    @cached_property
    def _is_json_lines(self) -> bool:
        """A single line is an array of entries, unless the file's name says that it is one entry."""
        lines = [line for _, line in islice(self.lines(), 2)]
        return len(lines) >= (1 if ".jsonl" in self.suffixes else 2) and not isinstance(_loads(lines[0]), BadRecord)

    def _numbered_lines(self) -> Iterator[tuple[int, str]]:
        with open_text(self._source, self._encoding) as text:
            yield from numbered_lines(text, self.path, self._max_entry_chars)


def _entries(place_prefix: str, rows: Iterable[tuple[int, Any]]) -> Iterator[Entry]:
    return (Entry(f"{place_prefix}{number}", cells) for number, cells in rows)


def _loads(text: str) -> Any:
    """The JSON value, or a BadRecord. Unlike orjson, `json` keeps every digit of a long number."""
    text = text.rstrip(", \t\r\n")
    try:
        checked_utf8(text)
        return json.loads(text)
    except BadRecord as error:
        return error
    except RecursionError:
        return BadRecord(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    except ValueError as error:
        is_cut = isinstance(error, json.JSONDecodeError) and (error.pos == len(text) or "Unterminated" in error.msg)
        return BadRecord(f"it is not valid JSON ({'it is cut short' if is_cut else error})")
