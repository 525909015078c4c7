"""Cut a text file into frames: the raw text of each record, with its line."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import NamedTuple, TextIO

from pangu_dialogue.data_pipeline.reading.encoding import numbered_lines, record_too_large
from pangu_dialogue.data_pipeline.reading.limits import MAX_NESTING, MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.reading.sources import SPLIT_NAMES
from pangu_dialogue.errors import CorpusError

# A plain tuple, because millions are made and sent to workers: (line, split named inside the file, text).
Frame = tuple[int, str | None, str]
Framer = Callable[[TextIO, object], Iterator[Frame]]

_CHUNK_CHARS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_SPACE_OR_COMMA = re.compile(r"[\s,\ufeff]*")
# Numbers stay text: only the record's extent matters here, and a huge one would not convert.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)


def line_frames(text: TextIO, place: object) -> Iterator[Frame]:
    for number, line in numbered_lines(text, place):
        if line and not line.isspace():
            yield number, None, line


def block_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Groups of lines between blank lines."""
    block: list[str] = []
    first_line = size = 0
    for number, line in numbered_lines(text, place):
        if line.strip():
            first_line, size = (first_line, size + len(line)) if block else (number, len(line))
            if size > MAX_RECORD_CHARS:
                raise record_too_large(place, first_line)
            block.append(line)
        elif block:
            yield first_line, None, "\n".join(block)
            block = []
    if block:
        yield first_line, None, "\n".join(block)


def paired_frames(posts: TextIO, replies: TextIO, post_place: object, reply_place: object) -> Iterator[Frame]:
    """Line N of one file answered by line N of the other."""
    missing = (0, "")
    for (post_line, post), (reply_line, reply) in zip_longest(
        numbered_lines(posts, post_place), numbered_lines(replies, reply_place), fillvalue=missing
    ):
        if not (post.strip() or reply.strip()):
            continue
        if not (post_line and reply_line):
            shorter, longer = (reply_place, post_place) if post_line else (post_place, reply_place)
            raise CorpusError(
                f"{shorter}: it has no line {post_line or reply_line}, but {longer} does. One of them is cut short "
                "or out of step, so posts would get the wrong replies. Download both again."
            )
        yield post_line, None, f"{post}\n{reply}"


class _Value(NamedTuple):
    line: int
    text: str


class _JsonScanner:
    """Walks JSON of any size, holding one chunk of it.

    A streaming library would do this too, but could not tell a record's line or stop at the size limit.
    """

    def __init__(self, text: TextIO, place: object) -> None:
        self._text, self._place = text, place
        self._buffer, self._position, self._line = "", 0, 1

    def _refill(self) -> bool:
        chunk = self._text.read(_CHUNK_CHARS)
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
        if len(self._buffer) - self._position < 64:
            self._refill()
        while True:
            try:
                end = _DECODER.raw_decode(self._buffer, self._position)[1]
                break
            except RecursionError:
                raise self.broken(f"it is nested deeper than the limit of {MAX_NESTING} levels") from None
            except json.JSONDecodeError as error:
                if not (error.msg.startswith("Unterminated") or error.pos >= len(self._buffer) - 12):
                    self._move_to(error.pos)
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

    def until(self, closing: str) -> Iterator[None]:
        """Stop before each item of the open array or object, then step over its closing bracket."""
        while (found := self.peek(_SPACE_OR_COMMA)) != closing:
            if not found:
                raise self._cut_short()
            yield
        self._position += 1

    def items(self, split: str | None) -> Iterator[Frame]:
        self.take("[")
        for _ in self.until("]"):
            line, text = self.value()
            yield line, split, text

    def broken(self, cause: str) -> CorpusError:
        return CorpusError(f"{self._place}:{self._line}: the JSON is broken here ({cause}). Mend that line.")

    def _cut_short(self) -> CorpusError:
        return CorpusError(
            f"{self._place}:{self._line}: the file is cut short inside its JSON. Download or export it again."
        )


def array_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The items of one array, or of several in a row."""
    scanner = _JsonScanner(text, place)
    while scanner.peek():
        yield from scanner.items(None)


def keyed_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The items of `{"train": [...], "test": [...]}` or of `{"version": 1, "data": [...]}`."""
    scanner = _JsonScanner(text, place)
    scanner.take("{")
    for _ in scanner.until("}"):
        key = scanner.value().text.strip('"').lower()
        scanner.take(":")
        if scanner.peek() == "[":
            yield from scanner.items(SPLIT_NAMES.get(key))
        elif key in SPLIT_NAMES:
            raise scanner.broken(f"{key} should hold a list of dialogues")
        else:
            scanner.value()
    if scanner.peek():
        raise scanner.broken("more text follows the closing brace")


def value_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Records one after another, each spread over any number of lines."""
    scanner = _JsonScanner(text, place)
    while scanner.peek(_SPACE_OR_COMMA):
        line, value = scanner.value()
        yield line, None, value
