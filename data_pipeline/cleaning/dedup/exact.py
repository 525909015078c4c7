"""Decisions among equal keys, over the whole corpus: plain functions from arrays to fates."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.turns import Hashes, Indices, is_in
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import ALIVE, FATES, Fates, Role, Roles


class ShardFates(NamedTuple):
    """A shard's part of the decisions. `leaders` gives, by row, the number in the corpus of the piece it copies."""

    codes: Fates
    leaders: dict[int, int]


class Decisions:
    """Each piece's fate. Copies are few, so the pieces that they copy are listed apart."""

    def __init__(self, count: int) -> None:
        self.fates: Fates = np.zeros(count, dtype=np.uint8)
        self._copies: list[tuple[Indices, Indices]] = []

    @property
    def is_alive(self) -> NDArray[np.bool_]:
        return np.asarray(self.fates == ALIVE)

    def drop_copies(self, followers: Indices, leaders: Indices, rule: str) -> None:
        order = np.argsort(followers)
        self.fates[followers] = FATES.index(rule)
        self._copies.append((followers[order], leaders[order]))

    def has_copy(self) -> NDArray[np.bool_]:
        flags = np.zeros(len(self.fates), dtype=bool)
        for _, leaders in self._copies:
            flags[leaders] = True
        return flags

    def part(self, start: int, end: int) -> ShardFates:
        own: dict[int, int] = {}
        for followers, leaders in self._copies:
            within = slice(*np.searchsorted(followers, [start, end]))
            own.update(zip((followers[within] - start).tolist(), leaders[within].tolist(), strict=True))
        return ShardFates(self.fates[start:end], own)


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


def _copies(keys: Hashes, chosen: NDArray[np.bool_], roles: Roles) -> tuple[Indices, Indices]:
    """Each piece that copies another, with the one that survives: the first of the lowest role."""
    pieces = _sharing_a_key(keys, chosen, times=1)
    pieces = pieces[np.lexsort((roles[pieces], keys[pieces]))]
    leaders = pieces[starts_of_runs(keys[pieces])]
    return pieces[pieces != leaders], leaders[pieces != leaders]


def drop_leaks(text_keys: Hashes, roles: Roles, decisions: Decisions) -> None:
    """Test text is a leak under any system prompt, so only the turns are compared."""
    followers, leaders = _copies(text_keys, decisions.is_alive, roles)
    is_leak = (roles[leaders] <= Role.TEST) & (roles[followers] > Role.TEST)
    decisions.drop_copies(followers[is_leak], leaders[is_leak], "in_test")


def drop_duplicates(keys: Hashes, roles: Roles, decisions: Decisions) -> None:
    decisions.drop_copies(*_copies(keys, decisions.is_alive & (roles > Role.TEST), roles), "duplicate")


def cap_replies(context_keys: Hashes, chosen: NDArray[np.bool_], roles: Roles, fates: Fates, max_replies: int) -> None:
    pieces = _sharing_a_key(context_keys, chosen & (fates == ALIVE) & (roles > Role.TEST), times=max_replies)
    pieces = pieces[np.lexsort((roles[pieces], context_keys[pieces]))]
    earlier_replies = np.arange(len(pieces)) - starts_of_runs(context_keys[pieces])
    fates[pieces[earlier_replies >= max_replies]] = FATES.index("replies_per_context")
