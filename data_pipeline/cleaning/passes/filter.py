"""Pass 3: cut out the turns that the corpus-wide rules reject, and compute MinHash keys for what remains."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.dedup.decontamination import find_leaked_replies
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import DROP_REASONS, KEPT, ShardDrops
from pangu_dialogue.data_pipeline.cleaning.dedup.minhash import save_band_keys
from pangu_dialogue.data_pipeline.cleaning.filters.corpus import enabled_corpus_filters
from pangu_dialogue.data_pipeline.cleaning.passes.count import load_shard_turns
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import cleaner_for
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal, removals_of_dropped, save_removals
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import (
    FILTERED,
    HAS_DUPLICATE,
    PREPARED,
    USAGE,
    PieceIndex,
    Pieces,
)
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Workspace
from pangu_dialogue.data_pipeline.records import Record


def _drop_reasons(turn_codes: Sequence[int], only_at_end: set[str]) -> dict[int, str]:
    """The turns to cut from a piece, with their reasons. `only_at_end` rules apply only before a cut or the end."""
    reasons: dict[int, str] = {}
    for index in reversed(range(len(turn_codes))):
        reason, is_at_end = DROP_REASONS[turn_codes[index]], index + 1 == len(turn_codes) or index + 1 in reasons
        if reason and (is_at_end or reason not in only_at_end):
            reasons[index] = reason
    return reasons


def filter_shard(
    workspace: Workspace, shard: int, drops: ShardDrops, has_duplicate: Flags, index: PieceIndex
) -> dict[str, Any]:
    if finished := workspace.read_summary(FILTERED, shard):
        return finished
    rules, pieces = workspace.rules, Pieces.load(workspace, PREPARED, shard)
    pieces.columns[HAS_DUPLICATE] = has_duplicate
    turn_counts, first_turns = pieces.columns["turn_count"], pieces.first_turns

    # Give every turn a drop code. The first rule to reject a turn sets it.
    turn_codes, test_pieces = np.zeros(turn_counts.sum(), dtype=np.uint8), dict[int, int]()
    if rules.in_test.enabled:
        leaked_replies, test_pieces = find_leaked_replies(workspace, pieces.columns)
        turn_codes[leaked_replies] = DROP_REASONS.index("in_test")
    if filters := enabled_corpus_filters(rules):
        turns = load_shard_turns(workspace, shard, pieces.columns, drops.codes)
        for rule in filters:
            table = workspace.read_table(rule.table_name) if rule.table_name else np.empty(0)
            turn_codes[rule.rejected_turns(turns, table) & (turn_codes == KEPT)] = DROP_REASONS.index(rule.name)

    # Remove the pieces that deduplication has dropped, and cut the rejected turns out of the others.
    removals = removals_of_dropped(pieces, drops, index)
    replacements: dict[int, Sequence[Record]] = dict.fromkeys(removals, ())
    may_be_cut = (drops.codes == KEPT) & (pieces.columns[USAGE] > Usage.TEST)
    rows = np.flatnonzero(may_be_cut & (np.add.reduceat(turn_codes != KEPT, first_turns) > 0)).tolist()
    stored = index.stored(test_pieces[row] for row in rows if row in test_pieces)
    cleaner, only_at_end = (
        cleaner_for(rules, workspace.fingerprint),
        {rule.name for rule in filters if rule.only_at_end},
    )
    for row in rows:
        codes = turn_codes[first_turns[row] : first_turns[row] + turn_counts[row]].tolist()
        if reasons := _drop_reasons(codes, only_at_end):
            replacements[row], rejections, lost_turns = cleaner.cut(pieces.dialogue(row), reasons)
            matched = stored[test_pieces[row]] if rejections[0].rule == "in_test" else None
            removals[row] = Removal.at(pieces, row, rejections, lost_turns, matched)

    pieces = pieces.replacing(replacements)
    pieces.save(workspace, FILTERED, shard)
    save_removals(workspace, FILTERED, shard, (removals[row] for row in sorted(removals)))
    if rules.near_duplicate.enabled:
        save_band_keys(workspace, shard)
    return workspace.write_summary(FILTERED, shard, {"pieces": len(pieces.lines)})
