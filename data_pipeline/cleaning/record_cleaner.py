"""Apply every rule that needs only the record itself."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch
from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.filters.record import FILTERS, Empty, Filter
from pangu_dialogue.data_pipeline.cleaning.normalizers.text import Eraser, erasers, maskers, mixes_scripts
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.speakers import even_parts, has_reply, select, spans_between
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.records import Document, Record

# Erasing can uncover more noise, as in &lt;br&gt;. What is still not clean after this many rounds is all noise.
_MAX_ROUNDS = 8

# A record's place in its file, and the tally that counts its changes.
Locate = Callable[[int], tuple[str, Tally]]


class Strike(NamedTuple):
    """A rule's rejection of the turns from `start` up to `end`."""

    rule: str
    start: int
    end: int


class Verdict(NamedTuple):
    """What is left of a record, what was rejected, and the indices of all the turns that are gone."""

    pieces: list[Record]
    strikes: list[Strike]
    lost: list[int]


class _Tidier:
    def __init__(self, chosen: Sequence[Eraser]) -> None:
        self._steps = [(each.name, re.compile(f"[{each.needs}]").search, each.change) for each in chosen]

    def __call__(self, text: str, place: str, tally: Tally) -> str:
        original, used = text, {}
        for _ in range(_MAX_ROUNDS):
            start = text
            for name, is_needed, change in self._steps:
                if is_needed(text) and (changed := change(text)) != text:
                    text, used[name] = changed, True
            if text == start:
                break
        else:
            text = ""
        for name in used:
            tally.note_change(name, place, original, text)
        return text


class _Tidiers(NamedTuple):
    turn: _Tidier
    prose: _Tidier

    @classmethod
    def of(cls, chosen: Sequence[Eraser]) -> "_Tidiers":
        return cls(_Tidier(chosen), _Tidier([eraser for eraser in chosen if eraser.for_prose]))


