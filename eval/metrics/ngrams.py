"""Count the n-grams of many texts at once, as arrays."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from pangu_dialogue.eval.metrics.intervals import Ints
from pangu_dialogue.eval.metrics.protocols import Units

ORDERS = (1, 2, 3, 4)


def lengths_of(texts: Sequence[Sequence[object]]) -> Ints:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def _unit_ids(texts: Sequence[Units]) -> Ints:
    if isinstance(texts[0], str):
        joined = "".join(map(str, texts))
        return np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)
    ids: dict[str, int] = {}
    return np.array([ids.setdefault(unit, len(ids)) for unit in chain(*texts)], np.int64)


def ngrams_of(texts: Sequence[Units], scopes: Ints, *, without_last: bool = False) -> Iterator[tuple[Ints, Ints]]:
    """For each order, yield an id for every n-gram and the index of the text that contains it.

    Two n-grams get the same id if they are equal and their texts have the same value in `scopes`.
    """
    units, lengths = _unit_ids(texts), lengths_of(texts)
    text, ends = np.repeat(np.arange(len(texts)), lengths), lengths.cumsum() - without_last
    starts, ids, vocab_size = np.arange(len(units)), scopes[text], units.max(initial=0) + 1
    for order in ORDERS:
        fits = starts + order <= ends[text]
        starts, text = starts[fits], text[fits]
        ids = np.unique(ids[fits] * vocab_size + units[starts + order - 1], return_inverse=True)[1]
        yield ids, text


def clipped_matches(hypotheses: Sequence[Units], references: Sequence[Units], item_of: Ints) -> tuple[Ints, Ints]:
    """Count the n-grams that hypotheses share with their references. `item_of` maps a reference to its hypothesis.

    Returns BLEU's clipped counts, [orders, items], and the unigram overlap of each single reference, [references].
    """
    items, by_order, by_reference = len(hypotheses), [], []
    for ids, text in ngrams_of([*hypotheses, *references], np.concatenate([np.arange(items), item_of])):
        in_hypothesis = text < items
        hypothesis_counts = np.bincount(ids[in_hypothesis], minlength=ids.max(initial=0) + 1)
        shared = ~in_hypothesis & (hypothesis_counts[ids] > 0)
        keys, counts = np.unique(ids[shared] * len(references) + text[shared] - items, return_counts=True)
        ngram, reference = np.divmod(keys, len(references))
        clipped = np.minimum(counts, hypothesis_counts[ngram])
        best, owner = np.zeros_like(hypothesis_counts), np.zeros_like(hypothesis_counts)
        np.maximum.at(best, ngram, clipped)
        owner[ngram] = item_of[reference]
        by_order.append(np.bincount(owner, best, items))
        by_reference.append(np.bincount(reference, clipped, len(references)))
    return np.array(by_order, np.int64), by_reference[0].astype(np.int64)


def lcs_length(first: Units, second: Units) -> int:
    """The length of the longest common subsequence. Bit-parallel: one integer holds a row of the usual table."""
    positions: dict[str, int] = {}
    for index, unit in enumerate(first):
        positions[unit] = positions.get(unit, 0) | 1 << index
    row = everything = (1 << len(first)) - 1
    for unit in second:
        if unit in positions:
            matched = row & positions[unit]
            row = ((row + matched) | (row - matched)) & everything
    return len(first) - row.bit_count()
