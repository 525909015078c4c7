"""What containers pass to layouts: raw records, and where in the file they are."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import orjson

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.limits import MAX_NESTING


class LazyRow(NamedTuple):
    """A row of a columnar file. `get_row(position)` builds its Python values, which a worker process can do."""

    get_row: Callable[[int], dict[str, Any]]
    position: int
    size_in_chars: int


# A record's undecoded text, a CSV or xlsx row by column name, or a Parquet row. If the container already knows that a
# row is unusable, it is the exception that parsing will raise.
RawRecord = str | dict[str, str] | LazyRow | BadRecord | SkippedRecord
# (line or row number, the split if the file itself names one, raw record). A plain tuple is the fastest to pickle.
Frame = tuple[int, str | None, RawRecord]
TextFrame = tuple[int, str | None, str]

_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(rb"[][{}]")


def size_in_chars(raw: RawRecord) -> int:
    """Roughly the record's length as JSON, so that limits and shard sizes mean the same for every file format."""
    if isinstance(raw, str):
        return len(raw)
    if isinstance(raw, dict):
        return len("".join([*raw, *raw.values()])) + len('"": "", ') * len(raw)
    return raw.size_in_chars if isinstance(raw, LazyRow) else 0


def checked_utf8(text: str) -> bytes:
    """Raises BadRecord if the text has a lone surrogate, which is how `open_text` marks bytes it could not decode."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds bytes that are invalid in the file's encoding") from None


def decode(raw: RawRecord, *, is_json: bool = True) -> Any:
    """The value that a layout's parser takes. Raises BadRecord or SkippedRecord."""
    if isinstance(raw, str):
        data = checked_utf8(raw)
        return _decode_json(data) if is_json else raw
    if isinstance(raw, dict):
        checked_utf8("".join([*raw, *raw.values()]))
        return raw
    if isinstance(raw, LazyRow):
        return raw.get_row(raw.position)
    raise raw


def _decode_json(data: bytes) -> Any:
    if len(data) > MAX_NESTING and data.count(b"[") + data.count(b"{") > MAX_NESTING:
        brackets = _BRACKET.findall(_JSON_STRING.sub(b"", data))
        if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_NESTING:
            raise BadRecord(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # JSON Lines that were pasted out of an array keep their commas.
        if (trimmed := data.rstrip(b", \t")) != data:
            return _decode_json(trimmed)
        cause = "it is cut short" if "end of data" in error.msg else error.msg
        raise BadRecord(f"it is not valid JSON ({cause})") from None
