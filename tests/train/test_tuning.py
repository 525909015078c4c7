"""The tuner's and the link watch's decisions, on scripted timings."""

import math
import random

import pytest

from pangu_dialogue.train.collectives.choices import ALL_GATHER, ALL_REDUCE, DEFAULT, Choice, Key, is_in_space, space_of
from pangu_dialogue.train.collectives.search import TuningSearch
from pangu_dialogue.train.collectives.slow_links import SlowLinks, slow_links

SPACE = space_of(Key(ALL_REDUCE, 2**24), "gloo")
BEST = Choice("direct", (2**16, 4))


def bowl(choice, best=BEST):
    if choice == DEFAULT:
        return 1.5
    distance = sum(
        abs(math.log2(value / wanted)) for value, wanted in zip(choice.resources, best.resources, strict=True)
    )
    return 1 + 0.08 * distance + 0.5 * (choice.implementation != best.implementation)


def steps_to_settle(search, seconds_of):
    for step in range(1, 101):
        search.record(seconds_of(search.choice))
        if search.settled:
            return step
    pytest.fail("it has not settled in 100 steps")


@pytest.mark.parametrize("seed", range(20))
def test_descent_finds_the_best_through_noise_and_spikes(seed):
    rng, search = random.Random(seed), TuningSearch(SPACE)
    steps_to_settle(search, lambda choice: bowl(choice) * rng.uniform(1, 1.03) * (1.3 if rng.random() < 0.03 else 1))
    assert bowl(search.settled) <= 1.1


def test_default_stays_unless_it_is_clearly_beaten():
    steps_to_settle(search := TuningSearch(SPACE), lambda choice: 1 if choice == DEFAULT else 0.99)
    assert search.settled == search.choice == DEFAULT


def test_choice_that_fails_is_never_tried_again():
    search, tried = TuningSearch(SPACE), []
    steps_to_settle(
        search, lambda choice: tried.append(choice) or (math.inf if choice.implementation == "direct" else bowl(choice))
    )
    assert search.settled.implementation != "direct"
    assert all(tried.count(choice) == 1 for choice in search.failed) and search.failed


def test_drift_starts_a_new_search():
    steps_to_settle(search := TuningSearch(SPACE), bowl)
    for _ in range(50):
        search.record(1.1 * bowl(search.choice))
    assert search.settled == BEST
    other = Choice("tree", (2**22, 1))
    for _ in range(10):
        search.record(2 * bowl(search.choice, other))
    assert search.settled is None
    steps_to_settle(search, lambda choice: 2 * bowl(choice, other))
    assert search.settled == other


def test_saved_choice_only_has_to_beat_the_default():
    assert steps_to_settle(search := TuningSearch(SPACE, BEST), bowl) == 10 and search.settled == BEST


def test_saved_choice_that_has_failed_does_not_end_the_tuning():
    steps_to_settle(search := TuningSearch(SPACE, BEST, [BEST]), bowl)
    assert search.settled.implementation == "direct" and search.settled != BEST


def test_nccl_is_tuned_by_algorithm_protocol_and_channels():
    assert is_in_space(space_of(Key(ALL_REDUCE, 2**26), "nccl"), Choice("Tree/LL", (8,)))
    assert not is_in_space(space_of(Key(ALL_GATHER, 2**26), "nccl"), Choice("Tree/LL", (8,)))
    assert not space_of(Key(ALL_GATHER, 2**26), "gloo")


@pytest.mark.parametrize(
    ("speeds", "devices", "found"),
    [
        ([10, 5, 5, 10, 10], 1, SlowLinks((2,), 2.0)),
        ([5, 10, 10, 5, 5], 1, SlowLinks((0, 4), 2.0)),
        ([10, 9, 8.5, 10], 1, None),
        ([90, 4, 90, 4, 90, 10], 2, SlowLinks((1,), 2.5)),
    ],
)
def test_slow_server_is_told_from_its_neighbours(speeds, devices, found):
    servers = [range(first, first + devices) for first in range(0, len(speeds), devices)]
    assert slow_links(speeds, servers) == found
