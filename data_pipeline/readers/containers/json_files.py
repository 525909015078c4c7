"""Walk JSON of any size, holding one chunk of it."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from pangu_dialogue.data_pipeline.readers.containers.text import record_too_large
from pangu_dialogue.data_pipeline.readers.limits import MAX_NESTING, MAX_RECORD_CHARS
from pangu_dialogue.errors import CorpusError

_CHUNK_CHARS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_SPACE_OR_COMMA = re.compile(r"[\s,\ufeff]*")
# Numbers stay text: only the record's extent matters here, and a huge one would not convert.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


class _Value(NamedTuple):
    line: int
    text: str


class JsonScanner:
    """A streaming library could not tell a record's line, step over a broken one, or stop at the size limit."""

    def __init__(self, text: TextIO, place: object) -> None:
        self._text, self._place = text, place
        self._buffer, self._position, self._line = "", 0, 1
        self._line_start = ""  # The last of what was dropped from the buffer, which holds a record's indentation.

    def _refill(self) -> bool:
        chunk = self._text.read(_CHUNK_CHARS)
        self._line_start = (self._line_start + self._buffer[max(0, self._position - 64) : self._position])[-64:]
        self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self, skip: re.Pattern[str] = _SPACE) -> str:
        """The next character that matters, or "" at the end of the file."""
        while True:
            match = skip.match(self._buffer, self._position)
            self._move_to(match.end() if match else self._position)
            if self._position < len(self._buffer):
                return self._buffer[self._position]
            if not self._refill():
                return ""

    def take(self, expected: str) -> None:
        if (found := self.peek()) != expected:
            raise self.broken(f"expected {expected} but found {found}") if found else self._cut_short()
        self._position += 1

    def value(self) -> _Value:
        # A bare number that the chunk cuts in two would still parse, so keep some text in hand.
        while len(self._buffer) - self._position < 64 and self._refill():
            pass
        while True:
            try:
                end = _DECODER.raw_decode(self._buffer, self._position)[1]
                break
            except RecursionError:
                raise self.broken(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
            except json.JSONDecodeError as error:
                if not (error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - 12):
                    fault_offset = error.pos - self._position
                    if end := self._next_record():
                        break
                    self._move_to(self._position + fault_offset)
                    raise self.broken(error.msg) from None
                if len(self._buffer) - self._position > MAX_RECORD_CHARS:
                    raise record_too_large(self._place, self._line) from None
                if not self._refill():
                    raise self._cut_short() from None
        if end - self._position > MAX_RECORD_CHARS:
            raise record_too_large(self._place, self._line)
        value = _Value(self._line, self._buffer[self._position : end])
        self._move_to(end)
        return value

    def _next_record(self) -> int:
        """Where a broken record ends: at the next line that starts as its own did. 0 if there is no telling."""
        if len(self._buffer) - self._position < MAX_RECORD_CHARS:
            self._refill()
        indent = self._line_start + self._buffer[: self._position]
        indent = indent[max(indent.rfind("\n"), 0) :]
        if not (indent.startswith("\n") and indent.isspace()):
            return 0
        return max(0, self._buffer.find(indent + self._buffer[self._position], self._position))

    def until(self, closing: str) -> Iterator[None]:
        """Stop before each item of the open array or object, then step over its closing bracket."""
        while (found := self.peek(_SPACE_OR_COMMA)) != closing:
            if not found:
                raise self._cut_short()
            yield
        self._position += 1

    def items(self) -> Iterator[_Value]:
        self.take("[")
        for _ in self.until("]"):
            yield self.value()

    def values(self) -> Iterator[_Value]:
        while self.peek(_SPACE_OR_COMMA):
            yield self.value()

    def broken(self, cause: str) -> CorpusError:
        return CorpusError(f"{self._place}:{self._line}: the JSON is broken here ({cause}). Mend that line.")

    def _cut_short(self) -> CorpusError:
        return CorpusError(
            f"{self._place}:{self._line}: the file is cut short inside its JSON. Download or export it again."
        )
