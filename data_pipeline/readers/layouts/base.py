"""What a layout is: a parser that takes one record and returns what it holds, or raises BadRecord."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, TypeVar

import orjson

from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.readers.limits import MAX_NESTING
from pangu_dialogue.data_pipeline.records import Record

T = TypeVar("T")


class BadRecord(Exception):
    """The record does not have the layout's shape. The message says how."""


class Unwanted(Exception):
    """The record is well formed but must not be learned from. The message is the reason in the report."""

    def __init__(self, reason: str, true_part: Conversation | None = None) -> None:
        super().__init__(reason)
        # In a test split, what is real in the record must still be kept out of training.
        self.true_part = true_part
        self.id: str | None = None


@dataclass(frozen=True)
class Layout:
    name: str
    parse: Callable[[Any], Sequence[Record]]
    # Set where the shape belongs to one corpus alone. Otherwise records are credited to the input's name.
    corpus: str | None = None
    is_json: bool = True

    def read(self, text: str) -> Sequence[Record]:
        if not self.is_json:
            _as_utf8(text)
            return self.parse(text)
        value = decode_json(text)
        if type(value) is not dict or (own_id := id_of(value)) is None:
            return self.parse(value)
        try:
            records = self.parse(value)
        except Unwanted as reason:
            reason.id = own_id
            raise
        for record in records:
            record.id = own_id
        return records


def plain_name(header: str) -> str:
    """`Question *`, `问题（必填）` and `USER_INPUT` without their decoration."""
    return re.sub(r"\(.*\)|[\W_]", "", unicodedata.normalize("NFKC", header).lower())


# An earlier name wins over a later one.
ID_NAMES = (
    "id", "dialogid", "dialogueid", "conversationid", "convid", "sessionid", "chatid", "ticketid", "uuid", "answerid",
    "qid", "questionid", "faqid", "对话id", "会话id", "问题id", "工单id", "对话编号", "会话编号", "问题编号",
    "工单编号", "工单号", "编号", "編號", "序号", "序號", "no", "idx", "index",
)  # fmt: skip


@lru_cache(maxsize=64)
def _id_key(keys: tuple[str, ...]) -> str | None:
    by_name = {plain_name(key): key for key in reversed(keys)}
    return next((by_name[name] for name in ID_NAMES if name in by_name), None)


def id_of(record: dict[str, Any]) -> str | None:
    key = _id_key(tuple(record))
    return (str(record[key]) or None) if key and type(record[key]) in (str, int) else None


def _as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        if text.startswith(_FAULT_MARK):
            raise BadRecord(text.removeprefix(_FAULT_MARK)) from None
        if is_unwanted(text):
            raise Unwanted(text.removeprefix(_UNWANTED_MARK)) from None
        raise BadRecord("it holds bytes that are invalid in the file's encoding") from None


_FAULT_MARK, _UNWANTED_MARK = "\udc00", "\udc01"  # Lone surrogates, which no decoded file holds.
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(rb"[][{}]")


def faulty_record(cause: str) -> str:
    """What a table puts in a frame for a row that it cannot read."""
    return _FAULT_MARK + cause


def unwanted_record(reason: str) -> str:
    """What a table puts in a frame for a row that is to be counted and not read."""
    return _UNWANTED_MARK + reason


def is_unwanted(text: str) -> bool:
    return text.startswith(_UNWANTED_MARK)


def decode_json(text: str) -> Any:
    data = _as_utf8(text)
    if len(data) > MAX_NESTING and data.count(b"[") + data.count(b"{") > MAX_NESTING:
        brackets = _BRACKET.findall(_JSON_STRING.sub(b"", data))
        if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_NESTING:
            raise BadRecord(f"it is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        # JSON Lines that were pasted out of an array keep their commas.
        if (trimmed := text.rstrip(", \t")) != text:
            return decode_json(trimmed)
        cause = "it is cut short" if "end of data" in error.msg else error.msg
        raise BadRecord(f"it is not valid JSON ({cause})") from None


_KIND_NAMES = {
    str: "text",
    list: "a list",
    dict: "an object",
    int: "a number",
    float: "a number",
    bool: "true or false",
}


def expect(value: Any, kind: type[T], what: str) -> T:
    if not isinstance(value, kind):
        found = _KIND_NAMES.get(type(value), "nothing")
        raise BadRecord(f"expected {_KIND_NAMES[kind]} for {what}, found {found}")
    return value


def field(record: Any, key: str, kind: type[T]) -> T:
    return expect(expect(record, dict, "the record").get(key), kind, f'"{key}"')


def optional(record: dict[str, Any], key: str, kind: type[T]) -> T | None:
    value = record.get(key)
    return None if value is None or value == "" or value == [] else expect(value, kind, f'"{key}"')


def turns_of(value: Any, what: str = "the turns") -> list[str]:
    turns = expect(value, list, what)
    if not turns:
        raise BadRecord("it has no turns")
    for turn in turns:
        if type(turn) is not str:
            expect(turn, str, "a turn")
    return turns


def facts_of(entries: Any) -> list[Fact]:
    facts = []
    for entry in [entries] if isinstance(entries, str) else expect(entries, list, '"knowledge"'):
        if isinstance(entry, dict):
            subject, relation = optional(entry, "subject", str), optional(entry, "relation", str)
            facts.append(Fact(field(entry, "value", str), subject, relation, optional(entry, "turn", int)))
        elif isinstance(entry, list) and len(entry) == 3 and all(isinstance(part, str | int | float) for part in entry):
            subject, relation, value = map(str, entry)
            facts.append(Fact(value, subject, relation))
        elif entry:
            facts.append(Fact(entry if isinstance(entry, str) else " ".join(turns_of(entry, "a fact"))))
    return facts


def cells_of(line: str) -> list[str]:
    # Spreadsheets pad short rows with empty cells.
    return [cell.strip(" ") for cell in line.rstrip("\t ").split("\t")]
