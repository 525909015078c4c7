"""How each corpus lays out one record. A parser takes a record and returns what it holds, or raises BadRecord."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import orjson

from pangu_dialogue.data_pipeline.reading.limits import MAX_NESTING
from pangu_dialogue.data_pipeline.records import Dialogue, Document, Fact, Record

T = TypeVar("T")
USER, ASSISTANT, SYSTEM = "user", "assistant", "system"


class BadRecord(Exception):
    """The record does not have the layout's shape. The message says how."""


class Unwanted(Exception):
    """The record is well formed but must not be learned from. The message is the reason in the report."""


@dataclass(frozen=True)
class Layout:
    name: str
    parse: Callable[[Any], Sequence[Record]]
    # Set where the shape belongs to one corpus alone. Otherwise records are credited to the input's name.
    corpus: str | None = None
    is_json: bool = True

    def read(self, text: str) -> Sequence[Record]:
        if self.is_json:
            return self.parse(decode_json(text))
        _as_utf8(text)
        return self.parse(text)


def _as_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise BadRecord("it holds bytes that are invalid in the file's encoding") from None


_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_BRACKET = re.compile(rb"[][{}]")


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
    return field(record, key, kind) if record.get(key) not in (None, "", []) else None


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


def parse_turns(record: Any) -> list[Record]:
    """The clean corpus's own layout, which holds plain text as well."""
    if isinstance(record, dict) and record.get("turns") is None and record.get("text") is not None:
        return [Document(field(record, "text", str), optional(record, "source", str) or "")]
    dialogue = Dialogue(turns_of(field(record, "turns", list)), optional(record, "source", str) or "")
    if record.keys() - {"turns", "source"}:
        dialogue.system, dialogue.domain = optional(record, "system", str), optional(record, "domain", str)
        dialogue.knowledge = facts_of(record.get("knowledge") or []) or None
        if roles := optional(record, "roles", list):
            if len(roles) != len(dialogue.turns):
                raise BadRecord(f"it has {len(roles)} roles for {len(dialogue.turns)} turns")
            dialogue.roles = [expect(role, str, "a role") for role in roles]
    return [dialogue]


def parse_lccc(record: Any) -> list[Record]:
    return [Dialogue(turns_of(record, "the record"))]


def parse_kdconv(record: Any) -> list[Record]:
    messages = field(record, "messages", list)
    turns = turns_of([field(message, "message", str) for message in messages])
    facts = [
        Fact(field(attr, "attrvalue", str), field(attr, "name", str), field(attr, "attrname", str), index)
        for index, message in enumerate(messages)
        for attr in optional(message, "attrs", list) or ()
    ]
    return [Dialogue(turns, knowledge=facts or None)]


def _cells(line: str) -> list[str]:
    # Spreadsheets pad short rows with empty cells.
    return line.rstrip("\t ").split("\t")


def parse_tsv(line: str) -> list[Record]:
    turns = _cells(line)
    if len(turns) < 2:
        raise BadRecord("expected turns split by tabs, found no tab between two turns")
    return [Dialogue([turn.strip(" ") for turn in turns])]


_DOUBAN_LABEL = re.compile(r' *"?([01])(\.0+)?"? *')


def parse_douban(line: str) -> list[Record]:
    label, *turns = _cells(line)
    match = _DOUBAN_LABEL.fullmatch(label)
    if not match or len(turns) < 2:
        raise BadRecord("expected a label of 0 or 1, a context and a reply, split by tabs")
    if match[1] == "0":
        raise Unwanted("wrong_reply")
    return [Dialogue([turn.strip(" ") for turn in turns])]


def parse_stc_pair(pair: str) -> list[Record]:
    return [Dialogue([turn.strip() for turn in pair.split("\n")])]
