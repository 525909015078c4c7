"""Look up the facts that the next reply may need, following the subject under discussion."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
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
_FOLLOWED_TURNS, _TURN_CHARS, _SETTING_CHARS = 40, 500, 2
_KDCONV_PASSAGE = "Information"
_SENTENCE = re.compile(r"(?:(?!\. )[^。！？!?\n])+[。！？!?.]*[”’）]*")
_CLAUSE, _QUESTION = (
    re.compile(r"[^，,；;、 ]+[，,；;、 ]*"),
    re.compile("[?？吗呢么啥哪几]|多少|多久|多长|[不没][贵有要]|告诉"),
)
_DISAMBIGUATION = re.compile(r"(?<=.)[（(].*[）)]$")
# Without a subject to go by, the last turns stand for the topic.
_TURN_WEIGHTS = (1.0, 0.5, 0.25)


def short_name(subject: str) -> str:
    """Encyclopaedias tell namesakes apart in brackets, which no one says."""
    return _DISAMBIGUATION.sub("", subject).strip()


def fact_text(fact: Fact) -> str:
    """How a fact stands in a prompt."""
    relation = None if fact.relation == _KDCONV_PASSAGE else fact.relation
    label = " ".join(filter(None, (fact.subject and short_name(fact.subject), relation)))
    return f"{label}：{fact.value}" if label else fact.value


def pieces_of(fact: Fact) -> Iterator[Fact]:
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


def share_stated(value: str, text: str) -> float:
    """How much of a value stands in a text that `match_key` has made."""
    bare = match_key(value)
    pairs = list(map("".join, pairwise(bare))) or [bare]
    return sum(pair in text for pair in pairs) / len(pairs)


@cache
def _cues() -> dict[str, list[str]]:
    lines = (line.split(":") for line in read_word_list(Path(__file__).with_name("relation_cues.txt")))
    return {name: f"{names} {cues}".split() for names, cues in lines for name in names.split()}


def _asks_for(relation: str | None, question: str) -> int:
    """Where the question's last cue for the relation ends, or 0."""
    cues = _cues().get(relation, [relation.lower()]) if relation else []
    return max((question.rfind(cue) + len(cue) for cue in cues if cue in question), default=0)


def _question_in(turn: str) -> str:
    """Its last question, or else its last sentence."""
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
        self.facts = [Fact(*each) for each in dict.fromkeys((own.value, own.subject, own.relation) for own in pieces)]
        self._rows_of: dict[str, list[int]] = {}
        for row, fact in enumerate(self.facts):
            self._rows_of.setdefault(short_name(fact.subject or "").lower(), []).append(row)
        # A fact whose subject cannot be followed is found by its words, as a passage is.
        searched = [not fact.relation or len(short_name(fact.subject or "")) < 2 for fact in self.facts]
        self._passages = np.flatnonzero(searched)
        self._names = ahocorasick.Automaton()
        for full in {(fact.subject or "").lower() for fact in self.facts}:
            for name in (full, short_name(full)):
                if len(name) > 1 and short_name(full):  # One character would be found in every turn.
                    self._names.add_word(name, name)
        self._names.make_automaton()
        self._index = retriever(
            [
                f"{(fact.subject or '') * own} {fact.relation or ''} {fact.value}"
                for fact, own in zip(self.facts, searched, strict=True)
            ]
        )

    def look_up(self, turns: Sequence[str], count: int) -> list[Fact]:
        """Best first: what was asked for, then what is closest to the last turn and has not been said."""
        turns, subject = _recent(turns), self.subject_of(turns)
        question = _question_in(turns[-1].replace(subject or "\0", ""))
        closeness = self._index.scores(question)
        passages = self._closest_passages(turns, 4 * count)
        rows = list(dict.fromkeys(passages + (self._rows_of[subject] if subject else [])))
        last, said = match_key(turns[-1]), match_key("".join(turns))

        def merit(place: int) -> tuple[float, ...]:
            fact = self.facts[row := rows[place]]
            asked = _asks_for(fact.relation, question) * (share_stated(fact.value, last) < 0.8)
            is_new = share_stated(fact.value, said) < 0.5
            is_prose = not fact.relation or fact.relation not in _cues()
            return asked, is_new, is_prose, np.inf if place < len(passages) else closeness[row], -place

        return [self.facts[rows[place]] for place in sorted(range(len(rows)), key=merit, reverse=True)[:count]]

    def restated(self, text: str, stated: Sequence[Fact], subject: str, said: str) -> tuple[str, list[Fact]] | None:
        """A reply about anything, made true of `subject`, and the facts that it then has. None if that cannot be done.

        `said` is the match_key of the conversation so far.
        """
        own, used = [self.facts[row] for row in self._rows_of[subject]], list[Fact]()
        for fact in stated:
            alike, old = (
                [each for each in own if each.relation == fact.relation and each not in used],
                fact.value.rstrip("。"),
            )
            if short_name(fact.subject or "").lower() == subject and (
                same := [each for each in alike if each.value in fact.value]
            ):
                used.append(max(same, key=lambda each: share_stated(each.value, match_key(text))))
            elif alike and old and text.count(old) == 1 and fact.relation != _KDCONV_PASSAGE:
                used.append(new := min(alike, key=lambda each: match_key(each.value) in said))
                text = text.replace(old, new.value.rstrip("。"))
                text = text.replace(fact.subject, short_name(new.subject or "")) if fact.subject else text
            else:
                return None
        values = "".join(each.value for each in used).lower()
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
        """The last one named. A name inside a fact of the present one, such as a street in its address, is no move."""
        subject = None
        for turn in _recent(turns):
            values = [self.facts[row].value.lower() for row in self._rows_of.get(subject or "", ())]
            for start, end in self._mentions(turn):
                settings = (turn[max(start - _SETTING_CHARS, 0) : end], turn[start : end + _SETTING_CHARS])
                if not any(
                    len(each) == end - start + _SETTING_CHARS and each in value for each in settings for value in values
                ):
                    subject = short_name(turn[start:end])
        return subject

    def _mentions(self, turn: str) -> list[tuple[int, int]]:
        """Those that are no part of a longer one."""
        found = self._names.iter(turn) if len(self._names) else ()
        spans, kept = ((last + 1 - len(name), last + 1) for last, name in found), list[tuple[int, int]]()
        for start, end in sorted(spans, key=lambda span: (span[0], -span[1])):
            if not (kept and end <= kept[-1][1]) and not cuts_latin_word(turn, start, end):
                kept.append((start, end))
        return kept
