"""Looks up the facts that the next reply may need, by following the subject under discussion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise, starmap
from pathlib import Path

import ahocorasick
import numpy as np

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.data_pipeline.words import cuts_latin_word, read_word_list
from pangu_dialogue.model.retrieval.bm25 import Bm25Retriever
from pangu_dialogue.model.retrieval.retriever import RetrieverFactory

# A longer value is a passage, and is looked up a piece at a time.
WHOLE_VALUE_CHARS, _PIECE_CHARS = 100, 50
_FOLLOWED_TURNS, _TURN_CHARS, _QUOTE_CONTEXT_CHARS = 40, 500, 2
_KDCONV_PASSAGE = "Information"
_SENTENCE = re.compile(r"(?:(?!\. )[^。！？!?\n])+[。！？!?.]*[”’）]*")
_CLAUSE, _QUESTION = (
    re.compile(r"[^，,；;、 ]+[，,；;、 ]*"),
    re.compile("[?？吗呢么啥哪几]|多少|多久|多长|[不没][贵有要]|告诉"),
)
_DISAMBIGUATION = re.compile(r"(?<=.)[（(].*[）)]$")
# Passages are searched for with the last three turns, newest first.
_TURN_WEIGHTS = (1.0, 0.5, 0.25)


def short_name(subject: str) -> str:
    """Removes an encyclopaedia's note in brackets, as in 天坛公园（北京）, which no one says in a conversation."""
    return _DISAMBIGUATION.sub("", subject).strip()


def fact_text(fact: Fact) -> str:
    """A fact as it is written in a prompt."""
    relation = None if fact.relation == _KDCONV_PASSAGE else fact.relation
    label = " ".join(filter(None, (fact.subject and short_name(fact.subject), relation)))
    return f"{label}：{fact.value}" if label else fact.value


def pieces_of(fact: Fact) -> Iterator[Fact]:
    """Splits a long value into sentences, and a long sentence at its commas."""
    if len(fact.value) <= (WHOLE_VALUE_CHARS if fact.relation else _PIECE_CHARS):
        yield fact
        return
    for sentence in _SENTENCE.findall(fact.value):
        pieces = [""]
        for clause in _CLAUSE.findall(sentence):
            if pieces[-1] and len(pieces[-1]) + len(clause) > _PIECE_CHARS:
                pieces.append("")
            pieces[-1] += clause
        for piece in map(str.strip, pieces):
            for start in range(0, len(piece), WHOLE_VALUE_CHARS):
                yield replace(fact, value=piece[start : start + WHOLE_VALUE_CHARS])


def share_stated(value: str, text_key: str) -> float:
    """The share of the value's character bigrams that a text has. `text_key` is the text's `match_key`."""
    bare = match_key(value)
    pairs = list(map("".join, pairwise(bare))) or [bare]
    return sum(pair in text_key for pair in pairs) / len(pairs)


@cache
def _cues() -> dict[str, list[str]]:
    """For each relation, the words with which a question asks for it."""
    lines = (line.split(":") for line in read_word_list(Path(__file__).with_name("relation_cues.txt")))
    return {name: f"{names} {cues}".split() for names, cues in lines for name in names.split()}


def _asks_for(relation: str | None, question: str) -> int:
    """Where the question's last cue for the relation ends, or 0."""
    cues = _cues().get(relation, [relation.lower()]) if relation else []
    return max((question.rfind(cue) + len(cue) for cue in cues if cue in question), default=0)


def _question_in(turn: str) -> str:
    """The turn's last question, or else its last sentence."""
    sentences: list[str] = _SENTENCE.findall(turn) or [""]
    return next(filter(_QUESTION.search, reversed(sentences)), sentences[-1])


def is_asked_for(fact: Fact, turn: str) -> bool:
    question = _question_in(turn[-_TURN_CHARS:].lower())
    return bool(_QUESTION.search(question) and _asks_for(fact.relation, question)) and fact.value not in turn


def _recent(turns: Sequence[str]) -> list[str]:
    return [turn[-_TURN_CHARS:].lower() for turn in turns[-_FOLLOWED_TURNS:]]


