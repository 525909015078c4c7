from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pangu_dialogue.train.data.packing import (
    Position,
    attention_order,
    best_fit,
    endless_rows,
    epoch_rows,
    micro_batches_of_rank,
    passes_per_epoch,
)


@given(lengths=st.lists(st.integers(1, 64), max_size=80))
def test_each_example_lands_in_one_row_that_holds_it(lengths):
    rows = best_fit(lengths, 64)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in row) <= 64 for row in rows)


def test_an_epoch_has_every_example_once_and_little_padding():
    lengths = np.random.default_rng(0).integers(10, 120, 5000)
    rows = [row for row, _ in epoch_rows([lengths], [1.0], 256, 1, Position())]
    assert sorted(index for row in rows for _, index in row) == list(range(5000))
    assert lengths.sum() / (256 * len(rows)) > 0.98


def test_weights_are_shares_of_the_tokens():
    lengths = [np.full(1000, 10), np.full(10, 50)]
    passes = passes_per_epoch([10_000, 500], [3, 1])
    tokens = Counter()
    for row, _ in epoch_rows(lengths, passes, 100, 0, Position()):
        for corpus, index in row:
            tokens[corpus] += lengths[corpus][index]
    assert tokens[1] / tokens.total() == pytest.approx(0.25, abs=0.01)


@given(count=st.integers(1, 20), ranks=st.integers(1, 8), at_once=st.integers(1, 5))
def test_every_rank_gets_as_many_micro_batches_and_no_row_is_lost(count, ranks, at_once):
    rows = [[(0, index)] for index in range(count)]
    dealt = [micro_batches_of_rank(rows, rank, ranks, at_once) for rank in range(ranks)]
    assert len({len(micro_batches) for micro_batches in dealt}) == 1
    assert sorted([ref] for micro_batches in dealt for batch in micro_batches for ref in batch) == rows


def test_attention_order_fills_blocks_and_puts_equal_ones_together():
    lengths = [3, 20, 7, 4, 10, 5]
    assert [lengths[index] for index in attention_order(lengths, 10)] == [20, 10, 7, 3, 5, 4]


def test_rows_go_on_from_any_position_as_if_never_stopped():
    lengths = [np.random.default_rng(0).integers(1, 9, 3000), np.full(7, 5)]
    rows = list(islice(endless_rows(lengths, [0.9, 2.5], 1024, 0, Position()), 40))
    assert {(position.epoch, position.pool) for _, position in rows} >= {(0, 0), (0, 1), (1, 0), (1, 1)}
    for done, (_, position) in enumerate(rows, start=1):
        assert list(islice(endless_rows(lengths, [0.9, 2.5], 1024, 0, position), 40 - done)) == rows[done:]
