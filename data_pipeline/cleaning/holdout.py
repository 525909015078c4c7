"""`--holdout`: splits that we make ourselves. They never cost training an answer that is given more than once.

A dialogue is held out only if nothing long in it recurs. In a log full of templates that leaves too few. Dialogues are
then held out without the exchanges that recur.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import Hashes, Indices, is_in, places_in
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Strike
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import SIFTED, TURN_COLUMNS, Exchanges, PieceIndex, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Role, Roles, Workspace
from pangu_dialogue.data_pipeline.cleaning.speakers import spans_between
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.records import TEST, VALID
from pangu_dialogue.data_pipeline.splits import held_out

IN_TRAIN = "in_train"
_ROLE_OF_SPLIT = {VALID: Role.HELD_OUT_VALID, TEST: Role.HELD_OUT_TEST}
# A small corpus may have no usable dialogue within the share, so it gives up one of this many nearest.
_RESERVE = 100
_WHOLE, _ANSWER, _EXCHANGE = range(3)


class _Parts(NamedTuple):
    """All that can recur: whole pieces, answers and exchanges. `is_long` is false for a mere stock phrase."""

    piece: Indices
    hashes: Hashes
    kind: NDArray[np.uint8]
    is_long: Flags
    # Whether an exchange's reply starts its speaker's turn, and whether it answers another reply.
    is_new_speaker: Flags
    follows_a_reply: Flags


def _parts_of(index: PieceIndex, shard: int, chosen: Flags) -> _Parts:
    columns = index.workspace.read_arrays(SIFTED, shard, only=("text_key", "turn_count", *TURN_COLUMNS))
    min_chars = index.workspace.rules.in_test.min_exchange_chars
    piece, turn, hashes, lengths = Exchanges.of(columns)
    count = len(columns["text_key"])
    parts = _Parts(
        index.starts[shard] + np.concatenate([np.arange(count), piece, piece]),
        np.concatenate([columns["text_key"], columns["turn_hash"][turn], hashes]),
        np.repeat(np.array([_WHOLE, _ANSWER, _EXCHANGE], dtype=np.uint8), [count, len(turn), len(turn)]),
        np.concatenate([np.ones(count, dtype=bool), columns["turn_length"][turn] >= min_chars, lengths >= min_chars]),
        np.pad(columns["is_new_speaker"][turn], (count + len(turn), 0)),
        np.pad(columns["is_reply"][turn - 1], (count + len(turn), 0)),
    )
    return _Parts._make(column[chosen[parts.piece]] for column in parts)


def hold_out(
    index: PieceIndex, roles: Roles, is_alive: Flags, has_copy: Flags, share: float, splits: Sequence[str]
) -> None:
    """Give the held-out pieces their roles, and save the table that `cut_recurring` reads."""
    shards = range(len(index.starts))
    hashes = index.workspace.gather(SIFTED, len(shards), "record_hash")
    is_candidate = _near_the_share(hashes, is_alive & (roles == Role.TRAIN), share, splits)
    parts = _Parts._make(
        map(np.concatenate, zip(*(_parts_of(index, shard, is_candidate) for shard in shards), strict=True))
    )
    table, slots = np.unique(parts.hashes, return_inverse=True)
    times, times_in_train = np.zeros((2, len(table)), dtype=np.int32)
    is_counted = is_alive & (roles > Role.TEST)
    for shard in shards:
        own = _parts_of(index, shard, is_counted)
        places, is_found = places_in(own.hashes, table)
        places, owners = places[is_found], own.piece[is_found]
        np.add.at(times, places, 1 + has_copy[owners].astype(np.int32))
        np.add.at(times_in_train, places, (roles[owners] != Role.VALID).astype(np.int32))
    recurs = times[slots] > 1

    def records_with(flags: Flags) -> Hashes:
        return np.unique(hashes[parts.piece[flags]])

    candidates = np.flatnonzero(is_candidate)
    is_free = ~is_in(hashes[candidates], records_with(recurs & parts.is_long))
    is_divisible = _keeps_an_exchange(candidates, parts, recurs)
    is_divisible = ~is_in(hashes[candidates], np.unique(hashes[candidates[~is_divisible]]))
    for split in splits:
        is_left = roles[candidates] == Role.TRAIN
        wanted, free, divisible = (
            (pieces := candidates[is_left & flags])[held_out(hashes[pieces], share, split)]
            for flags in (is_left, is_free, is_divisible)
        )
        roles[free if 2 * len(free) >= len(wanted) else np.union1d(free, divisible)] = _ROLE_OF_SPLIT[split]

    # What recurs only among held-out dialogues takes the first of them back.
    is_held = roles[parts.piece] > Role.TRAIN
    np.subtract.at(times_in_train, slots[is_held], np.int32(1))
    missing = np.flatnonzero(is_held & recurs & (times_in_train[slots] == 0))
    returning = np.unique(hashes[parts.piece[missing[np.unique(slots[missing], return_index=True)[1]]]])
    roles[candidates[is_in(hashes[candidates], returning)]] = Role.TRAIN
    index.workspace.write_table("recurring", np.unique(parts.hashes[is_held & recurs & (parts.kind == _EXCHANGE)]))


def _near_the_share(hashes: Hashes, is_eligible: Flags, share: float, splits: Sequence[str]) -> Flags:
    ordered = np.sort(hashes[is_eligible])
    is_near = np.zeros(len(hashes), dtype=bool)
    for split in splits if len(ordered) else ():
        reserve = min(_RESERVE, len(ordered))
        is_near |= hashes <= ordered[reserve - 1] if split == VALID else hashes >= ordered[-reserve]
        is_near[is_eligible] |= held_out(hashes[is_eligible], share, split)
    return is_near & is_eligible


def _keeps_an_exchange(candidates: Indices, parts: _Parts, recurs: Flags) -> Flags:
    """Whether a piece has an exchange of its own that outlasts the cutting of those that recur."""
    is_exchange = parts.kind == _EXCHANGE
    follows_a_cut = np.roll(is_exchange & recurs & parts.is_long, 1) & parts.follows_a_reply
    return np.isin(candidates, parts.piece[is_exchange & ~recurs & ~follows_a_cut & parts.is_new_speaker])


def cut_recurring(
    workspace: Workspace, pieces: Pieces, roles: Roles
) -> Iterator[tuple[int, list[Conversation], Removal]]:
    """For each held-out piece that shares a long exchange with another: its row, what is left, and what was cut."""
    if not (roles > Role.TRAIN).any():
        return
    exchanges, first_turns = Exchanges.of(pieces.columns), pieces.first_turns
    recurs = is_in(exchanges.hashes, workspace.read_table("recurring"))
    is_cut = recurs & (exchanges.lengths >= workspace.rules.in_test.min_exchange_chars)
    is_own = ~recurs & pieces.columns["is_new_speaker"][exchanges.turn]
    for row in np.unique(exchanges.piece[is_cut & (roles[exchanges.piece] > Role.TRAIN)]).tolist():
        within = slice(*np.searchsorted(exchanges.piece, [row, row + 1]))
        turns, dialogue = exchanges.turn[within] - first_turns[row], pieces.dialogue(row)
        cuts, own = turns[is_cut[within]].tolist(), turns[is_own[within]].tolist()
        count = len(dialogue.messages)
        spans = [(start, end) for start, end in spans_between(cuts, count) if any(start < at < end for at in own)]
        lost = [at for at in range(count) if not any(start <= at < end for start, end in spans)]
        removal = Removal.at(pieces, row, [Strike(IN_TRAIN, at, at + 1) for at in cuts], lost)
        yield row, [dialogue.piece(start, end) for start, end in spans], removal