class KnowledgeBase:
    def __init__(self, facts: Iterable[Fact], retriever: RetrieverFactory = Bm25Retriever) -> None:
        pieces = (piece for fact in facts for piece in pieces_of(fact))
        self.facts = list(starmap(Fact, dict.fromkeys((fact.value, fact.subject, fact.relation) for fact in pieces)))
        self._rows_of: dict[str, list[int]] = {}
        for row, fact in enumerate(self.facts):
            self._rows_of.setdefault(short_name(fact.subject or "").lower(), []).append(row)
        # A fact without a relation, or with too short a subject, is treated as a passage and found by its words.
        are_passages = [not fact.relation or len(short_name(fact.subject or "")) < 2 for fact in self.facts]
        self._passages = np.flatnonzero(are_passages)
        self._names = ahocorasick.Automaton()
        for full in {(fact.subject or "").lower() for fact in self.facts}:
            for name in (full, short_name(full)):
                if len(name) > 1 and short_name(full):  # One character would be found in every turn.
                    self._names.add_word(name, name)
        self._names.make_automaton()
        self._index = retriever(
            [
                f"{(fact.subject or '') * is_passage} {fact.relation or ''} {fact.value}"
                for fact, is_passage in zip(self.facts, are_passages, strict=True)
            ]
        )

    def look_up(self, turns: Sequence[str], count: int) -> list[Fact]:
        """Best first: what the last turn asks for, then what has not been said yet and is most like that turn."""
        turns, subject = _recent(turns), self.subject_of(turns)
        question = _question_in(turns[-1].replace(subject or "\0", ""))
        similarity = self._index.scores(question)
        passages = self._closest_passages(turns, 4 * count)
        rows = list(dict.fromkeys(passages + (self._rows_of[subject] if subject else [])))
        last_key, history_key = match_key(turns[-1]), match_key("".join(turns))

        def sort_key(position: int) -> tuple[float, ...]:
            fact = self.facts[row := rows[position]]
            asked = _asks_for(fact.relation, question) * (share_stated(fact.value, last_key) < 0.8)
            is_new = share_stated(fact.value, history_key) < 0.5
            is_prose = not fact.relation or fact.relation not in _cues()
            return asked, is_new, is_prose, np.inf if position < len(passages) else similarity[row], -position

        return [self.facts[rows[position]] for position in sorted(range(len(rows)), key=sort_key, reverse=True)[:count]]

    def adapt_reply(
        self, text: str, stated: Sequence[Fact], subject: str, history_key: str
    ) -> tuple[str, list[Fact]] | None:
        """Rewrites a reply that uses the facts `stated` so that it is true of `subject`.

        Returns the new text and its facts, or None if that cannot be done. `history_key` is the `match_key` of the
        conversation so far. It is used to prefer values that have not been said yet.
        """
        subject_facts, used = [self.facts[row] for row in self._rows_of[subject]], list[Fact]()
        for old in stated:
            matches = [fact for fact in subject_facts if fact.relation == old.relation and fact not in used]
            old_value, has_same_subject = old.value.rstrip("。"), short_name(old.subject or "").lower() == subject
            if has_same_subject and (same := [fact for fact in matches if fact.value in old.value]):
                used.append(max(same, key=lambda fact: share_stated(fact.value, match_key(text))))
            elif matches and old_value and text.count(old_value) == 1 and old.relation != _KDCONV_PASSAGE:
                used.append(new := min(matches, key=lambda fact: match_key(fact.value) in history_key))
                text = text.replace(old_value, new.value.rstrip("。"))
                text = text.replace(old.subject, short_name(new.subject or "")) if old.subject else text
            else:
                return None
        # The reply must not name any other subject, except inside one of the new values.
        values = "".join(fact.value for fact in used).lower()
        names = (text.lower()[start:end] for start, end in self._mentions(text.lower()))
        return (text, used) if all(short_name(name) == subject or name in values for name in names) else None

    def _closest_passages(self, turns: Sequence[str], count: int) -> list[int]:
        if not len(self._passages):
            return []
        weighted = zip(_TURN_WEIGHTS, reversed(turns), strict=False)
        scores = np.sum([weight * self._index.scores(turn)[self._passages] for weight, turn in weighted], axis=0)
        best = np.argsort(-scores, kind="stable")[:count]
        rows: list[int] = self._passages[best[scores[best] > scores.max() / 2]].tolist()
        return rows

    def subject_of(self, turns: Sequence[str]) -> str | None:
        """The last subject named. A name quoted from its facts, such as a street in its address, does not count."""
        subject = None
        for turn in _recent(turns):
            values = [self.facts[row].value.lower() for row in self._rows_of.get(subject or "", ())]
            for start, end in self._mentions(turn):
                quotes = (turn[max(start - _QUOTE_CONTEXT_CHARS, 0) : end], turn[start : end + _QUOTE_CONTEXT_CHARS])
                if not any(
                    len(quote) == end - start + _QUOTE_CONTEXT_CHARS and quote in value
                    for quote in quotes
                    for value in values
                ):
                    subject = short_name(turn[start:end])
        return subject

    def _mentions(self, turn: str) -> list[tuple[int, int]]:
        """Where the turn names a subject. A name inside a longer name is left out."""
        found = self._names.iter(turn) if len(self._names) else ()
        spans, kept = ((last + 1 - len(name), last + 1) for last, name in found), list[tuple[int, int]]()
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not (kept and end <= kept[-1][1]) and not cuts_latin_word(turn, start, end):
                kept.append((start, end))
        return kept
