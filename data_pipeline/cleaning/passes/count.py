"""Pass 2: count what can only be known of the whole corpus, and build the tables that pass 3 looks things up in."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TABLE_BITS, Hashes, Indices, TurnArrays, hash_lines
from pangu_dialogue.data_pipeline.cleaning.filters.scores import counted_slots
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PREPARED, TURN_COLUMNS, Columns, Exchanges, load_turns
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import ALIVE, Fates, Role, Roles, Workspace

# A reply and its context share one number, so that sorting in place brings each reply's contexts together.
_CONTEXT_BITS = np.uint64(20)


def long_replies(turns: TurnArrays, columns: Columns, rules: Rules) -> tuple[Indices, Hashes]:
    """The turns that could be adverts, with their ids. A help desk rightly gives one long answer to many questions."""
    is_chat = ~columns["has_assistant"][turns.piece]
    chosen = np.flatnonzero(is_chat & turns.is_reply & (turns.lengths > rules.advert.over_chars))
    return chosen, hash_lines(turns.texts_at(chosen)) >> _CONTEXT_BITS


def counted_turns(turns: TurnArrays, roles: Roles, fates: Fates) -> NDArray[np.bool_]:
    """Copies count once, and test text does not count, so that it cannot shape the training data."""
    return np.asarray(((fates == ALIVE) & (roles > Role.TEST))[turns.piece])


def survey_shard(workspace: Workspace, number: int, fates: Fates) -> dict[str, Any]:
    if finished := workspace.read_summary("surveyed", number):
        return finished
    rules = workspace.rules
    columns = workspace.read_arrays(PREPARED, number, only=("role", "has_assistant", "turn_count", *TURN_COLUMNS))
    found: dict[str, NDArray[Any]] = {}
    if rules.in_test.enabled:
        # A short exchange is a stock phrase, and no leak.
        piece, _, hashes, lengths = Exchanges.of(columns)
        is_guarded = (columns["role"][piece] <= Role.TEST) & (lengths >= rules.in_test.min_exchange_chars)
        found["test_exchanges"], found["test_pieces"] = hashes[is_guarded], piece[is_guarded]
    if rules.judges_by_counts:
        turns = load_turns(workspace, PREPARED, number)
        found |= _count(turns, columns, counted_turns(turns, columns["role"], fates), rules)
    workspace.write_arrays("surveyed", number, **found)
    return workspace.write_summary("surveyed", number, {"pieces": len(fates)})


def _count(turns: TurnArrays, columns: Columns, counts: NDArray[np.bool_], rules: Rules) -> dict[str, NDArray[Any]]:
    found: dict[str, NDArray[Any]] = {}
    if rules.advert.enabled:
        replies, ids = long_replies(turns, columns, rules)
        contexts = hash_lines(turns.texts_at(replies - 1)) >> (np.uint64(64) - _CONTEXT_BITS)
        found["long_replies"] = (ids << _CONTEXT_BITS | contexts)[counts[replies]]
    if rules.generic_reply.enabled:
        in_reply = (counts & turns.is_reply)[turns.turn_of_code] & turns.within_turn(3)
        found["reply_trigrams"] = _sparse_counts(turns.ngram_slots(3)[in_reply])
    if rules.needs_ngram_counts:
        found["ngrams"] = _sparse_counts(counted_slots(turns, counts))
    return found


def _sparse_counts(slots: NDArray[np.int64]) -> NDArray[np.uint32]:
    return np.array(np.unique(slots.astype(np.uint32), return_counts=True), dtype=np.uint32)


def _dense_counts(workspace: Workspace, shards: Sequence[int], key: str) -> NDArray[np.uint32]:
    table = np.zeros(2**TABLE_BITS, dtype=np.uint32)
    for shard in shards:
        slots, counts = workspace.read_array("surveyed", shard, key)
        table[slots] = np.minimum(table[slots] + counts.astype(np.uint64), np.iinfo(np.uint32).max)
    return table


def _adverts(pairs: Hashes, max_contexts: int) -> Hashes:
    pairs.sort()
    is_new = np.ones(len(pairs), dtype=bool)
    is_new[1:] = pairs[1:] != pairs[:-1]
    replies = pairs[is_new]
    replies >>= _CONTEXT_BITS
    later = replies[max_contexts:]
    return np.unique(later[later == replies[: len(later)]])


def build_tables(workspace: Workspace, shard_rules: Sequence[Rules], starts: Indices) -> None:
    """Each table counts the shards whose rules ask for it. A rule has the same settings wherever it is on."""

    def gather(shards: Sequence[int], key: str) -> list[NDArray[Any]]:
        return [workspace.read_array("surveyed", shard, key) for shard in shards]

    def using(is_used: Callable[[Rules], bool]) -> list[int]:
        return [shard for shard, rules in enumerate(shard_rules) if is_used(rules)]

    if shards := using(lambda rules: rules.in_test.enabled):
        hashes, firsts = np.unique(np.concatenate(gather(shards, "test_exchanges")), return_index=True)
        owners = [rows + start for rows, start in zip(gather(shards, "test_pieces"), starts[shards], strict=True)]
        workspace.write_table("test_exchanges", hashes)
        workspace.write_table("test_pieces", np.concatenate(owners)[firsts])
    if shards := using(lambda rules: rules.advert.enabled):
        max_contexts = shard_rules[shards[0]].advert.max_contexts
        workspace.write_table("adverts", _adverts(np.concatenate(gather(shards, "long_replies")), max_contexts))
    if shards := using(lambda rules: rules.generic_reply.enabled):
        frequent_over = shard_rules[shards[0]].generic_reply.frequent_over
        workspace.write_table("is_frequent", _dense_counts(workspace, shards, "reply_trigrams") > frequent_over)
    if shards := using(lambda rules: rules.needs_ngram_counts):
        workspace.write_table("ngrams", _dense_counts(workspace, shards, "ngrams"))
