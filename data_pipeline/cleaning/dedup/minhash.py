"""Find near duplicates with MinHash and locality-sensitive hashing.

Pieces that have the same key in some band fall into one bucket. The bucket's first piece is the original. The others
are candidates. A candidate is dropped only after its exact similarity is checked, so a hash collision drops nothing.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Indices, mix, starts_of_runs
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TurnArrays
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import KEPT, DropCodes, Drops
from pangu_dialogue.data_pipeline.cleaning.executors.pools import Executor
from pangu_dialogue.data_pipeline.cleaning.rules import NearDuplicate
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import FILTERED, PieceIndex, load_turns, texts_of
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages, Workspace
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.data_pipeline.records import Document

BANDS = 12
_HASHES_PER_BAND = 4
_PAIRS_PER_TASK = 20_000
# A bucket entry packs a band key, a usage and a piece number into 64 bits. Sorting puts each bucket's original first.
_KEY_SHIFT, _USAGE_SHIFT = np.uint64(32), np.uint32(30)
_INDEX_MASK = np.uint64(2**30 - 1)
# Small differences that change the meaning: a negation, a number, a Latin word or a symbol.
_DECISIVE = re.compile(f"[不没沒无無非未别別勿莫否甭][{HAN}]?|[零〇一二两三四五六七八九十百千万亿半]+|[^{HAN}]+")


def save_band_keys(workspace: Workspace, shard: int) -> None:
    bands = _band_keys(load_turns(workspace, FILTERED, shard))
    workspace.write_arrays("bands", shard, **{str(band): keys for band, keys in enumerate(bands)})


def _band_keys(turns: TurnArrays) -> list[NDArray[np.uint32]]:
    """For each band, one key per piece. A key combines MinHashes of the whole piece with one of its last turn.

    Without the last turn, all the replies to one long post would share their buckets.
    """
    if not len(turns.lengths):
        return [np.empty(0, dtype=np.uint32)] * BANDS
    shingles = (turns.ngram_hashes(2) >> np.uint64(32)).astype(np.uint32)
    # The second boundary code after a turn is left out, since every piece would share that bigram.
    shingles[turns.starts + turns.lengths + 1] = shingles[turns.starts + turns.lengths]
    edges = np.stack([turns.starts[turns.first_turn], turns.starts[turns.last_turn]], axis=1).ravel()
    multipliers = mix(np.arange(1, BANDS * _HASHES_PER_BAND + 1, dtype=np.uint64), np.zeros(1)).astype(np.uint32) | 1
    bands = []
    for band in _min_hashes(shingles, edges, multipliers).reshape(BANDS, _HASHES_PER_BAND, -1):
        keys = np.zeros(len(turns.first_turn), dtype=np.uint64)
        for minima in band:
            keys = mix(keys, np.minimum(minima[0::2], minima[1::2]))
        bands.append((mix(keys, minima[1::2]) >> _KEY_SHIFT).astype(np.uint32))
    return bands


def _min_hashes(shingles: NDArray[np.uint32], edges: Indices, multipliers: NDArray[Any]) -> NDArray[np.uint32]:
    """The MinHash of the shingles between consecutive edges, for each multiplier: [multipliers, edges].

    Spans of similar length are padded into one matrix, which is faster than `reduceat`.
    """
    lengths = np.maximum(np.diff(edges, append=len(shingles)), 1)
    groups = np.ceil(2 * np.log2(lengths))
    minima = np.empty((len(multipliers), len(edges)), dtype=np.uint32)
    for group in np.unique(groups):
        chosen = np.flatnonzero(groups == group)
        positions = np.arange(lengths[chosen].max())[:, None]
        padded = shingles[edges[chosen] + np.minimum(positions, lengths[chosen] - 1)]
        minima[:, chosen] = [(padded * multiplier).min(axis=0) for multiplier in multipliers]
    return minima


def jaccard(first: str, second: str) -> float:
    """The Jaccard similarity of two texts' character bigrams. The start and the end count as characters."""
    ours, theirs = set(pairwise(f"\t{first}\t")), set(pairwise(f"\t{second}\t"))
    shared = len(ours & theirs)
    return shared / (len(ours) + len(theirs) - shared)


def are_near(first: str, second: str, rule: NearDuplicate) -> bool:
    """Compare two pieces' match keys. The last turns must be similar too, so a new reply to a long post is kept."""
    replies = first.rpartition("\t")[2], second.rpartition("\t")[2]
    return jaccard(*replies) >= rule.reply_similarity and jaccard(first, second) >= rule.similarity


def _decisive_words(dialogues: Sequence[list[str]]) -> list[list[str]]:
    # Deduplication keys leave out 。, so joining the turns with it adds no word.
    keys = Batch([Document("。".join(turns)) for turns in dialogues]).dedup_keys()
    return list(map(_DECISIVE.findall, keys.split("\n")[:-1]))


