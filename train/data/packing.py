"""Plan which examples go into which row and micro-batch, and in which order.

Everything here is a function of the examples' lengths and a seed. No token is read until the plan is final.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# (index of the corpus, index of the example in it)
ExampleRef = tuple[int, int]
Row = list[ExampleRef]
# An epoch is shuffled, and then packed this many examples at a time.
_POOL_EXAMPLES = 2048


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing bin packing. Returns rows of indices into `lengths`, each at most `capacity` long.

    An example that is longer than `capacity` gets a row to itself.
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
    """Where the next row is. A run resumes from here without packing the earlier pools again."""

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
    """The indices for `times` passes over a corpus. The fractional pass is a random sample."""
    passes, rest = divmod(max(1, round(examples * times)), examples)
    whole = np.repeat(np.arange(examples), passes) if passes else np.empty(0, np.int64)
    return np.concatenate([whole, rng.choice(examples, rest, replace=False)])


def endless_rows(
    lengths: Sequence[NDArray[np.int32]], passes: Sequence[float], capacity: int, seed: int, start: Position
) -> Iterator[tuple[Row, Position]]:
    while True:
        yield from epoch_rows(lengths, passes, capacity, seed, start)
        start = Position(start.epoch + 1)


def micro_batches_of_rank(rows: Sequence[Row], rank: int, ranks: int, rows_at_once: int) -> list[list[ExampleRef]]:
    """A rank's share of a step's rows, as the examples of each of its micro-batches.

    Every rank gets the same number of micro-batches, or the collectives would hang. So some may be empty.
    """
    local_rows, most_rows = rows[rank::ranks], -(-len(rows) // ranks)
    return [list(chain(*local_rows[start : start + rows_at_once])) for start in range(0, most_rows, rows_at_once)]


def attention_order(lengths: Sequence[int], block_tokens: int) -> list[int]:
    """The order of a micro-batch's examples that needs the fewest calls of the attention kernel.

    The kernel takes short neighbours as one block, and neighbouring blocks of equal length in one call.
    """
    blocks = sorted(best_fit(lengths, block_tokens), key=lambda block: -sum(lengths[index] for index in block))
    return list(chain(*blocks))
