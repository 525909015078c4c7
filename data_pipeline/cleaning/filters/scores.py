"""EVA2.0's scores for relevance and fluency, computed from n-gram counts of the corpus itself."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TurnArrays

Counts = NDArray[np.uint32]
Scores = NDArray[np.float64]
ORDERS = (1, 2, 3)
CONTEXT_TURNS = 3
# Smoothing: once a context has been seen this often, its counts weigh as much as the shorter n-gram's estimate.
_BACKOFF_COUNT = 40.0
# No n-gram hashes to this slot in practice, so it can hold the number of characters that were counted.
TOTAL_SLOT = 0


def counted_slots(turns: TurnArrays, is_counted: NDArray[np.bool_]) -> NDArray[np.int64]:
    """The table slot of every n-gram in the counted turns, once per occurrence."""
    chosen = is_counted[turns.turn_of_code]
    return np.concatenate([np.full(chosen.sum(), TOTAL_SLOT), *(turns.ngram_slots(order)[chosen] for order in ORDERS)])


def fluency(turns: TurnArrays, table: Counts, is_counted: NDArray[np.bool_]) -> Scores:
    """For each turn, how much better a trigram model predicts it than a unigram model, in nats per character.

    With this baseline, rare words are not penalized, and shuffled characters score below 0 on a corpus of any size.
    """
    # Leave-one-out: a turn's own n-grams are subtracted from the counts.
    self_count = is_counted[turns.turn_of_code].astype(np.float64)
    counts = [np.maximum(table[turns.ngram_slots(order)] - self_count, 0) for order in ORDERS]
    unigram = probability = (counts[0] + 1) / (float(table[TOTAL_SLOT]) + 1)
    for shorter, longer in pairwise(counts):
        probability = (longer + _BACKOFF_COUNT * probability) / (np.roll(shorter, 1) + _BACKOFF_COUNT)
    gain = turns.sum_by_turn(np.log(probability / unigram), turns.within_turn(1, with_end=True))
    return np.asarray(gain / (turns.lengths + 1))


def overlap(turns: TurnArrays, table: Counts) -> Scores:
    """For each reply, the cosine between its characters and its context's, with rare characters weighing more."""
    codes, first_position = np.unique(turns.codes, return_index=True)
    rarity = np.log((float(table[TOTAL_SLOT]) + 1) / (table[turns.ngram_slots(1)[first_position]] + 1.0))
    weight = dict(zip(map(chr, codes.tolist()), (rarity**2).tolist(), strict=True)).__getitem__
    texts = turns.texts_at(np.arange(len(turns.lengths)))
    scores = np.zeros(len(texts))
    for reply, start in context_starts(turns):
        said, context = set(texts[reply]), set("".join(texts[start:reply]))
        if shared := math.fsum(map(weight, said & context)):
            scores[reply] = shared / math.sqrt(math.fsum(map(weight, said)) * math.fsum(map(weight, context)))
    return scores


def context_starts(turns: TurnArrays) -> Sequence[tuple[int, int]]:
    """The index of each reply, and of the first turn that counts as its context."""
    replies = np.flatnonzero(turns.is_reply)
    starts = np.maximum(replies - CONTEXT_TURNS, turns.first_turn[turns.piece[replies]])
    return list(zip(replies.tolist(), starts.tolist(), strict=True))
