"""Parsers for the layouts of published corpora."""

import re
from typing import Any

from pangu_dialogue.data_pipeline.conversation import ASSISTANT, USER, Conversation, Fact
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.layouts.base import cells_of, expect, facts_of, field, optional, turns_of
from pangu_dialogue.data_pipeline.readers.layouts.roles import labelled_conversation
from pangu_dialogue.data_pipeline.records import Record


def parse_lccc(record: Any) -> list[Record]:
    return [Conversation.from_turns(turns_of(record, "the record"))]


_SPEAKER_KEYS = ("role", "speaker", "sender", "from")


def parse_kdconv(record: Any) -> list[Record]:
    messages = field(record, "messages", list)
    turns = turns_of([field(message, "message", str) for message in messages])
    facts = [
        Fact(field(attr, "attrvalue", str), field(attr, "name", str), field(attr, "attrname", str), index)
        for index, message in enumerate(messages)
        for attr in optional(message, "attrs", list) or ()
    ]
    # KdConv names no speakers, but a user's log of the same shape may.
    if key := next((key for key in _SPEAKER_KEYS if type(messages[0].get(key)) is str), None):
        return [labelled_conversation(turns, [field(message, key, str) for message in messages], knowledge=facts)]
    return [Conversation.from_turns(turns, knowledge=facts or None)]


def parse_crosswoz(record: Any) -> list[Record]:
    field(record, "sys-usr", list)
    messages = field(record, "messages", list)
    turns = turns_of([field(message, "content", str) for message in messages])
    return [labelled_conversation(turns, [field(message, "role", str) for message in messages])]


def parse_xpersona(record: Any) -> list[Record]:
    """The persona is that of the second speaker of each pair."""
    persona, pairs = turns_of(field(record, "persona", list), '"persona"'), field(record, "dialogue", list)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecord('expected "dialogue" to be a list of pairs')
    turns = turns_of([turn for pair in pairs for turn in pair])
    return [Conversation.from_turns(turns, [USER, ASSISTANT] * len(pairs), system=" ".join(persona) or None)]


_DOUBAN_LABEL = re.compile(r' *"?([01])(\.0+)?"? *')


def parse_douban(line: str) -> list[Record]:
    label, *turns = cells_of(line)
    match = _DOUBAN_LABEL.fullmatch(label)
    if not match or len(turns) < 2:
        raise BadRecord("expected a label of 0 or 1, a context and a reply, split by tabs")
    if match[1] == "0":
        raise SkippedRecord("wrong_reply", Conversation.from_turns(turns[:-1]))
    return [Conversation.from_turns(turns)]


def parse_stc_pair(pair: str) -> list[Record]:
    return [Conversation.from_turns([turn.strip() for turn in pair.split("\n")])]


def parse_rgc(line: str) -> list[Record]:
    """The last two fields are a pair retrieved from elsewhere in the corpus. Reading them would duplicate it."""
    fields = line.split("|")
    if len(fields) != 4 or not fields[0].strip():
        raise BadRecord(f"expected four fields split by |, found {len(fields)}")
    return [Conversation.from_turns([fields[0].strip(), fields[1].strip()])]


def parse_naturalconv(record: Any) -> list[Record]:
    field(record, "dialog_id", str)
    return [Conversation.from_turns(turns_of(field(record, "content", list)))]


def _tagged_text(entry: Any) -> str:
    if not (isinstance(entry, list) and len(entry) > 1 and all(str(tag).isdigit() for tag in entry[1:])):
        raise BadRecord("expected a text followed by its emotion tags")
    return expect(entry[0], str, "a tagged text")


def parse_emotional_stc(record: Any) -> list[Record]:
    """A post with a list of replies, or in NLPCC's copy with one."""
    if len(expect(record, list, "the record")) != 2 or not expect(record[1], list, "the replies"):
        raise BadRecord("expected a post and its replies")
    post, replies = record
    return [
        Conversation.from_turns([_tagged_text(post), _tagged_text(reply)])
        for reply in (replies if isinstance(replies[0], list) else [replies])
    ]


_QUESTION_KEYS = frozenset(("instruction", "prompt", "query", "question"))
_DURECDIAL_MARK = re.compile(r"^\[\d\] ")


def parse_luge(record: Any) -> list[Record]:
    if not _QUESTION_KEYS.isdisjoint(expect(record, dict, "the record")):
        raise BadRecord("it has a question of its own, which this layout would lose")
    if record.get("conversation") is not None:
        turns = turns_of(record["conversation"], '"conversation"')
    else:
        history = record.get("history", record.get("context"))
        history = history.split("\t") if isinstance(history, str) else expect(history, list, '"history"')
        # DuConv's test files have no replies.
        reply = [] if record.get("response") is None and "goal" in record else [field(record, "response", str)]
        turns = turns_of([*filter(lambda turn: turn != "", history), *reply], '"history"')
    if str(record.get("label")).lower() in ("0", "0.0", "false"):  # Douban's label for a wrong reply.
        raise SkippedRecord("wrong_reply", Conversation.from_turns(turns[:-1]) if len(turns) > 1 else None)
    if isinstance(record.get("goal"), str):
        turns = [_DURECDIAL_MARK.sub("", turn) for turn in turns]
    return [Conversation.from_turns(turns, knowledge=facts_of(record.get("knowledge") or []) or None)]


def parse_duconv(record: Any) -> list[Record]:
    """The triples in `goal` count as knowledge too, except the START entry, which only orders the topics."""
    links = [
        triple for triple in field(record, "goal", list) if not (isinstance(triple, list) and "START" in triple[:1])
    ]
    knowledge = field(record, "knowledge", list)
    return parse_luge({**record, "knowledge": [*knowledge, *(link for link in links if link not in knowledge)]})


def _forum_answer(record: Any, answer_key: str, domain_key: str) -> list[Record]:
    title, detail = field(record, "title", str).strip(), (optional(record, "desc", str) or "").strip()
    # The description is often empty, or the title again with or without more.
    if title.startswith(detail.rstrip("?？")):
        question = title
    else:
        question = detail if detail.startswith(title.rstrip("?？.… ")) else f"{title}\n{detail}"
    return [
        Conversation.from_turns(
            [question, field(record, answer_key, str).strip()], domain=optional(record, domain_key, str)
        )
    ]


def parse_webtext(record: Any) -> list[Record]:
    if "answer_id" not in expect(record, dict, "the record"):
        raise BadRecord('it has no "answer_id"')
    return _forum_answer(record, "content", "topic")


def parse_baike(record: Any) -> list[Record]:
    if not {"qid", "desc"} & expect(record, dict, "the record").keys():
        raise BadRecord('it has no "qid"')
    return _forum_answer(record, "answer", "category")
