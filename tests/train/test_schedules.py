"""Schedules as data: run by a plain interpreter, and timed by the simulator."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pangu_dialogue.train.collectives.algorithms import ALGORITHMS, ring
from pangu_dialogue.train.collectives.optcc import lower_bound, optcc, optcc_on_servers
from pangu_dialogue.train.collectives.schedule import in_chunks
from pangu_dialogue.train.collectives.timing import Links, schedule_seconds


def assert_all_reduces(schedule, ranks, length):
    """Rounds that may overlap are run both ways: each after the last, and with all their sends read early."""
    inputs = np.random.default_rng(length).normal(size=(ranks, length)).astype(np.float32)
    results = []
    for lag in {1, schedule.overlap}:
        vectors, in_flight = inputs.copy(), []
        for rows in [*schedule, *[np.empty((0, 5), int)] * lag]:
            assert (rows[:, 0] != rows[:, 1]).all()
            in_flight.append([(to, a, b, adds, vectors[source, a:b].copy()) for source, to, a, b, adds in rows])
            for to, a, b, adds, values in in_flight.pop(0) if len(in_flight) == lag else ():
                vectors[to, a:b] = vectors[to, a:b] + values if adds else values
        results.append(vectors)
    assert {vector.tobytes() for vectors in results for vector in vectors} == {results[0][0].tobytes()}
    np.testing.assert_allclose(results[0][0], inputs.sum(0, dtype=np.float64), atol=1e-5 * ranks)


@settings(max_examples=150)
@given(
    st.sampled_from(list(ALGORITHMS)), st.integers(1, 19), st.integers(0, 150), st.integers(9, 200), st.integers(1, 4)
)
def test_classic_schedules_give_every_rank_the_same_sum(name, ranks, length, chunk, concurrency):
    assert_all_reduces(in_chunks(partial(ALGORITHMS[name], ranks), length, chunk, concurrency), ranks, length)


@settings(max_examples=150)
@given(st.integers(1, 11), st.integers(0, 700), st.floats(1, 4), st.integers(1, 7), st.data())
def test_optcc_does_so_for_any_slow_set(ranks, length, slowdown, segments, data):
    slow = data.draw(st.lists(st.integers(0, ranks - 1), unique=True))
    assert_all_reduces(optcc(ranks, slow, slowdown, 0, length, segments), ranks, length)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=5), st.booleans(), st.integers(0, 500), st.data())
def test_optcc_does_so_for_slow_servers(sizes, is_even, length, data):
    sizes = sizes[:1] * len(sizes) if is_even else sizes
    servers = [list(range(sum(sizes[:at]), sum(sizes[: at + 1]))) for at in range(len(sizes))]
    slow = data.draw(st.lists(st.integers(0, len(sizes) - 1), unique=True, max_size=2))
    assert_all_reduces(optcc_on_servers(servers, slow, 1.5, length, 4), sum(sizes), length)


@pytest.mark.parametrize("ranks", [4, 5, 8, 9])
def test_slow_rank_moves_the_vector_once_and_no_healthy_link_has_a_third_block(ranks):
    schedule = optcc(ranks, [2], 1.2, 0, 10**6, 10)
    rows = np.concatenate(list(optcc(ranks, [2], 2, 0, 10**6, 10)))
    for end in (0, 1):
        assert (rows[:, 3] - rows[:, 2])[rows[:, end] == 2].sum() == 10**6
        assert max(np.bincount(rows[:, end], minlength=1).max() for rows in schedule) == 2


def over_healthy(schedule, speeds, length=10**8):
    healthy = schedule_seconds(ring(len(speeds), 0, length), Links([1] * len(speeds)), 1)
    assert healthy == pytest.approx(2 * length * (1 - 1 / len(speeds)), rel=1e-5)
    return schedule_seconds(schedule, Links(speeds), 1) / healthy


@pytest.mark.parametrize(("ranks", "slowdown", "most"), [(5, 2, 1.3), (5, 1.1, 1.1), (16, 2, 1.1), (8, 4, 2.35)])
def test_optcc_comes_near_the_bound_where_a_ring_slows_with_its_link(ranks, slowdown, most):
    speeds = [1 / slowdown] + [1] * (ranks - 1)
    assert lower_bound(ranks, slowdown) <= over_healthy(optcc(ranks, [0], slowdown, 0, 10**8, 96), speeds) < most
    assert over_healthy(ring(ranks, 0, 10**8), speeds) == pytest.approx(slowdown, rel=1e-3)


def test_bubbles_are_worth_filling():
    filled, plain = (optcc(5, [0], assumed, 0, 10**8, 64) for assumed in (1.2, 2))
    assert over_healthy(filled, [1 / 1.2, 1, 1, 1, 1]) < 0.9 * over_healthy(plain, [1 / 1.2, 1, 1, 1, 1])


def test_several_slow_ranks_and_a_slow_server_beat_the_ring_too():
    speeds = [0.5 if rank in (1, 7, 8) else 1 for rank in range(16)]
    assert over_healthy(optcc(16, [1, 7, 8], 2, 0, 10**8, 48), speeds) < 1.4
    servers, links = np.arange(32).reshape(8, 4).tolist(), Links([0.5] + [1] * 7, devices=4, inner_bytes_per_s=50)
    plain, past = (schedule_seconds(optcc_on_servers(servers, slow, 2, 10**8, 48), links, 1) for slow in ([], [0]))
    assert past < 0.65 * plain
