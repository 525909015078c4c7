"""Pass 2: count what can only be known of the whole corpus, and build the tables that pass 3 looks things up in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.scores import counted_slots
from pangu_dialogue.data_pipeline.cleaning.turn_arrays import TABLE_BITS, Hashes, TurnArrays
from pangu_dialogue.data_pipeline.cleaning.workspace import ALIVE, Fates, Role, Roles, Workspace

# A reply and its context share one number, so that sorting in place brings each reply's contexts together.
_CONTEXT_BITS = np.uint64(20)


def reply_ids(turns: TurnArrays) -> Hashes:
    return turns.hashes >> _CONTEXT_BITS


def guarded_hashes(turns: TurnArrays, min_exchange_chars: int) -> tuple[Hashes, NDArray[np.bool_]]:
    """Each exchange's hash, and whether it is long enough to be a leak rather than a stock phrase."""
    return turns.exchange_hashes, turns.is_reply & (turns.lengths + np.roll(turns.lengths, 1) >= min_exchange_chars)


def counted_turns(turns: TurnArrays, roles: Roles, fates: Fates) -> NDArray[np.bool_]:
    """Copies count once, and test text does not count, so that it cannot shape the training data."""
    return np.asarray(((fates == ALIVE) & (roles > Role.HELD_OUT_TEST))[turns.piece])


def survey_shard(workspace: Workspace, number: int, roles: Roles, fates: Fates) -> dict[str, Any]:
    if finished := workspace.read_summary("surveyed", number):
        return finished
    rules, turns = workspace.rules, TurnArrays(workspace.read_skeletons("prepared.skeletons", number))
    is_test = (roles <= Role.HELD_OUT_TEST)[turns.piece]
    counts = counted_turns(turns, roles, fates)
    found: dict[str, NDArray[Any]] = {}
    if rules.in_test.enabled:
        hashes, is_long = guarded_hashes(turns, rules.in_test.min_exchange_chars)
        found["test_exchanges"] = hashes[is_test & is_long]
    if rules.advert.enabled:
        pairs = reply_ids(turns) << _CONTEXT_BITS | np.roll(turns.hashes, 1) >> (np.uint64(64) - _CONTEXT_BITS)
        found["long_replies"] = pairs[counts & turns.is_reply & (turns.lengths > rules.advert.over_chars)]
    if rules.generic_reply.enabled:
        in_reply = (counts & turns.is_reply)[turns.turn_of_code] & turns.within_turn(3)
        found["reply_trigrams"] = _sparse_counts(turns.ngram_slots(3)[in_reply])
    if rules.needs_ngram_counts:
        found["ngrams"] = _sparse_counts(counted_slots(turns, counts))
    workspace.write_arrays("surveyed", number, **found)
    return workspace.write_summary("surveyed", number, {"pieces": len(roles)})


def _sparse_counts(slots: NDArray[np.int64]) -> NDArray[np.uint32]:
    return np.array(np.unique(slots.astype(np.uint32), return_counts=True), dtype=np.uint32)


def _dense_counts(workspace: Workspace, shards: int, key: str) -> NDArray[np.uint32]:
    table = np.zeros(2**TABLE_BITS, dtype=np.uint32)
    for shard in range(shards):
        slots, counts = workspace.read_array("surveyed", shard, key)
        table[slots] = np.minimum(table[slots] + counts.astype(np.uint64), np.iinfo(np.uint32).max)
    return table


def _adverts(long_replies: Hashes, max_contexts: int) -> Hashes:
    long_replies.sort()
    is_new = np.ones(len(long_replies), dtype=bool)
    is_new[1:] = long_replies[1:] != long_replies[:-1]
    replies = long_replies[is_new]
    replies >>= _CONTEXT_BITS
    later = replies[max_contexts:]
    return np.unique(later[later == replies[: len(later)]])


def build_tables(workspace: Workspace, shards: int) -> None:
    rules = workspace.rules
    tables: dict[str, NDArray[Any]] = {}
    if rules.in_test.enabled:
        tables["test_exchanges"] = np.unique(workspace.gather("surveyed", shards, "test_exchanges"))
    if rules.advert.enabled:
        tables["adverts"] = _adverts(workspace.gather("surveyed", shards, "long_replies"), rules.advert.max_contexts)
    if rules.generic_reply.enabled:
        tables["is_frequent"] = _dense_counts(workspace, shards, "reply_trigrams") > rules.generic_reply.frequent_over
    if rules.needs_ngram_counts:
        tables["ngrams"] = _dense_counts(workspace, shards, "ngrams")
    for name, table in tables.items():
        with workspace.writing(f"{name}.npy") as file:
            np.save(file, table)


def read_table(workspace: Workspace, name: str) -> NDArray[Any]:
    """Mapped, so that the workers of a host share one copy."""
    return np.asarray(np.load(workspace.path(f"{name}.npy"), mmap_mode="r"))
