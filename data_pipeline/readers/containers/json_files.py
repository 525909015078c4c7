"""JSON files that are not JSON Lines. They are streamed, so their size does not matter."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, TextIO

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.containers.lines import TextContainer
from pangu_dialogue.data_pipeline.readers.containers.text import detect_encoding, numbered_lines, open_text
from pangu_dialogue.data_pipeline.readers.frames import Frame, RawRecord, TextFrame, decode
from pangu_dialogue.data_pipeline.readers.limits import MAX_NESTING, MAX_RECORD_CHARS, record_size_error
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.data_pipeline.readers.split_names import SPLIT_NAMES, mentions_split, split_in_name
from pangu_dialogue.errors import CorpusError

_CHUNK_CHARS = 2**20
_SPACE = re.compile(r"[\s\ufeff]*")
_SPACE_OR_COMMA = re.compile(r"[\s,\ufeff]*")
# Numbers stay text: only the record's extent matters here, and a huge one would not convert.
_DECODER = json.JSONDecoder(strict=False, parse_int=str, parse_float=str)
_STARTS_AS_JSON = re.compile(r"""\s*(\{\s*["}']|\[\s*([\[{"'\]]|$))""")
_WRAPPER_KEYS = ("data", "dialogs", "dialogues", "examples", "records", "instances")
_DIALOG_ID = re.compile(r'"dialog_id"\s*:\s*"([^"]*)"')


def starts_as_json(text: str) -> bool:
    """A bracket alone is not enough, since a chat message may start with an emoticon such as [微笑]."""
    return bool(_STARTS_AS_JSON.match(text))


def array_frames(text: TextIO, place: object, max_chars: int = MAX_RECORD_CHARS) -> Iterator[TextFrame]:
    """The items of one array, or of several in a row."""
    scanner = _Scanner(text, place, max_chars)
    while scanner.peek():
        yield from ((line, None, item) for line, item in scanner.items())


def _key(scanner: "_Scanner") -> str:
    """The next key, with its escapes decoded. By default, Python writes a key such as 测试集 as escapes."""
    text = scanner.value().text
    try:
        return str(json.loads(text, strict=False))
    except ValueError:
        return text.strip('"')


def keyed_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The items of `{"train": [...], "test": [...]}` or of `{"version": 1, "data": [...]}`."""
    scanner = _Scanner(text, place)
    scanner.take("{")
    keys: list[str] = []
    for _ in scanner.until("}"):
        key = _key(scanner)
        scanner.take(":")
        if scanner.peek() == "[":
            if not mentions_split(key) and key.lower() not in _WRAPPER_KEYS:
                raise scanner.broken(f"{key[:40]} is not train, valid, test or data")
            # Later keys are not known yet. Assume that they name the other splits, as they usually do.
            split = split_in_name(key, f"{place}, key {key}", beside=[*SPLIT_NAMES, *keys])
            keys.append(key)
            yield from ((line, split, item) for line, item in scanner.items())
        elif key in SPLIT_NAMES:
            raise scanner.broken(f"{key} should hold a list of dialogues")
        else:
            scanner.value()
    if scanner.peek():
        raise scanner.broken("more text follows the closing brace")


def id_keyed_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """The values of `{"17": {...}, "18": {...}}`. Each gets its key as `id`, unless it has one of its own."""
    scanner = _Scanner(text, place)
    scanner.take("{")
    for _ in scanner.until("}"):
        key = scanner.value().text
        scanner.take(":")
        if scanner.peek() != "{":
            raise scanner.broken(f"{key[:40]} should hold a dialogue, as the keys before it do")
        line, record = scanner.value()
        yield line, None, f'{{"id": {key},{record[1:]}'
    if scanner.peek():
        raise scanner.broken("more text follows the closing brace")


def value_frames(text: TextIO, place: object) -> Iterator[Frame]:
    """Records one after another, each spread over any number of lines."""
    for line, value in _Scanner(text, place).values():
        yield line, None, value


class JsonContainer(TextContainer):
    @property
    def names_splits(self) -> bool:
        return self.framer is keyed_frames


@dataclass(frozen=True)
class ListedSplitsContainer(Container):
    """One file of dialogues, and beside it a list of dialogue ids for each split, as in NaturalConv."""

    dialogues: Container
    id_lists: Sequence[SourceFile]

    @property
    def names_splits(self) -> bool:
        return True

    @property
    def companions(self) -> Sequence[SourceFile]:
        return self.id_lists

    def frames(self, source: SourceFile) -> Iterator[Frame]:
        split_of: dict[str | None, str | None] = {}
        for id_list in self.id_lists:
            with open_text(id_list, detect_encoding(id_list)) as text:
                split = split_in_name(id_list.name, id_list)
                split_of |= {line.strip(): split for _, line in numbered_lines(text, id_list) if line.strip()}
        for line, _, raw in self.dialogues.frames(source):
            yield line, split_of.get(_dialog_id(raw)), raw


def _dialog_id(raw: RawRecord) -> str | None:
    if isinstance(raw, str):  # Searching is much faster than decoding.
        return match[1] if (match := _DIALOG_ID.search(raw)) else None
    with suppress(BadRecord, SkippedRecord):
        return str(decode(raw).get("dialog_id"))
    return None


class _Value(NamedTuple):
    line: int
    text: str


class _Scanner:
    """Finds the text and the line of each JSON value, holding one chunk of the file at a time.

    Not ijson: it gives no line numbers, stops at the first broken record, and garbles the text after half an emoji.
    """

    def __init__(self, text: TextIO, place: object, max_chars: int = MAX_RECORD_CHARS) -> None:
        self._text, self._place, self._max_chars = text, place, max_chars
        self._buffer, self._position, self._line = "", 0, 1
        self._line_start = ""  # The end of the text before the buffer. It may hold the next record's indentation.

    def _refill(self) -> bool:
        chunk = self._text.read(_CHUNK_CHARS)
        self._line_start = (self._line_start + self._buffer[max(0, self._position - 64) : self._position])[-64:]
        self._buffer, self._position = self._buffer[self._position :] + chunk, 0
        return bool(chunk)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def peek(self, skip: re.Pattern[str] = _SPACE) -> str:
        """The next character after what `skip` matches, or "" at the end of the file."""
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
        # Read ahead, because a number that is cut in two at the end of the buffer would still parse.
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
                if len(self._buffer) - self._position > self._max_chars:
                    raise record_size_error(self._place, self._line, self._max_chars) from None
                if not self._refill():
                    raise self._cut_short() from None
        if end - self._position > self._max_chars:
            raise record_size_error(self._place, self._line, self._max_chars)
        value = _Value(self._line, self._buffer[self._position : end])
        self._move_to(end)
        return value

    def _next_record(self) -> int:
        """Where a broken record ends: at the next line with the same indentation and bracket. 0 if there is none."""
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
