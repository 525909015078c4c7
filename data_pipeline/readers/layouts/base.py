"""The Layout type, and helpers that parsers use to check the fields of a record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.columns import id_of
from pangu_dialogue.data_pipeline.readers.frames import RawRecord, decode
from pangu_dialogue.data_pipeline.records import Record

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    """A way in which a record holds conversations. `name` is its value for `--format`."""

    name: str
    # Takes a decoded JSON value or a table's row; or the record's text, if `is_json` is false.
    parse: Callable[[Any], Sequence[Record]]
    is_json: bool = True
    # The `source` of the records, if the file proves to be that published corpus. Otherwise it is the input's name.
    corpus: str | None = None
    # The proof: keys that the publisher's records have, and that a user's records in this layout would lack.
    publisher_keys: tuple[str, ...] = ()

    def read(self, raw: RawRecord) -> Sequence[Record]:
        """Decode and parse a raw record, and pass on its id if it has one. Raises BadRecord or SkippedRecord."""
        value = decode(raw, is_json=self.is_json)
        if type(value) is not dict or (record_id := id_of(value)) is None:
            return self.parse(value)
        try:
            records = self.parse(value)
        except SkippedRecord as skipped:
            skipped.id = record_id
            raise
        for record in records:
            record.id = record_id
        return records


_KIND_NAMES = {
    str: "text",
    list: "a list",
    dict: "an object",
    int: "a number",
    float: "a number",
    bool: "true or false",
}


def expect(value: Any, kind: type[T], what: str) -> T:
    """The value, if it has this type. `what` names it in the error."""
    if not isinstance(value, kind):
        found = _KIND_NAMES.get(type(value), "nothing")
        raise BadRecord(f"expected {_KIND_NAMES[kind]} for {what}, found {found}")
    return value


def field(record: Any, key: str, kind: type[T]) -> T:
    """A field that the record must have."""
    return expect(expect(record, dict, "the record").get(key), kind, f'"{key}"')


def optional(record: dict[str, Any], key: str, kind: type[T]) -> T | None:
    """A field that may be missing or empty."""
    value = record.get(key)
    return None if value is None or value == "" or value == [] else expect(value, kind, f'"{key}"')


def turns_of(value: Any, what: str = "the turns") -> list[str]:
    """The value, if it is a list of one or more texts."""
    turns = expect(value, list, what)
    if not turns:
        raise BadRecord("it has no turns")
    for turn in turns:
        if type(turn) is not str:
            expect(turn, str, "a turn")
    return turns


def facts_of(entries: Any) -> list[Fact]:
    """Facts from passages, `[subject, relation, value]` lists, or objects with those keys."""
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
