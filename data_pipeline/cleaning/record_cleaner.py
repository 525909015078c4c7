"""Apply the rules that need only the record itself: first the normalizers, then the record filters."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch
from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.filters.record import FILTERS, Empty, Filter
from pangu_dialogue.data_pipeline.cleaning.normalizers.registry import (
    Normalizer,
    NormalizerChain,
    enabled_maskers,
    enabled_normalizers,
)
from pangu_dialogue.data_pipeline.cleaning.normalizers.text import mixes_scripts
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.speakers import even_parts, has_reply, select, spans_between
from pangu_dialogue.data_pipeline.conversation import Conversation, Fact
from pangu_dialogue.data_pipeline.records import Document, Record

# Given a record's index, returns its "file:line" and the counts to which its changes are added.
Locate = Callable[[int], tuple[str, RuleCounts]]


class Rejection(NamedTuple):
    """The rule that rejected the turns from `start` up to `end`."""

    rule: str
    start: int
    end: int


class FilterResult(NamedTuple):
    """`lost_turns` lists the rejected turns, and also the good ones that were left in a stretch without a reply."""

    pieces: list[Record]
    rejections: list[Rejection]
    lost_turns: list[int]


class _Chains(NamedTuple):
    turn: NormalizerChain
    prose: NormalizerChain

    @classmethod
    def of(cls, normalizers: Sequence[Normalizer]) -> "_Chains":
        return cls(NormalizerChain(normalizers), NormalizerChain([step for step in normalizers if step.for_prose]))


class RecordCleaner:
    def __init__(self, rules: Rules) -> None:
        self._rules, self._normalizers = rules, enabled_normalizers(rules)
        self._chains = _Chains.of(self._normalizers)
        self._chains_keeping_script = _Chains.of([step for step in self._normalizers if step.name != "traditional"])
        self._keeps_mixed_scripts = rules.traditional.enabled and not rules.traditional.mixed
        self._mask_label = NormalizerChain(enabled_maskers(rules))
        self.filters = [filter_type(rules) for filter_type in FILTERS if getattr(rules, filter_type.name).enabled]

    def normalize(self, records: Sequence[Record], locate: Locate) -> Batch:
        """Returns the same records with their texts normalized. Nothing is dropped."""
        batch = Batch(records)
        turns_to_normalize, normalized, texts = self._turns_to_normalize(batch), list(records), batch.texts
        for index in sorted(turns_to_normalize.keys() | batch.annotated.keys()):
            record, (location, counts) = records[index], locate(index)
            keeps_script = self._keeps_mixed_scripts and mixes_scripts(texts[index])
            chains = self._chains_keeping_script if keeps_script else self._chains
            if isinstance(record, Document):
                texts[index] = [chains.prose(record.text, location, counts)]
                record = replace(record, text=texts[index][0])
            else:
                turns = texts[index].copy()
                for turn in turns_to_normalize.get(index, ()):
                    turns[turn] = chains.turn(turns[turn], location, counts)
                if turns != texts[index]:
                    texts[index], record = turns, record.with_turns(turns)
            if index in batch.annotated:
                record = self._normalize_annotations(record, chains.prose, location, counts)
            normalized[index] = record
        return batch.with_texts(normalized, texts)

    def _turns_to_normalize(self, batch: Batch) -> dict[int, list[int]]:
        """Maps a record's index to the indices of the turns that some normalizer might change."""
        trigger_chars = "".join(step.trigger_chars for step in self._normalizers if not step.prefilter)
        may_change = batch.turns_with(batch.matching(trigger_chars + "\x00"))
        for prefilter in dict.fromkeys(step.prefilter for step in self._normalizers if step.prefilter):
            may_change |= prefilter(batch)
        turns = np.flatnonzero(may_change)
        records = np.searchsorted(batch.first_turns, turns, side="right") - 1
        by_record: dict[int, list[int]] = {}
        for record, turn in zip(records.tolist(), (turns - batch.first_turns[records]).tolist(), strict=True):
            by_record.setdefault(record, []).append(turn)
        return by_record

    def _normalize_annotations(
        self, record: Record, chain: NormalizerChain, location: str, counts: RuleCounts
    ) -> Record:
        """Normalize the system prompt and the facts, and mask the id and the speakers' names."""

        def normalize(text: str | None) -> str | None:
            return (text and chain(text, location, counts)) or None

        if record.id and (masked := self._mask_label(record.id, location, counts)) != record.id:
            record = replace(record, id=masked)
        if isinstance(record, Document):
            return record
        if record.system or record.knowledge:
            facts = [
                Fact(normalize(fact.value) or "", normalize(fact.subject), normalize(fact.relation), fact.turn)
                for fact in record.knowledge or ()
            ]
            record = replace(record, system=normalize(record.system), knowledge=facts or None)
        return self._with_masked_names(record, location, counts)

    def _with_masked_names(self, dialogue: Conversation, location: str, counts: RuleCounts) -> Conversation:
        """A chat log may name speakers by phone number. The masks are numbered so that the speakers stay distinct."""
        names = dict.fromkeys(name for _, _, name in dialogue.messages if name)
        masks = {
            name: f"{masked}{number}"
            for number, name in enumerate(names, 1)
            if (masked := self._mask_label(name, location, counts)) != name
        }
        if not masks:
            return dialogue
        messages = [message._replace(name=masks.get(message.name or "", message.name)) for message in dialogue.messages]
        return replace(dialogue, messages=messages)

    def prefilter(self, batch: Batch) -> dict[int, list[Filter]]:
        """Maps a record's index to the filters that might reject it. Records that are not listed pass every filter."""
        is_document = np.zeros(len(batch.records), dtype=bool)
        is_document[[index for index, record in batch.annotated.items() if isinstance(record, Document)]] = True
        limit = self._rules.too_many_turns
        too_many = np.flatnonzero(limit.enabled & (batch.turn_counts > limit.max_turns))
        candidates: dict[int, list[Filter]] = {index: [] for index in too_many.tolist()}
        for rule in self.filters:
            for index in np.flatnonzero(rule.prefilter(batch) | is_document).tolist():
                candidates.setdefault(index, []).append(rule)
        return candidates

    def filter(self, record: Record, filters: Sequence[Filter], location: str, counts: RuleCounts) -> FilterResult:
        """Drop what `filters` reject, and then split any piece that has too many turns."""
        if isinstance(record, Document):
            reason = next((rule.name for rule in filters if rule.rejects_document(record.text)), None)
            return FilterResult([], [Rejection(reason, 0, 1)], [0]) if reason else FilterResult([record], [], [])
        # In reverse, so that the first filter to reject a turn overwrites the others.
        rejected = {index: rule for rule in reversed(filters) for index in rule.rejected_turns(record)}
        reasons = {index: rule.name for index, rule in rejected.items()}
        result = self.cut(record, reasons, no_split={index for index, rule in rejected.items() if not rule.splits})
        if not self._rules.too_many_turns.enabled:
            return result
        parts = [part for piece in result.pieces for part in self._split_if_too_long(piece, location, counts)]
        return result._replace(pieces=parts)

    def filter_test_record(self, record: Record) -> FilterResult:
        """Drop only empty turns, which cannot be scored. Other filters would make test scores depend on the rules."""
        if isinstance(record, Document):
            return FilterResult([record], [], [])
        filters = [rule for rule in self.filters if isinstance(rule, Empty)]
        reasons = {index: rule.name for rule in filters for index in rule.rejected_turns(record)}
        return self.cut(record, reasons, no_split=reasons, filter_pieces=False)

    def cut(
        self,
        dialogue: Conversation,
        reasons: Mapping[int, str],
        no_split: Collection[int] = (),
        *,
        filter_pieces: bool = True,
    ) -> FilterResult:
        """Remove the turns in `reasons`, which maps a turn's index to its drop reason.

        The dialogue is split at each removed turn, except at those in `no_split`. A piece without a reply is dropped.
        """
        count, filters = len(dialogue.messages), self.filters if filter_pieces else []
        pieces: list[Record] = []
        rejections = [Rejection(reasons[index], index, index + 1) for index in sorted(reasons)]
        lost_turns = set(range(count))
        for start, end in spans_between(reasons.keys() - no_split, count):
            indices = [index for index in range(start, end) if index not in reasons]
            piece = indices and (select(dialogue, indices) if reasons else dialogue)
            if not piece or (reasons and not has_reply(piece)):
                continue
            if reason := next((rule.name for rule in filters if rule.rejects_dialogue(piece)), None):
                rejections.append(Rejection(reason, start, end))
            else:
                pieces.append(piece)
                lost_turns.difference_update(indices)
        return FilterResult(pieces, rejections, sorted(lost_turns))

    def _split_if_too_long(self, record: Record, location: str, counts: RuleCounts) -> Sequence[Record]:
        limit = self._rules.too_many_turns.max_turns
        if isinstance(record, Document) or len(record.messages) <= limit:
            return [record]
        parts = [record.piece(start, end) for start, end in even_parts(record, limit)]
        for part in parts[1:]:
            counts.add_change("too_many_turns", location, part.turns[0], "(starts a new dialogue)")
        return parts


@lru_cache(maxsize=4)
def cleaner_for(rules: Rules, fingerprint: str) -> RecordCleaner:
    """Build a cleaner once per process. The run's fingerprint is in the cache key because a word list may be edited."""
    return RecordCleaner(rules)
