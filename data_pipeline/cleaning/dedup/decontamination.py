"""The `in_test` rule, which keeps test data out of training.

It drops a piece whose turns equal those of a test piece, and cuts a reply that forms the same exchange as in the test
data. minhash.py drops near duplicates of test pieces.
"""

from collections.abc import Sequence

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, look_up
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import Drops
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import find_duplicates
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import COUNTED, USAGE, Columns, Exchanges
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages, Workspace


def drop_leaked_pieces(text_keys: Hashes, usages: Usages, drops: Drops) -> None:
    """Only the turns are compared, because test text is a leak whatever system prompt comes with it."""
    duplicates, originals = find_duplicates(text_keys, drops.is_kept, usages)
    is_leak = (usages[originals] <= Usage.TEST) & (usages[duplicates] > Usage.TEST)
    drops.drop_matches(duplicates[is_leak], originals[is_leak], "in_test")


def collect_test_exchanges(columns: Columns, min_chars: int) -> Columns:
    """The hashes and rows of one shard's test exchanges. Short ones are left out, as stock phrases are not leaks."""
    rows, _, hashes, lengths = Exchanges.of(columns)
    is_test = (columns[USAGE][rows] <= Usage.TEST) & (lengths >= min_chars)
    return {"test_exchanges": hashes[is_test], "test_pieces": rows[is_test]}


def save_test_exchanges(workspace: Workspace, shards: Sequence[int], starts: Indices) -> None:
    """Merge what `collect_test_exchanges` found into two tables: sorted hashes, and the piece that each came from."""
    hashes = np.concatenate([workspace.read_array(COUNTED, shard, "test_exchanges") for shard in shards])
    pieces = np.concatenate([workspace.read_array(COUNTED, shard, "test_pieces") + starts[shard] for shard in shards])
    hashes, firsts = np.unique(hashes, return_index=True)
    workspace.write_table("test_exchanges", hashes)
    workspace.write_table("test_pieces", pieces[firsts])


def find_leaked_replies(workspace: Workspace, columns: Columns) -> tuple[Indices, dict[int, int]]:
    """Returns the indices of a shard's leaked replies, and by row, the test piece that the first leak matches."""
    exchanges = Exchanges.of(columns)
    positions, is_leak = look_up(exchanges.hashes, workspace.read_table("test_exchanges"))
    test_pieces = workspace.read_table("test_pieces")[positions[is_leak]]
    matches = zip(exchanges.piece[is_leak][::-1].tolist(), test_pieces[::-1].tolist(), strict=True)
    return exchanges.turn[is_leak], dict(matches)
