"""`--holdout`: make valid and test splits out of the training data, after all rules have run.

Dialogues are chosen by their hash. An answer that occurs more than once must stay in training, so a dialogue is held
out only if no long answer or exchange in it recurs. In a log full of templates, too few qualify. Dialogues are then
held out with their recurring exchanges cut.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, is_in, look_up
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Rejection
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import FILTERED, TURN_COLUMNS, Exchanges, PieceIndex, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages, Workspace
from pangu_dialogue.data_pipeline.cleaning.speakers import spans_between
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.records import TEST, VALID
from pangu_dialogue.data_pipeline.splits import held_out

IN_TRAIN = "in_train"
_USAGE_OF_SPLIT = {VALID: Usage.HELD_OUT_VALID, TEST: Usage.HELD_OUT_TEST}
# In a small corpus, no usable dialogue may have a hash within the share. This many nearest ones are considered too.
_RESERVE = 100
_WHOLE, _ANSWER, _EXCHANGE = range(3)


class _Parts(NamedTuple):
    """The parts that can recur: whole pieces, answers and exchanges. `is_long` is false for a short stock phrase."""

    piece: Indices
    hashes: Hashes
    kind: NDArray[np.uint8]
    is_long: Flags
    # Whether an exchange's reply starts its speaker's turn, and whether it answers another reply.
    is_new_speaker: Flags
    follows_a_reply: Flags


def _parts_of(index: PieceIndex, shard: int, chosen: Flags) -> _Parts:
    columns = index.workspace.read_arrays(FILTERED, shard, only=("text_key", "turn_count", *TURN_COLUMNS))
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
    index: PieceIndex, usages: Usages, is_kept: Flags, has_duplicate: Flags, share: float, splits: Sequence[str]
) -> None:
    """Mark the held-out pieces in `usages`, and save the table of recurring exchanges for `cut_recurring`."""
    shards = range(len(index.starts))
    hashes = index.workspace.gather(FILTERED, len(shards), "record_hash")
    is_candidate = _near_the_share(hashes, is_kept & (usages == Usage.TRAIN), share, splits)
    parts = _Parts._make(
        map(np.concatenate, zip(*(_parts_of(index, shard, is_candidate) for shard in shards), strict=True))
    )

    # Count how often each part of a candidate occurs in the corpus.
    table, slots = np.unique(parts.hashes, return_inverse=True)
    times, times_in_train = np.zeros((2, len(table)), dtype=np.int32)
    is_counted = is_kept & (usages > Usage.TEST)
    for shard in shards:
        shard_parts = _parts_of(index, shard, is_counted)
        positions, is_found = look_up(shard_parts.hashes, table)
        positions, owners = positions[is_found], shard_parts.piece[is_found]
        np.add.at(times, positions, 1 + has_duplicate[owners].astype(np.int32))
        np.add.at(times_in_train, positions, (usages[owners] != Usage.VALID).astype(np.int32))
    recurs = times[slots] > 1

    def records_with(flags: Flags) -> Hashes:
        return np.unique(hashes[parts.piece[flags]])

    # Prefer records in which nothing recurs. If they fill under half the share, add those that can be cut.
    candidates = np.flatnonzero(is_candidate)
    is_intact = ~is_in(hashes[candidates], records_with(recurs & parts.is_long))
    is_cuttable = _keeps_an_exchange(candidates, parts, recurs)
    is_cuttable = ~is_in(hashes[candidates], np.unique(hashes[candidates[~is_cuttable]]))
    for split in splits:
        is_left = usages[candidates] == Usage.TRAIN
        wanted, intact, cuttable = (
            (pieces := candidates[is_left & flags])[held_out(hashes[pieces], share, split)]
            for flags in (is_left, is_intact, is_cuttable)
        )
        usages[intact if 2 * len(intact) >= len(wanted) else np.union1d(intact, cuttable)] = _USAGE_OF_SPLIT[split]

    # If all occurrences of a recurring part were held out, move the first record that has it back to training.
    is_held = usages[parts.piece] > Usage.TRAIN
    np.subtract.at(times_in_train, slots[is_held], np.int32(1))
    missing = np.flatnonzero(is_held & recurs & (times_in_train[slots] == 0))
    returning = np.unique(hashes[parts.piece[missing[np.unique(slots[missing], return_index=True)[1]]]])
    usages[candidates[is_in(hashes[candidates], returning)]] = Usage.TRAIN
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
    """Whether each candidate still has a unique exchange once its recurring ones are cut."""
    is_exchange = parts.kind == _EXCHANGE
    follows_a_cut = np.roll(is_exchange & recurs & parts.is_long, 1) & parts.follows_a_reply
    return np.isin(candidates, parts.piece[is_exchange & ~recurs & ~follows_a_cut & parts.is_new_speaker])


def cut_recurring(
    workspace: Workspace, pieces: Pieces, usages: Usages
) -> Iterator[tuple[int, list[Conversation], Removal]]:
    """For each held-out piece with a long recurring exchange, yield its row, what remains, and what was cut."""
    if not (usages > Usage.TRAIN).any():
        return
    exchanges, first_turns = Exchanges.of(pieces.columns), pieces.first_turns
    recurs = is_in(exchanges.hashes, workspace.read_table("recurring"))
    is_cut = recurs & (exchanges.lengths >= workspace.rules.in_test.min_exchange_chars)
    is_unique = ~recurs & pieces.columns["is_new_speaker"][exchanges.turn]
    for row in np.unique(exchanges.piece[is_cut & (usages[exchanges.piece] > Usage.TRAIN)]).tolist():
        within = slice(*np.searchsorted(exchanges.piece, [row, row + 1]))
        turns, dialogue = exchanges.turn[within] - first_turns[row], pieces.dialogue(row)
        cuts, unique = turns[is_cut[within]].tolist(), turns[is_unique[within]].tolist()
        count = len(dialogue.messages)
        spans = [(start, end) for start, end in spans_between(cuts, count) if any(start < at < end for at in unique)]
        lost_turns = [at for at in range(count) if not any(start <= at < end for start, end in spans)]
        removal = Removal.at(pieces, row, [Rejection(IN_TRAIN, at, at + 1) for at in cuts], lost_turns)
        yield row, [dialogue.piece(start, end) for start, end in spans], removal
