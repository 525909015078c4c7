"""Filters that need counts over the whole corpus, such as how many different turns one reply follows.

Each works in three steps. `count` runs on every shard, `build_table` merges the results in the main process, and
`rejected_turns` runs on every shard again with that table. To add one, subclass `CorpusFilter`, list it in
`CORPUS_FILTERS`, and give `Rules` a field of the same name.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, hash_lines, is_in, repeated_values
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TABLE_BITS, TurnArrays
from pangu_dialogue.data_pipeline.cleaning.filters import scores
from pangu_dialogue.data_pipeline.cleaning.rules import Rules

Table = NDArray[Any]
# A reply's hash and its context's hash are packed into one number, so that a sort groups the contexts by reply.
_CONTEXT_BITS = np.uint64(20)


class ShardTurns(NamedTuple):
    """What a corpus filter sees of a shard. The flags have one value per turn."""

    turns: TurnArrays
    # False for duplicates, so that a text counts once, and for test data, which must not shape the training data.
    is_counted: Flags
    # False in a dialogue with an assistant role. A help desk rightly gives the same answer to many questions.
    is_chat: Flags
    # `turns` holds only match keys. This loads the full text of every turn.
    read_texts: Callable[[], list[str]]


class CorpusFilter(ABC):
    name: ClassVar[str]
    # Filters that name the same table share it. None means that the filter needs no table, and gets an empty one.
    table_name: str | None
    # Whether a rejected turn is dropped only if no kept turn follows it.
    only_at_end: ClassVar[bool] = False

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    @abstractmethod
    def count(self, shard: ShardTurns) -> Table: ...

    def build_table(self, shard_counts: Iterable[Table]) -> Table:
        """By default, add up the results of `_sparse_counts` into one count per n-gram slot."""
        table = np.zeros(2**TABLE_BITS, dtype=np.uint32)
        for slots, counts in shard_counts:
            table[slots] = np.minimum(table[slots] + counts.astype(np.uint64), np.iinfo(np.uint32).max)
        return table

    @abstractmethod
    def rejected_turns(self, shard: ShardTurns, table: Table) -> Flags: ...


def _sparse_counts(slots: Indices) -> Table:
    """Returns two rows: the distinct slots, and how often each occurs."""
    return np.array(np.unique(slots.astype(np.uint32), return_counts=True), dtype=np.uint32)


class Advert(CorpusFilter):
    """Rejects a long reply that follows many different turns."""

    name, table_name = "advert", "adverts"

    def _long_replies(self, shard: ShardTurns) -> tuple[Indices, Hashes]:
        turns = shard.turns
        replies = np.flatnonzero(shard.is_chat & turns.is_reply & (turns.lengths > self.rules.advert.over_chars))
        return replies, hash_lines(turns.texts_at(replies)) >> _CONTEXT_BITS

    def count(self, shard: ShardTurns) -> Table:
        replies, hashes = self._long_replies(shard)
        contexts = hash_lines(shard.turns.texts_at(replies - 1)) >> (np.uint64(64) - _CONTEXT_BITS)
        return np.asarray((hashes << _CONTEXT_BITS | contexts)[shard.is_counted[replies]])

    def build_table(self, shard_counts: Iterable[Table]) -> Table:
        """Returns the sorted hashes of the replies that have more than `max_contexts` distinct contexts."""
        pairs = np.concatenate(list(shard_counts))
        pairs.sort()
        is_distinct = np.ones(len(pairs), dtype=bool)
        is_distinct[1:] = pairs[1:] != pairs[:-1]
        replies = pairs[is_distinct]
        replies >>= _CONTEXT_BITS
        return repeated_values(replies, more_than=self.rules.advert.max_contexts)

    def rejected_turns(self, shard: ShardTurns, table: Table) -> Flags:
        replies, hashes = self._long_replies(shard)
        is_advert = np.zeros(len(shard.turns.lengths), dtype=bool)
        is_advert[replies] = is_in(hashes, table)
        return is_advert


class GenericReply(CorpusFilter):
    """Rejects a reply made almost entirely of frequent trigrams, such as 我也不知道."""

    name, table_name = "generic_reply", "frequent_trigrams"
    # In the middle of a dialogue, a generic reply holds a real conversation together.
    only_at_end = True

    def count(self, shard: ShardTurns) -> Table:
        turns = shard.turns
        in_reply = (shard.is_counted & turns.is_reply)[turns.turn_of_code] & turns.within_turn(3)
        return _sparse_counts(turns.ngram_slots(3)[in_reply])

    def build_table(self, shard_counts: Iterable[Table]) -> Table:
        return super().build_table(shard_counts) > self.rules.generic_reply.frequent_over

    def rejected_turns(self, shard: ShardTurns, table: Table) -> Flags:
        turns = shard.turns
        frequent = turns.sum_by_turn(table[turns.ngram_slots(3)], turns.within_turn(3))
        is_generic = (frequent > 0) & (frequent >= self.rules.generic_reply.share * (turns.lengths - 2))
        return np.asarray(turns.is_reply & is_generic & shard.is_chat)


class _NgramFilter(CorpusFilter):
    table_name: str | None = "ngrams"

    def count(self, shard: ShardTurns) -> Table:
        return _sparse_counts(scores.counted_slots(shard.turns, shard.is_counted))


class Fluency(_NgramFilter):
    """Rejects a turn of a dialogue that is unlikely under a trigram model of the corpus."""

    name = "fluency"

    def rejected_turns(self, shard: ShardTurns, table: Table) -> Flags:
        turns, rule = shard.turns, self.rules.fluency
        is_scored = (turns.last_turn > turns.first_turn)[turns.piece] & (turns.lengths >= rule.min_chars)
        return np.asarray(is_scored & (scores.fluency(turns, table, shard.is_counted) < rule.min_score))


class Relevance(_NgramFilter):
    """Rejects a reply that is unrelated to its context, by shared characters or by a sentence encoder."""

    name = "relevance"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        if rules.relevance.encoder:
            self.table_name = None

    def rejected_turns(self, shard: ShardTurns, table: Table) -> Flags:
        rule = self.rules.relevance
        relevance = _encoder_relevance(rule.encoder, shard) if rule.encoder else scores.overlap(shard.turns, table)
        return shard.turns.is_reply & (relevance < rule.threshold)


def _encoder_relevance(encoder: str, shard: ShardTurns) -> scores.Scores:
    from pangu_dialogue.data_pipeline.cleaning.filters.encoder import load_encoder

    texts = shard.read_texts()
    pairs = [(reply, start) for reply, start in scores.context_starts(shard.turns) if shard.is_counted[reply]]
    replies = [reply for reply, _ in pairs]
    contexts = [" ".join(texts[start:reply]) for reply, start in pairs]
    relevance = np.zeros(len(texts))
    relevance[replies] = load_encoder(encoder).similarities(contexts, [texts[reply] for reply in replies])
    return relevance


# If several filters reject a turn, the first in this list is recorded as the drop reason.
CORPUS_FILTERS: list[type[CorpusFilter]] = [Advert, Fluency, Relevance, GenericReply]


def enabled_corpus_filters(rules: Rules) -> list[CorpusFilter]:
    return [filter_type(rules) for filter_type in CORPUS_FILTERS if getattr(rules, filter_type.name).enabled]
