"""Which examples share a row, and in which order. Plain functions of lengths and a seed."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# (which corpus, which of its examples)
ExampleRef = tuple[int, int]
Row = list[ExampleRef]
_POOL_EXAMPLES = 2048


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices of `lengths` in rows of at most `capacity`: longest first, each into the fullest row that takes it.

    One that is longer than that gets a row to itself.
    """
    rows: list[list[int]] = []
    gaps: list[tuple[int, int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        place = bisect_left(gaps, (lengths[index], 0))
        if place == len(gaps):
            gap, row = capacity, len(rows)
            rows.append([])
        else:
            gap, row = gaps.pop(place)
        rows[row].append(index)
        insort(gaps, (gap - lengths[index], row))
    return rows


def passes_per_epoch(tokens: Sequence[int], weights: Sequence[float | None]) -> list[float]:
    """How often an epoch goes through each corpus, so that its share of the tokens follows its weight."""
    if all(weight is None for weight in weights):
        return [1.0] * len(tokens)
    shares = [1.0 if weight is None else weight for weight in weights]
    return [share / sum(shares) * sum(tokens) / size for share, size in zip(shares, tokens, strict=True)]


class Position(NamedTuple):
    """Of the next row. A run resumes from here without packing all that came before."""

    epoch: int = 0
    pool: int = 0
    row: int = 0


def epoch_rows(
    lengths: Sequence[NDArray[np.int32]], passes: Sequence[float], capacity: int, seed: int, start: Position
) -> Iterator[tuple[Row, Position]]:
    """The rest of an epoch's rows, each with the position after it."""
    rng = np.random.default_rng([seed, start.epoch])
    drawn = [_draw(len(sizes), times, rng) for sizes, times in zip(lengths, passes, strict=True)]
    corpus_of, example_of = np.repeat(np.arange(len(drawn)), list(map(len, drawn))), np.concatenate(drawn)
    length_of = np.concatenate([sizes[examples] for sizes, examples in zip(lengths, drawn, strict=True)])
    order = rng.permutation(len(example_of))
    for number in range(start.pool, math.ceil(len(order) / _POOL_EXAMPLES)):
        pool = order[number * _POOL_EXAMPLES : (number + 1) * _POOL_EXAMPLES]
        refs = list(zip(corpus_of[pool].tolist(), example_of[pool].tolist(), strict=True))
        rows = best_fit(length_of[pool].tolist(), capacity)
        # Shuffled again, since best fit puts the long examples first.
        shuffled = np.random.default_rng([seed, start.epoch, number, 1]).permutation(len(rows))
        for place in range(start.row if number == start.pool else 0, len(rows)):
            yield [refs[index] for index in rows[shuffled[place]]], Position(start.epoch, number, place + 1)


def _draw(examples: int, times: float, rng: np.random.Generator) -> NDArray[np.int64]:
    """Every example as often as `times` allows, and a random few once more."""
    passes, rest = divmod(max(1, round(examples * times)), examples)
    whole = np.repeat(np.arange(examples), passes) if passes else np.empty(0, np.int64)
    return np.concatenate([whole, rng.choice(examples, rest, replace=False)])


def endless_rows(
    lengths: Sequence[NDArray[np.int32]], passes: Sequence[float], capacity: int, seed: int, start: Position
) -> Iterator[tuple[Row, Position]]:
    while True:
        yield from epoch_rows(lengths, passes, capacity, seed, start)
        start = Position(start.epoch + 1)


def deal(rows: Sequence[Row], rank: int, ranks: int, rows_at_once: int) -> list[list[Row]]:
    """A rank's micro-batches. Every rank gets the same number, with an empty row if need be, or the job would hang."""
    own, most_rows = list(rows[rank::ranks]), -(-len(rows) // ranks)
    return [own[start : start + rows_at_once] or [[]] for start in range(0, most_rows, rows_at_once)]
