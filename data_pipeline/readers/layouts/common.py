"""Parsers for the general layouts in which users keep their own data."""

from collections.abc import Sequence
from typing import Any

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.columns import Columns, id_of, qa_keys
from pangu_dialogue.data_pipeline.readers.layouts.base import cells_of, expect, facts_of, field, optional, turns_of
from pangu_dialogue.data_pipeline.readers.layouts.roles import TOOL, labelled_conversation, role_of
from pangu_dialogue.data_pipeline.readers.layouts.speaker_labels import labelled_turns
from pangu_dialogue.data_pipeline.records import Document, Record

_SPREADSHEET_ERRORS = frozenset(("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"))


def parse_turns(record: Any) -> list[Record]:
    """The layout of a clean corpus, which `records.to_json` writes. It holds plain text as well."""
    turns = expect(record, dict, "the record").get("turns") or record.get("dialog") or record.get("dialogue")
    source = (optional(record, "source", str) or "") if "source" in record else ""
    if turns is not None and len(record) == 1 + bool(source):
        return [Conversation.from_turns(turns_of(turns, '"turns"'), source=source)]
    metadata: dict[str, Any] = {"source": source, "id": id_of(record), "train_only": record.get("train_only") is True}
    if turns is None and record.get("text") is not None:
        return [Document(field(record, "text", str), **metadata)]
    turns = turns_of(turns, '"turns"')
    roles = [expect(role, str, "a role") for role in optional(record, "roles", list) or ()]
    if roles and len(roles) != len(turns):
        raise BadRecord(f"it has {len(roles)} roles for {len(turns)} turns")
    metadata |= _metadata(record)
    return [labelled_conversation(turns, roles, **metadata) if roles else Conversation.from_turns(turns, **metadata)]


def _metadata(record: dict[str, Any]) -> dict[str, Any]:
    """The optional fields of a record, as arguments for `Conversation.from_turns`."""
    if (first_role := optional(record, "first_role", str) or USER) not in (USER, ASSISTANT):
        raise BadRecord(f'expected user or assistant for "first_role", found {first_role!r:.40}')
    return {
        "first_role": first_role,
        "system": optional(record, "system", str),
        "domain": optional(record, "domain", str),
        "knowledge": facts_of(record.get("knowledge") or []) or None,
    }


def _content(message: dict[str, Any], key: str) -> str:
    content = message.get(key)
    if not isinstance(content, list):
        return expect(content, str, f'"{key}"')
    if any(field(part, "type", str) not in ("text", "input_text", "output_text") for part in content):
        raise SkippedRecord("not_text")
    return "".join(field(part, "text", str) for part in content)


def _from_messages(record: Any, list_keys: Sequence[str], role_key: str, content_key: str) -> list[Record]:
    if isinstance(record, list):
        record = {list_keys[0]: record}
    found = next((record[key] for key in list_keys if expect(record, dict, "the record").get(key)), None)
    turns, labels = [], []
    for message in expect(found, list, f'"{list_keys[0]}"'):
        labels.append(field(message, role_key, str))
        # Checked before the content, which a tool call may not have.
        if role_of(labels[-1]) == TOOL or message.get("tool_calls") or message.get("function_call"):
            raise SkippedRecord("tool_use")
        turns.append(_content(message, content_key))
    metadata: dict[str, Any] = _metadata(record) | {"train_only": record.get("train_only") is True}
    facts = metadata.pop("knowledge")  # Set afterwards, since their `turn` already leaves out system messages.
    conversation = labelled_conversation(turns_of(turns), labels, **metadata)
    conversation.knowledge = facts
    return [conversation]


def parse_messages(record: Any) -> list[Record]:
    return _from_messages(record, ("messages", "conversations", "conversation"), "role", "content")


def parse_sharegpt(record: Any) -> list[Record]:
    return _from_messages(record, ("conversations", "conversation", "items"), "from", "value")


def _refuse_error_values(cells: Sequence[str]) -> None:
    if not _SPREADSHEET_ERRORS.isdisjoint(cells):
        raise BadRecord(f"it holds a spreadsheet's error, {min(_SPREADSHEET_ERRORS.intersection(cells))}")


def _exchange(record: dict[str, Any], question: str, answer: str, system: str | None) -> list[Record]:
    """A question and its answer, after any earlier pairs in `history`."""
    turns = []
    for entry in optional(record, "history", list) or ():
        turns += [entry] if isinstance(entry, str) else turns_of(entry, "a pair of the history")
    if len(turns) % 2:
        raise BadRecord('expected pairs of a question and an answer in "history"')
    if not (question.strip() and answer.strip()):
        raise SkippedRecord("empty_field")
    _refuse_error_values((question, answer))
    turns += [question, answer]
    return [Conversation.from_turns(turns, [USER, ASSISTANT] * (len(turns) // 2), system=system or None)]


def parse_alpaca(record: Any) -> list[Record]:
    question = "\n".join(filter(None, (field(record, "instruction", str), optional(record, "input", str))))
    return _exchange(record, question, field(record, "output", str), optional(record, "system", str))


def parse_qa(record: Any, columns: Columns | None = None) -> list[Record]:
    questions, answers, systems, details = qa_keys(tuple(expect(record, dict, "the record")), columns)
    if not (questions and answers):
        raise BadRecord("it has no question field or no answer field")
    if len(questions) > 1 or len(answers) > 1:
        ambiguous = " and ".join(questions if len(questions) > 1 else answers)
        raise BadRecord(f"{ambiguous} could mean the same. Name the two to use with --columns")
    question = "\n".join(filter(None, (_cell_text(record, key) for key in dict.fromkeys([*questions, *details]))))
    return _exchange(
        record, question, _cell_text(record, answers[0]), _cell_text(record, systems[0]) if systems else None
    )


def _cell_text(record: dict[str, Any], key: str) -> str:
    return str(record[key]) if type(record[key]) in (int, float) else optional(record, key, str) or ""


def parse_tsv(line: str) -> list[Record]:
    turns = cells_of(line)
    if len(turns) < 2:
        raise BadRecord("expected turns split by tabs, found no tab between two turns")
    if "#" in line:
        _refuse_error_values(turns)
    return [Conversation.from_turns(turns)]


def parse_block(block: str) -> list[Record]:
    lines = block.split("\n")
    labelled = labelled_turns(lines)
    if labelled is None:
        return [Conversation.from_turns([line.strip() for line in lines])]
    return [labelled_conversation([turn for _, turn in labelled], [label for label, _ in labelled])]


def parse_text_line(line: str) -> list[Record]:
    return [Document(line.strip())]
