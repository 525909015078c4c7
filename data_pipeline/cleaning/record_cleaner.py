"""Apply every rule that needs only the record itself."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from pangu_dialogue.data_pipeline.cleaning.erasers import Eraser, erasers, repeat_collapser
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.screens import Screens
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.triage import Triage
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.overlap import skeleton
from pangu_dialogue.data_pipeline.records import Document, Record

# Erasing can uncover more noise, as in &lt;br&gt;. What is still not clean after this many rounds is all noise.
_MAX_ROUNDS = 8

Span = tuple[int, int]


class Piece(NamedTuple):
    """A record, or a stretch of one, with the skeleton of each of its turns."""

    record: Record
    skeletons: list[str]

    @classmethod
    def of(cls, record: Record) -> "Piece":
        return cls(record, [skeleton(text) for text in record.texts])


def turns_for_triage(record: Record) -> list[str]:
    """Plain text has rules of its own, so it gets a stand-in that is never changed and never passes."""
    return record.turns if isinstance(record, Conversation) else [""]


def spans_between(faults: Sequence[str | None]) -> list[Span]:
    """The stretches of two turns or more that lie between faulty turns."""
    cuts = [-1, *(index for index, fault in enumerate(faults) if fault), len(faults)]
    return [(before + 1, after) for before, after in pairwise(cuts) if after - before > 2]


class _Tidier:
    def __init__(self, rules: Rules, chosen: Sequence[Eraser]) -> None:
        self._steps = [(eraser.name, re.compile(f"[{eraser.needs}]").search, eraser.change) for eraser in chosen]
        self._may_need_erasing = re.compile(f"[{''.join(dict.fromkeys(e.needs for e in chosen))}\x00]").search
        self._collapse = repeat_collapser(rules.repeat) if rules.repeat.enabled else str

    def __call__(self, text: str, place: str, tally: Tally) -> str:
        original, used = text, {}
        for _ in range(_MAX_ROUNDS):
            start = text
            for name, is_needed, change in self._steps if self._may_need_erasing(text) else ():
                if is_needed(text) and (changed := change(text)) != text:
                    text, used[name] = changed, True
            if (changed := self._collapse(text)) != text:
                text, used["repeat"] = changed, True
            if text == start:
                break
        else:
            text = ""
        for name in used:
            tally.note_change(name, place, original, text)
        return text


class RecordCleaner:
    def __init__(self, rules: Rules) -> None:
        chosen = erasers(rules)
        self._tidy_turn = _Tidier(rules, chosen)
        self._tidy_prose = _Tidier(rules, [eraser for eraser in chosen if eraser.for_prose])
        self.screens = Screens(rules)
        self.triage = Triage(rules, self.screens)
        self._rules = rules

    def tidy_all(self, records: Sequence[Record], locate: Callable[[int], tuple[str, Tally]]) -> list[Record]:
        """The records with their texts changed and nothing dropped. `locate` gives a record's place and its tally."""
        tidied = list(records)
        for index, record in enumerate(records):
            if isinstance(record, Document):
                tidied[index] = replace(record, text=self._tidy_prose(record.text, *locate(index)))
            elif record.system or record.knowledge:
                system = record.system and self._tidy_prose(record.system, *locate(index))
                facts = record.knowledge and [self._tidy_fact(fact, *locate(index)) for fact in record.knowledge]
                tidied[index] = replace(record, system=system or None, knowledge=facts)
        for index, turn in self.triage.untidy_turns([turns_for_triage(record) for record in records]):
            dialogue = tidied[index]
            if isinstance(dialogue, Conversation):
                turns = dialogue.turns
                turns[turn] = self._tidy_turn(turns[turn], *locate(index))
                tidied[index] = dialogue.with_turns(turns)
        return tidied

    def _tidy_fact(self, fact: Fact, place: str, tally: Tally) -> Fact:
        subject, relation = (text and self._tidy_prose(text, place, tally) for text in (fact.subject, fact.relation))
        return Fact(self._tidy_prose(fact.value, place, tally), subject or None, relation or None, fact.turn)

    def judge(self, tidied: Record, original: Record, place: str, tally: Tally) -> list[Piece]:
        """What survives. If nothing does, the record is counted under the first rule that struck it."""
        whole = Piece.of(tidied)
        if isinstance(tidied, Document):
            if fault := self.screens.prose_fault(tidied.text):
                tally.note_removal(fault, place, original.texts, turns=1)
                tally.dropped[fault] += 1
            return [] if fault else [whole]

        faults = self.screens.turn_faults(tidied.turns, whole.skeletons)
        spans = spans_between(faults) if any(faults) else [(0, len(faults))]
        if self._rules.too_many_turns.enabled:
            spans = [part for span in spans for part in self._shorten(span, tidied, place, tally)]
        spans, reason = self.settle(tidied, faults, spans, place, tally, shown=original.texts)
        if reason:
            tally.dropped[reason] += 1
        if spans == [(0, len(faults))]:
            return [whole]
        return [Piece(tidied.piece(start, end), whole.skeletons[start:end]) for start, end in spans]

    def settle(
        self,
        dialogue: Conversation,
        faults: Sequence[str | None],
        spans: Sequence[Span],
        place: str,
        tally: Tally,
        shown: Sequence[str],
    ) -> tuple[list[Span], str | None]:
        """Count the faulty turns and judge the spans. Returns those that stand, or else why none does."""
        reasons, standing = [], []
        for index, fault in enumerate(faults):
            if fault:
                reasons.append(fault)
                tally.note_removal(fault, place, shown[max(0, index - 1) : index + 1], turns=1)
        for start, end in spans:
            if fault := self.screens.dialogue_fault(dialogue.turns[start:end]):
                reasons.append(fault)
                tally.note_removal(fault, place, shown[start:end], turns=end - start)
            else:
                standing.append((start, end))
        return standing, None if standing else reasons[0]

    def _shorten(self, span: Span, dialogue: Conversation, place: str, tally: Tally) -> Iterator[Span]:
        """Parts of near-equal length and whole exchanges, so that no turn is parted from its answer."""
        start, end = span
        limit = self._rules.too_many_turns.max_turns
        exchanges = math.ceil((end - start) / 2)
        parts = math.ceil(exchanges / (limit // 2)) if end - start > limit else 1
        cuts = [*(start + 2 * (exchanges * part // parts) for part in range(parts)), end]
        for cut in cuts[1:-1]:
            tally.note_change("too_many_turns", place, dialogue.turns[cut], "(starts a new dialogue)")
        yield from pairwise(cuts)


@lru_cache(maxsize=4)
def cleaner_for(rules: Rules, word_lists_version: str) -> RecordCleaner:
    """Built once in each worker. The version tells apart two runs whose word lists have the same paths."""
    return RecordCleaner(rules)
