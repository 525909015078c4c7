"""Recognize the question, the answer and the id among a table's columns or a JSON record's keys."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

# The value of --columns: the question's column and the answer's, by name or by number.
Columns = tuple[str, str]

# Each is a sequence of groups of names. A name in an earlier group wins over one in a later group.
_QUESTION_NAMES = (
    {"question", "questions", "q", "query", "prompt", "post", "user", "human", "ask",
     "问题", "问", "提问", "问句", "用户", "用户问题", "标准问", "标准问题", "客户问题", "問題", "問"},
    {"instruction"},
    {"input", "src", "source", "context", "text", "title", "输入", "上文", "上句", "标题"},
)  # fmt: skip
_ANSWER_NAMES = (
    {"answer", "answers", "a", "response", "reply", "assistant", "completion",
     "答案", "回答", "答", "回复", "答复", "助手", "标准答案", "标准回答", "客服回复", "回覆"},
    {"output", "tgt", "target", "bot", "输出", "下文", "下句"},
)  # fmt: skip
_DETAIL_NAMES = ({"input", "context"},)
_SYSTEM_NAMES = ({"system", "systemprompt", "系统提示", "系统提示词", "人设"},)
# An earlier name wins over a later one.
_ID_NAMES = (
    "id", "dialogid", "dialogueid", "conversationid", "convid", "sessionid", "chatid", "ticketid", "uuid", "answerid",
    "qid", "questionid", "faqid", "对话id", "会话id", "问题id", "工单id", "对话编号", "会话编号", "问题编号",
    "工单编号", "工单号", "编号", "編號", "序号", "序號", "no", "idx", "index",
)  # fmt: skip


class QaKeys(NamedTuple):
    """The keys that could hold each part of an exchange. `details` are appended to the question."""

    questions: list[str]
    answers: list[str]
    systems: list[str]
    details: list[str]


def normalized_name(header: str) -> str:
    """Lower case, without punctuation or notes in brackets: `USER_INPUT` is userinput, and `问题（必填）` is 问题."""
    return re.sub(r"\(.*\)|[\W_]", "", unicodedata.normalize("NFKC", header).lower())


def by_number(columns: Columns | None) -> bool:
    return columns is not None and all(column.isdecimal() for column in columns)


@lru_cache(maxsize=64)
def qa_keys(keys: tuple[str, ...], columns: Columns | None) -> QaKeys:
    def matching(groups: Iterable[set[str]]) -> list[str]:
        return next(filter(None, ([key for key in keys if normalized_name(key) in group] for group in groups)), [])

    if columns is None:
        return QaKeys(*map(matching, (_QUESTION_NAMES, _ANSWER_NAMES, _SYSTEM_NAMES, _DETAIL_NAMES)))
    questions, answers = (matching([{normalized_name(column)}]) for column in columns)
    return QaKeys(questions, answers, matching(_SYSTEM_NAMES), [])


def is_text_key(key: str, columns: Columns | None) -> bool:
    """Whether a field of this name could end up in a conversation."""
    return any(qa_keys((key,), columns))


def id_of(record: dict[str, Any]) -> str | None:
    key = _id_key(tuple(record))
    return (str(record[key]) or None) if key and type(record[key]) in (str, int) else None


@lru_cache(maxsize=64)
def _id_key(keys: tuple[str, ...]) -> str | None:
    by_name = {normalized_name(key): key for key in reversed(keys)}
    return next((by_name[name] for name in _ID_NAMES if name in by_name), None)
