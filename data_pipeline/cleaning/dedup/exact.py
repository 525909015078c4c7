"""Rules that compare hashes for equality. Every array here has one value per piece of the whole corpus."""

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, is_in, repeated_values, starts_of_runs
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import Drops
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages

# Keys are looked up in blocks of this size, to bound the memory for temporary arrays.
_BLOCK_PIECES = 2**20


def _with_repeated_key(keys: Hashes, among: Flags, *, more_than: int) -> Indices:
    """The pieces whose key occurs more than so many times. They are usually few, so sorting them is cheap."""
    ordered = keys[among]
    ordered.sort()
    repeated = repeated_values(ordered, more_than=more_than)
    del ordered
    found = []
    for start in range(0, len(keys), _BLOCK_PIECES):
        block = slice(start, start + _BLOCK_PIECES)
        found.append(start + np.flatnonzero(among[block] & is_in(keys[block], repeated)))
    return np.concatenate([np.empty(0, dtype=np.int64), *found])


def find_duplicates(keys: Hashes, among: Flags, usages: Usages) -> tuple[Indices, Indices]:
    """Returns the duplicates and their originals. An original is the first equal piece with the lowest usage."""
    pieces = _with_repeated_key(keys, among, more_than=1)
    pieces = pieces[np.lexsort((usages[pieces], keys[pieces]))]
    originals = pieces[starts_of_runs(keys[pieces])]
    return pieces[pieces != originals], originals[pieces != originals]


def drop_duplicates(keys: Hashes, usages: Usages, drops: Drops) -> None:
    drops.drop_matches(*find_duplicates(keys, drops.is_kept & (usages > Usage.TEST), usages), "duplicate")


def cap_replies(context_keys: Hashes, among: Flags, usages: Usages, drops: Drops, max_replies: int) -> None:
    """Of the pieces that differ only in their last turn, keep the first `max_replies`."""
    pieces = _with_repeated_key(context_keys, among & drops.is_kept & (usages > Usage.TEST), more_than=max_replies)
    pieces = pieces[np.lexsort((usages[pieces], context_keys[pieces]))]
    earlier_replies = np.arange(len(pieces)) - starts_of_runs(context_keys[pieces])
    drops.drop(pieces[earlier_replies >= max_replies], "replies_per_context")
