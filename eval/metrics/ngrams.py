"""Count the n-grams of many texts at once, as arrays."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.eval.metrics.protocols import Units

Ints = NDArray[np.int64]
ORDERS = (1, 2, 3, 4)


def lengths_of(texts: Sequence[Sequence[object]]) -> Ints:
    return np.fromiter(map(len, texts), np.int64, len(texts))


def _numbered(texts: Sequence[Units]) -> Ints:
    if isinstance(texts[0], str):
        joined = "".join(map(str, texts))
        return np.frombuffer(joined.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(unit, len(numbers)) for unit in chain(*texts)], np.int64)


def ngrams_of(texts: Sequence[Units], scopes: Ints, *, without_last: bool = False) -> Iterator[tuple[Ints, Ints]]:
    """For each order, every n-gram's number and the text that it is in. Equal n-grams of one scope share a number."""
    units, lengths = _numbered(texts), lengths_of(texts)
    text, ends = np.repeat(np.arange(len(texts)), lengths), lengths.cumsum() - without_last
    starts, numbers, kinds = np.arange(len(units)), scopes[text], units.max(initial=0) + 1
    for order in ORDERS:
        fits = starts + order <= ends[text]
        starts, text = starts[fits], text[fits]
        numbers = np.unique(numbers[fits] * kinds + units[starts + order - 1], return_inverse=True)[1]
        yield numbers, text


def clipped_matches(hypotheses: Sequence[Units], references: Sequence[Units], item_of: Ints) -> tuple[Ints, Ints]:
    """Each item's matches with all its references, as BLEU counts them: [orders, items].

    Also each reference's own matches of single units. `item_of` says whose each reference is.
    """
    items, by_order, by_reference = len(hypotheses), [], []
    for numbers, text in ngrams_of([*hypotheses, *references], np.concatenate([np.arange(items), item_of])):
        is_said = text < items
        said = np.bincount(numbers[is_said], minlength=numbers.max(initial=0) + 1)
        shared = ~is_said & (said[numbers] > 0)
        keys, counts = np.unique(numbers[shared] * len(references) + text[shared] - items, return_counts=True)
        number, reference = np.divmod(keys, len(references))
        clipped, best, owner = np.minimum(counts, said[number]), np.zeros_like(said), np.zeros_like(said)
        np.maximum.at(best, number, clipped)
        owner[number] = item_of[reference]
        by_order.append(np.bincount(owner, best, items))
        by_reference.append(np.bincount(reference, clipped, len(references)))
    return np.array(by_order, np.int64), by_reference[0].astype(np.int64)


def common_subsequence(first: Units, second: Units) -> int:
    """The length of the longest one, with a row of the usual table held in the bits of an integer."""
    places: dict[str, int] = {}
    for index, unit in enumerate(first):
        places[unit] = places.get(unit, 0) | 1 << index
    row = everything = (1 << len(first)) - 1
    for unit in second:
        if unit in places:
            matched = row & places[unit]
            row = ((row + matched) | (row - matched)) & everything
    return len(first) - row.bit_count()
