"""Decisions among equal keys, over the whole corpus: plain functions from arrays to fates."""

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.turn_arrays import Hashes, is_in
from pangu_dialogue.data_pipeline.cleaning.workspace import ALIVE, FATES, Fates, Role, Roles

Indices = NDArray[np.int64]


def starts_of_runs(sorted_keys: NDArray[np.unsignedinteger]) -> Indices:
    """For each key, the index at which its run of equal keys starts."""
    starts = np.arange(len(sorted_keys))
    starts[1:][sorted_keys[1:] == sorted_keys[:-1]] = 0
    return np.maximum.accumulate(starts, out=starts)


def _sharing_a_key(keys: Hashes, chosen: NDArray[np.bool_], times: int) -> Indices:
    """The chosen pieces whose key is there more than `times` times. Usually few, so what follows is cheap."""
    ordered = keys[chosen]
    ordered.sort()
    later = ordered[times:]
    crowded = np.unique(later[later == ordered[: len(later)]])
    del ordered, later
    found = []
    for start in range(0, len(keys), 2**20):
        block = slice(start, start + 2**20)
        found.append(start + np.flatnonzero(chosen[block] & is_in(keys[block], crowded)))
    return np.concatenate([np.empty(0, dtype=np.int64), *found])


def copy_fates(followers: Indices, leaders: Indices, roles: Roles, rules: Rules, rule: str) -> Fates:
    """What becomes of pieces that copy their leaders: a copy of test text is a leak, and any other a duplicate."""
    is_leak = (roles[leaders] <= Role.HELD_OUT_TEST) & (roles[leaders] < roles[followers]) & rules.in_test.enabled
    fates = np.where(is_leak, FATES.index("in_test"), FATES.index(rule) if getattr(rules, rule).enabled else ALIVE)
    return np.where(roles[followers] == Role.GUARD, ALIVE, fates).astype(np.uint8)


def in_play(roles: Roles, fates: Fates, rules: Rules) -> NDArray[np.bool_]:
    return np.asarray((fates == ALIVE) & ((roles != Role.GUARD) | rules.in_test.enabled))


def drop_copies(keys: Hashes, roles: Roles, rules: Rules) -> Fates:
    """Among equal pieces the first of the lowest role survives."""
    fates = np.zeros(len(keys), dtype=np.uint8)
    if rules.duplicate.enabled or rules.in_test.enabled:
        pieces = _sharing_a_key(keys, in_play(roles, fates, rules), times=1)
        pieces = pieces[np.lexsort((roles[pieces], keys[pieces]))]
        leaders = pieces[starts_of_runs(keys[pieces])]
        follows = pieces != leaders
        fates[pieces[follows]] = copy_fates(pieces[follows], leaders[follows], roles, rules, "duplicate")
    return fates


def cap_replies(context_keys: Hashes, roles: Roles, fates: Fates, max_replies: int) -> None:
    pieces = _sharing_a_key(context_keys, (fates == ALIVE) & (roles > Role.HELD_OUT_TEST), times=max_replies)
    pieces = pieces[np.lexsort((roles[pieces], context_keys[pieces]))]
    earlier_replies = np.arange(len(pieces)) - starts_of_runs(context_keys[pieces])
    fates[pieces[earlier_replies >= max_replies]] = FATES.index("replies_per_context")
