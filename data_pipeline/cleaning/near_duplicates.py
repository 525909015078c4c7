"""Near duplicates. MinHash proposes pairs, and their true similarity decides, so that no drop is by chance."""

from collections.abc import Iterator
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.cleaning.copies import Indices, copy_fates, in_play, starts_of_runs
from pangu_dialogue.data_pipeline.cleaning.executors import Executor
from pangu_dialogue.data_pipeline.cleaning.rules import NearDuplicate
from pangu_dialogue.data_pipeline.cleaning.turn_arrays import TurnArrays, mix
from pangu_dialogue.data_pipeline.cleaning.workspace import ALIVE, Fates, Role, Roles, Workspace

BANDS = 12
_HASHES_PER_BAND = 4
_PAIRS_PER_TASK = 20_000
# One sortable number holds a band key, a role and a piece's index, so that a bucket's leader comes first in it.
_KEY_SHIFT, _ROLE_SHIFT = np.uint64(32), np.uint64(30)
_INDEX_MASK = np.uint64(2**30 - 1)


def band_keys(turns: TurnArrays) -> list[NDArray[np.uint32]]:
    """For each band, a key per piece. It covers the whole piece and also its last turn.

    Without the last turn, all the replies to one long post would share their buckets.
    """
    if not turns.texts:
        return [np.empty(0, dtype=np.uint32)] * BANDS
    shingles = (turns.ngram_hashes(2) >> np.uint64(32)).astype(np.uint32)
    # The second boundary code after a turn is left out, since every piece would share that bigram.
    shingles[turns.starts + turns.lengths + 1] = shingles[turns.starts + turns.lengths]
    edges = np.stack([turns.starts[turns.first_turn], turns.starts[turns.last_turn]], axis=1).ravel()
    multipliers = mix(np.arange(1, BANDS * _HASHES_PER_BAND + 1, dtype=np.uint64), np.zeros(1)).astype(np.uint32) | 1
    bands = []
    for band in multipliers.reshape(BANDS, _HASHES_PER_BAND):
        keys = np.zeros(len(turns.first_turn), dtype=np.uint64)
        for multiplier in band:
            minima = np.minimum.reduceat(shingles * multiplier, edges)
            keys = mix(keys, np.minimum(minima[0::2], minima[1::2]))
        bands.append((mix(keys, minima[1::2]) >> _KEY_SHIFT).astype(np.uint32))
    return bands


def jaccard(first: str, second: str) -> float:
    """Over pairs of neighbouring characters, with the start and the end counting as characters."""
    ours, theirs = set(pairwise(f"\t{first}\t")), set(pairwise(f"\t{second}\t"))
    shared = len(ours & theirs)
    return shared / (len(ours) + len(theirs) - shared)


def are_near(first: str, second: str, rule: NearDuplicate) -> bool:
    """Of two pieces' skeletons. Another reply to the same context is not a duplicate, however long the context."""
    replies = first.rpartition("\t")[2], second.rpartition("\t")[2]
    return jaccard(*replies) >= rule.reply_similarity and jaccard(first, second) >= rule.similarity


def confirm_pairs(
    workspace: Workspace, shard_starts: Indices, followers: Indices, leaders: Indices
) -> NDArray[np.bool_]:
    wanted = np.union1d(followers, leaders)
    shards = np.searchsorted(shard_starts, wanted, side="right") - 1
    texts = {}
    for shard, group in groupby(zip(shards.tolist(), wanted.tolist(), strict=True), key=lambda pair: pair[0]):
        offsets = workspace.read_array("sifted", shard, "offset")
        with workspace.path("sifted.skeletons", shard).open("rb") as file:
            for _, piece in group:
                file.seek(offsets[piece - shard_starts[shard]])
                texts[piece] = file.readline().decode()[:-1]
    pairs = zip(followers.tolist(), leaders.tolist(), strict=True)
    return np.array([are_near(texts[one], texts[other], workspace.rules.near_duplicate) for one, other in pairs], bool)


def _save_crowded_buckets(
    workspace: Workspace, shards: int, band: int, roles: Roles, chosen: NDArray[np.bool_]
) -> None:
    entries = workspace.gather("sifted", shards, f"band_{band}").astype(np.uint64) << _KEY_SHIFT
    entries |= roles.astype(np.uint64) << _ROLE_SHIFT
    entries |= np.arange(len(entries), dtype=np.uint64)
    entries = entries[chosen]
    entries.sort()
    same_as_next = (entries[1:] ^ entries[:-1]) >> _KEY_SHIFT == 0
    is_crowded = np.zeros(len(entries), dtype=bool)
    is_crowded[1:] = same_as_next
    is_crowded[:-1] |= same_as_next
    workspace.write_arrays(f"band_{band}", None, entries=entries[is_crowded])


def _new_pairs(
    workspace: Workspace, band: int, roles: Roles, fates: Fates, *, first_round: bool
) -> tuple[Indices, Indices]:
    """Each living piece with its bucket's leader. Later rounds revisit only buckets whose leader has gone."""
    entries = workspace.read_array(f"band_{band}", None, "entries")
    is_alive = fates[entries & _INDEX_MASK] == ALIVE
    has_new_leader = first_round | ~is_alive[starts_of_runs(entries >> _KEY_SHIFT)][is_alive]
    entries = entries[is_alive]
    workspace.write_arrays(f"band_{band}", None, entries=entries)
    pieces = (entries & _INDEX_MASK).astype(np.int64)
    leaders = pieces[starts_of_runs(entries >> _KEY_SHIFT)]
    wanted = (pieces != leaders) & has_new_leader & (roles[pieces] != Role.GUARD)
    order = np.argsort(pieces[wanted])
    return pieces[wanted][order], leaders[wanted][order]


def drop_near_duplicates(
    workspace: Workspace, executor: Executor, shard_starts: Indices, roles: Roles, fates: Fates
) -> None:
    """Rounds go on until one drops nothing, so that cleaning the result again finds nothing new."""
    with ProgressBar("Finding near duplicates", 2 * BANDS, "bands") as progress:
        for band in range(BANDS):
            _save_crowded_buckets(workspace, len(shard_starts), band, roles, in_play(roles, fates, workspace.rules))
            progress.advance()
        first_round, dropped_any = True, True
        while dropped_any:
            dropped_any = False
            for band in range(BANDS):
                followers, leaders = _new_pairs(workspace, band, roles, fates, first_round=first_round)
                confirmed = executor.map(confirm_pairs, _tasks(workspace, shard_starts, followers, leaders))
                is_near = np.concatenate([np.empty(0, dtype=bool), *confirmed])
                followers, leaders = followers[is_near], leaders[is_near]
                fates[followers] = copy_fates(followers, leaders, roles, workspace.rules, "near_duplicate")
                dropped_any |= bool(is_near.any())
                progress.advance(first_round)
            first_round = False


def _tasks(
    workspace: Workspace, shard_starts: Indices, followers: Indices, leaders: Indices
) -> Iterator[tuple[Workspace, Indices, Indices, Indices]]:
    for start in range(0, len(followers), _PAIRS_PER_TASK):
        chunk = slice(start, start + _PAIRS_PER_TASK)
        yield workspace, shard_starts, followers[chunk], leaders[chunk]