def confirm_pairs(index: PieceIndex, candidates: Indices, originals: Indices, is_leak: Flags) -> Flags:
    """Check candidate pairs exactly. A duplicate needs the same speakers, prompt and facts; a test leak does not."""
    pairs, rule = list(zip(candidates.tolist(), originals.tolist(), strict=True)), index.workspace.rules.near_duplicate
    match_keys = index.match_keys(piece for pair in pairs for piece in pair)
    near = [at for at, (one, other) in enumerate(pairs) if are_near(match_keys[one], match_keys[other], rule)]
    pieces = index.stored(piece for at in near for piece in pairs[at])
    words = dict(zip(pieces, _decisive_words([texts_of(piece.stored) for piece in pieces.values()]), strict=True))
    is_confirmed = np.zeros(len(pairs), dtype=bool)
    for at in near:
        one, other = pairs[at]
        is_confirmed[at] = words[one] == words[other] and (is_leak[at] or pieces[one].setting == pieces[other].setting)
    return is_confirmed


def _save_shared_buckets(
    workspace: Workspace, shards: Indices, band: int, priorities: NDArray[np.uint32], chosen: Flags
) -> None:
    """Save one band's buckets that hold more than one piece. Each row of `shards` is a shard and its first piece."""
    entries = np.zeros(len(priorities), dtype=np.uint64)
    for shard, start in shards.tolist():
        keys = workspace.read_array("bands", shard, str(band))
        entries[start : start + len(keys)] = keys
    entries <<= _KEY_SHIFT
    entries |= priorities
    entries = entries[chosen]
    entries.sort()
    same_as_next = (entries[1:] ^ entries[:-1]) >> _KEY_SHIFT == 0
    is_shared = np.zeros(len(entries), dtype=bool)
    is_shared[1:] = same_as_next
    is_shared[:-1] |= same_as_next
    workspace.write_arrays(f"band_{band}", None, entries=entries[is_shared])


def _candidate_pairs(
    workspace: Workspace, band: int, usages: Usages, drop_codes: DropCodes, *, first_round: bool
) -> tuple[Indices, Indices]:
    """Pair each kept piece with its bucket's original. Later rounds revisit only buckets whose original was dropped."""
    entries = workspace.read_array(f"band_{band}", None, "entries")
    is_kept = drop_codes[entries & _INDEX_MASK] == KEPT
    has_new_original = first_round | ~is_kept[starts_of_runs(entries >> _KEY_SHIFT)][is_kept]
    entries = entries[is_kept]
    workspace.write_arrays(f"band_{band}", None, entries=entries)
    pieces = (entries & _INDEX_MASK).astype(np.int64)
    originals = pieces[starts_of_runs(entries >> _KEY_SHIFT)]
    wanted = (pieces != originals) & has_new_original & (usages[pieces] > Usage.TEST)
    order = np.argsort(pieces[wanted])
    return pieces[wanted][order], originals[wanted][order]


def drop_near_duplicates(
    index: PieceIndex, executor: Executor, is_enabled: Flags, usages: Usages, drops: Drops
) -> None:
    """`is_enabled` marks the shards in which the rule is on.

    Rounds repeat until one drops nothing, so that cleaning the output again finds no more near duplicates.
    """
    workspace = index.workspace
    shards = np.stack([np.flatnonzero(is_enabled), index.starts[is_enabled]], axis=1)
    chosen = np.repeat(is_enabled, np.diff(index.starts, append=len(usages))) & drops.is_kept
    chosen &= (usages > Usage.TEST) | workspace.rules.in_test.enabled
    priorities = (np.maximum(usages, Usage.TEST) - Usage.TEST).astype(np.uint32) << _USAGE_SHIFT
    priorities |= np.arange(len(priorities), dtype=np.uint32)
    with ProgressBar("Finding near duplicates", 2 * BANDS, "bands") as progress:
        for band in range(BANDS):
            _save_shared_buckets(workspace, shards, band, priorities, chosen)
            progress.advance()
        first_round, dropped_any = True, True
        while dropped_any:
            dropped_any = False
            for band in range(BANDS):
                candidates, originals = _candidate_pairs(workspace, band, usages, drops.codes, first_round=first_round)
                is_leak = usages[originals] <= Usage.TEST
                confirmed = executor.map(confirm_pairs, _tasks(index, candidates, originals, is_leak))
                is_near = np.concatenate([np.empty(0, dtype=bool), *confirmed])
                for rule, is_dropped in (("in_test", is_near & is_leak), ("near_duplicate", is_near & ~is_leak)):
                    drops.drop_matches(candidates[is_dropped], originals[is_dropped], rule)
                dropped_any |= bool(is_near.any())
                progress.advance(first_round)
            first_round = False


def _tasks(
    index: PieceIndex, candidates: Indices, originals: Indices, is_leak: Flags
) -> Iterator[tuple[PieceIndex, Indices, Indices, Flags]]:
    for start in range(0, len(candidates), _PAIRS_PER_TASK):
        chunk = slice(start, start + _PAIRS_PER_TASK)
        yield index, candidates[chunk], originals[chunk], is_leak[chunk]
