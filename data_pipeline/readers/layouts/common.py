"""The layouts in which people keep their own data."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation
from pangu_dialogue.data_pipeline.readers.layouts.base import (
    BadRecord,
    Unwanted,
    cells_of,
    expect,
    facts_of,
    field,
    id_of,
    optional,
    plain_name,
    turns_of,
)
from pangu_dialogue.data_pipeline.readers.layouts.roles import TOOL, labelled_conversation, role_of
from pangu_dialogue.data_pipeline.readers.layouts.speaker_labels import labelled_turns
from pangu_dialogue.data_pipeline.records import Document, Record

Columns = tuple[str, str]

# In each, a name of the first group wins over one of the second.
QUESTION_NAMES = (
    {"question", "questions", "q", "query", "prompt", "post", "user", "human", "ask",
     "问题", "问", "提问", "问句", "用户", "用户问题", "标准问", "标准问题", "客户问题", "問題", "問"},
    {"instruction"},
    {"input", "src", "source", "context", "text", "title", "输入", "上文", "上句", "标题"},
)  # fmt: skip
ANSWER_NAMES = (
    {"answer", "answers", "a", "response", "reply", "assistant", "completion",
     "答案", "回答", "答", "回复", "答复", "助手", "标准答案", "标准回答", "客服回复", "回覆"},
    {"output", "tgt", "target", "bot", "输出", "下文", "下句"},
)  # fmt: skip
_SPREADSHEET_ERRORS = frozenset(("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!"))
_DETAIL_NAMES = ({"input", "context"},)
_SYSTEM_NAMES = ({"system", "systemprompt", "系统提示", "系统提示词", "人设"},)


def parse_turns(record: Any) -> list[Record]:
    """The clean corpus's own layout, which holds plain text as well."""
    turns = expect(record, dict, "the record").get("turns") or record.get("dialog") or record.get("dialogue")
    source = (optional(record, "source", str) or "") if "source" in record else ""
    if turns is not None and len(record) == 1 + bool(source):
        return [Conversation.from_turns(turns_of(turns, '"turns"'), source=source)]
    about: dict[str, Any] = {"source": source, "id": id_of(record), "train_only": record.get("train_only") is True}
    if turns is None and record.get("text") is not None:
        return [Document(field(record, "text", str), **about)]
    turns = turns_of(turns, '"turns"')
    roles = [expect(role, str, "a role") for role in optional(record, "roles", list) or ()]
    if roles and len(roles) != len(turns):
        raise BadRecord(f"it has {len(roles)} roles for {len(turns)} turns")
    about |= _about(record)
    return [labelled_conversation(turns, roles, **about) if roles else Conversation.from_turns(turns, **about)]


def _about(record: dict[str, Any]) -> dict[str, Any]:
    """What a record says beside its turns."""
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
        raise Unwanted("not_text")
    return "".join(field(part, "text", str) for part in content)


def _from_messages(record: Any, list_keys: Sequence[str], role_key: str, content_key: str) -> list[Record]:
    if isinstance(record, list):
        record = {list_keys[0]: record}
    found = next((record[key] for key in list_keys if expect(record, dict, "the record").get(key)), None)
    turns, labels = [], []
    for message in expect(found, list, f'"{list_keys[0]}"'):
        labels.append(field(message, role_key, str))
        # These have no text of their own to read.
        if role_of(labels[-1]) == TOOL or message.get("tool_calls") or message.get("function_call"):
            raise Unwanted("tool_use")
        turns.append(_content(message, content_key))
    about: dict[str, Any] = _about(record) | {"train_only": record.get("train_only") is True}
    facts = about.pop("knowledge")  # Their `turn` does not count system messages.
    conversation = labelled_conversation(turns_of(turns), labels, **about)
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
        raise Unwanted("empty_field")
    _refuse_error_values((question, answer))
    turns += [question, answer]
    return [Conversation.from_turns(turns, [USER, ASSISTANT] * (len(turns) // 2), system=system or None)]


def parse_alpaca(record: Any) -> list[Record]:
    question = "\n".join(filter(None, (field(record, "instruction", str), optional(record, "input", str))))
    return _exchange(record, question, field(record, "output", str), optional(record, "system", str))


def _named(keys: Iterable[str], groups: Iterable[set[str]]) -> list[str]:
    return next(filter(None, ([key for key in keys if plain_name(key) in group] for group in groups)), [])


@lru_cache(maxsize=64)
def qa_keys(keys: tuple[str, ...], columns: Columns | None) -> tuple[list[str], ...]:
    """The keys that could be the question, the answer, the system prompt, and more of the question."""
    questions, answers = (QUESTION_NAMES, ANSWER_NAMES) if columns is None else ([{plain_name(c)}] for c in columns)
    details = [] if columns else _named(keys, _DETAIL_NAMES)
    return _named(keys, questions), _named(keys, answers), _named(keys, _SYSTEM_NAMES), details


def is_text_key(key: str, columns: Columns | None) -> bool:
    """Whether a field of this name could be learned from."""
    return any(qa_keys((key,), columns))


def parse_qa(record: Any, columns: Columns | None = None) -> list[Record]:
    questions, answers, systems, details = qa_keys(tuple(expect(record, dict, "the record")), columns)
    if not (questions and answers):
        raise BadRecord("it has no question field or no answer field")
    if len(questions) > 1 or len(answers) > 1:
        rivals = " and ".join(questions if len(questions) > 1 else answers)
        raise BadRecord(f"{rivals} could mean the same. Name the two to use with --columns")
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
    said = labelled_turns(lines)
    if said is None:
        return [Conversation.from_turns([line.strip() for line in lines])]
    return [labelled_conversation([turn for _, turn in said], [label for label, _ in said])]


def parse_text_line(line: str) -> list[Record]:
    return [Document(line.strip())]