class RecordCleaner:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._erasers = rules, erasers(rules)
        self._tidiers = _Tidiers.of(self._erasers)
        self._keeping_script = _Tidiers.of([eraser for eraser in self._erasers if eraser.name != "traditional"])
        self._minds_script = rules.traditional.enabled and not rules.traditional.mixed
        self._mask_label = _Tidier(maskers(rules))
        self.filters = [kind(rules) for kind in FILTERS if getattr(rules, kind.name).enabled]
        # Test data is not filtered, since scores would then depend on the rules. But an empty reference has no score.
        self.test_filters = [each for each in self.filters if isinstance(each, Empty)]

    def tidy_all(self, records: Sequence[Record], locate: Locate) -> Batch:
        """The records with their texts changed and nothing dropped."""
        batch = Batch(records)
        untidy, tidied, texts = self._untidy_turns(batch), list(records), batch.texts
        for index in sorted(untidy.keys() | batch.annotated.keys()):
            record, (place, tally) = records[index], locate(index)
            tidiers = self._tidiers_for(texts[index])
            if isinstance(record, Document):
                texts[index] = [tidiers.prose(record.text, place, tally)]
                record = replace(record, text=texts[index][0])
            else:
                turns = texts[index].copy()
                for turn in untidy.get(index, ()):
                    turns[turn] = tidiers.turn(turns[turn], place, tally)
                if turns != texts[index]:
                    texts[index], record = turns, record.with_turns(turns)
            is_annotated = index in batch.annotated
            tidied[index] = self._tidy_annotations(record, tidiers.prose, place, tally) if is_annotated else record
        return batch.changed(tidied, texts)

    def _untidy_turns(self, batch: Batch) -> dict[int, list[int]]:
        """By record, the turns that a rule might change."""
        classes = "".join(each.needs for each in self._erasers if not each.fast_check)
        is_untidy = batch.turns_with(batch.matching(classes + "\x00"))
        for check in dict.fromkeys(each.fast_check for each in self._erasers if each.fast_check):
            is_untidy |= check(batch)
        turns = np.flatnonzero(is_untidy)
        owners = np.searchsorted(batch.first_turns, turns, side="right") - 1
        untidy: dict[int, list[int]] = {}
        for owner, turn in zip(owners.tolist(), (turns - batch.first_turns[owners]).tolist(), strict=True):
            untidy.setdefault(owner, []).append(turn)
        return untidy

    def _tidiers_for(self, texts: Sequence[str]) -> _Tidiers:
        return self._keeping_script if self._minds_script and mixes_scripts(texts) else self._tidiers

    def _tidy_annotations(self, record: Record, tidy_prose: _Tidier, place: str, tally: Tally) -> Record:
        def tidy(text: str | None) -> str | None:
            return (text and tidy_prose(text, place, tally)) or None

        if record.id and (masked := self._mask_label(record.id, place, tally)) != record.id:
            record = replace(record, id=masked)
        if isinstance(record, Document):
            return record
        if record.system or record.knowledge:
            facts = [
                Fact(tidy(fact.value) or "", tidy(fact.subject), tidy(fact.relation), fact.turn)
                for fact in record.knowledge or ()
            ]
            record = replace(record, system=tidy(record.system), knowledge=facts or None)
        return self._with_masked_names(record, place, tally)

    def _with_masked_names(self, dialogue: Conversation, place: str, tally: Tally) -> Conversation:
        """A chat log may call its speakers by their phone numbers. Each mask is numbered, so that they stay apart."""
        names = dict.fromkeys(name for _, _, name in dialogue.messages if name)
        masks = {
            name: f"{masked}{number}"
            for number, name in enumerate(names, 1)
            if (masked := self._mask_label(name, place, tally)) != name
        }
        if not masks:
            return dialogue
        messages = [message._replace(name=masks.get(message.name or "", message.name)) for message in dialogue.messages]
        return replace(dialogue, messages=messages)

    def suspects(self, batch: Batch) -> dict[int, list[Filter]]:
        """The records that must be judged, each with the filters that might reject a turn of it."""
        is_document = np.zeros(len(batch.records), dtype=bool)
        is_document[[index for index, record in batch.annotated.items() if isinstance(record, Document)]] = True
        limit = self._rules.too_many_turns
        too_many = np.flatnonzero(limit.enabled & (batch.turn_counts > limit.max_turns))
        found: dict[int, list[Filter]] = {index: [] for index in too_many.tolist()}
        for each in self.filters:
            for index in np.flatnonzero(each.suspects(batch) | is_document).tolist():
                found.setdefault(index, []).append(each)
        return found

    def judge(self, record: Record, filters: Sequence[Filter], place: str, tally: Tally) -> Verdict:
        if isinstance(record, Document):
            rule = next((each.name for each in filters if each.rejects_document(record.text)), None)
            return Verdict([], [Strike(rule, 0, 1)], [0]) if rule else Verdict([record], [], [])
        rejected = {index: each for each in reversed(filters) for index in each.rejected_turns(record)}
        rules = {index: each.name for index, each in rejected.items()}
        verdict = self.cut(record, rules, joining={index for index, each in rejected.items() if not each.splits})
        if not self._rules.too_many_turns.enabled:
            return verdict
        return verdict._replace(pieces=[part for piece in verdict.pieces for part in self._parts(piece, place, tally)])

    def judge_test(self, record: Record) -> Verdict:
        if isinstance(record, Document):
            return Verdict([record], [], [])
        rules = {index: each.name for each in self.test_filters for index in each.rejected_turns(record)}
        return self.cut(record, rules, joining=rules, filtering=False)

    def cut(
        self, dialogue: Conversation, rules: Mapping[int, str], joining: Collection[int] = (), *, filtering: bool = True
    ) -> Verdict:
        """Take out the turns that `rules` rejected. The dialogue is split at each, except at those in `joining`."""
        count = len(dialogue.messages)
        pieces: list[Record] = []
        strikes, lost = [Strike(rules[index], index, index + 1) for index in sorted(rules)], set(range(count))
        for start, end in spans_between(rules.keys() - joining, count):
            indices = [index for index in range(start, end) if index not in rules]
            piece = indices and (select(dialogue, indices) if rules else dialogue)
            if not piece or (rules and not has_reply(piece)):
                continue
            if rule := next((each.name for each in self.filters if filtering and each.rejects_dialogue(piece)), None):
                strikes.append(Strike(rule, start, end))
            else:
                pieces.append(piece)
                lost.difference_update(indices)
        return Verdict(pieces, strikes, sorted(lost))

    def _parts(self, record: Record, place: str, tally: Tally) -> Sequence[Record]:
        limit = self._rules.too_many_turns.max_turns
        if isinstance(record, Document) or len(record.messages) <= limit:
            return [record]
        parts = [record.piece(start, end) for start, end in even_parts(record, limit)]
        for part in parts[1:]:
            tally.note_change("too_many_turns", place, part.turns[0], "(starts a new dialogue)")
        return parts


@lru_cache(maxsize=4)
def cleaner_for(rules: Rules, word_lists_version: str) -> RecordCleaner:
    """Built once in each worker. The version tells apart two runs whose word lists have the same paths."""
    return RecordCleaner(rules)
