"""Near duplicates. MinHash proposes pairs, and their true similarity decides, so that no drop is by chance."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import Indices, TurnArrays, mix
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import Decisions, starts_of_runs
from pangu_dialogue.data_pipeline.cleaning.executors.pools import Executor
from pangu_dialogue.data_pipeline.cleaning.rules import NearDuplicate
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PieceIndex, texts_of
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import ALIVE, Fates, Role, Roles, Workspace
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.data_pipeline.records import Document

BANDS = 12
_HASHES_PER_BAND = 4
_PAIRS_PER_TASK = 20_000
# One sortable number holds a band key, a role and a piece's index, so that a bucket's leader comes first in it.
_KEY_SHIFT, _ROLE_SHIFT = np.uint64(32), np.uint32(30)
_INDEX_MASK = np.uint64(2**30 - 1)
# What changes a text's meaning however small it is: a negation, a number, a Latin word or a symbol.
_DECISIVE = re.compile(f"[不没沒无無非未别別勿莫否甭][{HAN}]?|[零〇一二两三四五六七八九十百千万亿半]+|[^{HAN}]+")


def band_keys(turns: TurnArrays) -> list[NDArray[np.uint32]]:
    """For each band, a key per piece. It covers the whole piece and also its last turn.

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
    """The least product of each multiplier and the shingles from each edge to the next: [multipliers, edges].

    Stretches of like length are padded into one matrix, which is quicker than `reduceat`.
    """
    lengths = np.maximum(np.diff(edges, append=len(shingles)), 1)
    groups = np.ceil(2 * np.log2(lengths))
    minima = np.empty((len(multipliers), len(edges)), dtype=np.uint32)
    for group in np.unique(groups):
        chosen = np.flatnonzero(groups == group)
        places = np.arange(lengths[chosen].max())[:, None]
        padded = shingles[edges[chosen] + np.minimum(places, lengths[chosen] - 1)]
        minima[:, chosen] = [(padded * multiplier).min(axis=0) for multiplier in multipliers]
    return minima


def jaccard(first: str, second: str) -> float:
    """Over pairs of neighbouring characters, with the start and the end counting as characters."""
    ours, theirs = set(pairwise(f"\t{first}\t")), set(pairwise(f"\t{second}\t"))
    shared = len(ours & theirs)
    return shared / (len(ours) + len(theirs) - shared)


def are_near(first: str, second: str, rule: NearDuplicate) -> bool:
    """Of two pieces' match_keys. Another reply to the same context is not a duplicate, however long the context."""
    replies = first.rpartition("\t")[2], second.rpartition("\t")[2]
    return jaccard(*replies) >= rule.reply_similarity and jaccard(first, second) >= rule.similarity


def _decisive_words(dialogues: Sequence[list[str]]) -> list[list[str]]:
    # 。 is punctuation, so it parts the turns without counting itself.
    keys = Batch([Document("。".join(turns)) for turns in dialogues]).comparison_keys()
    return list(map(_DECISIVE.findall, keys.split("\n")[:-1]))


def confirm_pairs(index: PieceIndex, followers: Indices, leaders: Indices, is_leak: Flags) -> Flags:
    """Test text is a leak under any system prompt. A duplicate must also have the same one, and the same roles."""
    pairs, rule = list(zip(followers.tolist(), leaders.tolist(), strict=True)), index.workspace.rules.near_duplicate
    match_keys = index.match_keys(piece for pair in pairs for piece in pair)
    near = [at for at, (one, other) in enumerate(pairs) if are_near(match_keys[one], match_keys[other], rule)]
    pieces = index.stored(piece for at in near for piece in pairs[at])
    words = dict(zip(pieces, _decisive_words([texts_of(piece.stored) for piece in pieces.values()]), strict=True))
    is_confirmed = np.zeros(len(pairs), dtype=bool)
    for at in near:
        one, other = pairs[at]
        is_confirmed[at] = words[one] == words[other] and (is_leak[at] or pieces[one].setting == pieces[other].setting)
    return is_confirmed


def _save_crowded_buckets(
    workspace: Workspace, shards: Indices, band: int, ranks: NDArray[np.uint32], chosen: Flags
) -> None:
    """`shards` has the number and the start of each shard that has band keys."""
    entries = np.zeros(len(ranks), dtype=np.uint64)
    for shard, start in shards.tolist():
        keys = workspace.read_array("bands", shard, str(band))
        entries[start : start + len(keys)] = keys
    entries <<= _KEY_SHIFT
    entries |= ranks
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
    wanted = (pieces != leaders) & has_new_leader & (roles[pieces] > Role.TEST)
    order = np.argsort(pieces[wanted])
    return pieces[wanted][order], leaders[wanted][order]


def drop_near_duplicates(
    index: PieceIndex, executor: Executor, is_subject: Flags, roles: Roles, decisions: Decisions
) -> None:
    """Among the shards in `is_subject`. Rounds go on until one drops nothing, so that a second cleaning finds none."""
    workspace = index.workspace
    shards = np.stack([np.flatnonzero(is_subject), index.starts[is_subject]], axis=1)
    chosen = np.repeat(is_subject, np.diff(index.starts, append=len(roles))) & decisions.is_alive
    chosen &= (roles > Role.TEST) | workspace.rules.in_test.enabled
    ranks = (np.maximum(roles, Role.TEST) - Role.TEST).astype(np.uint32) << _ROLE_SHIFT
    ranks |= np.arange(len(ranks), dtype=np.uint32)
    with ProgressBar("Finding near duplicates", 2 * BANDS, "bands") as progress:
        for band in range(BANDS):
            _save_crowded_buckets(workspace, shards, band, ranks, chosen)
            progress.advance()
        first_round, dropped_any = True, True
        while dropped_any:
            dropped_any = False
            for band in range(BANDS):
                followers, leaders = _new_pairs(workspace, band, roles, decisions.fates, first_round=first_round)
                is_leak = roles[leaders] <= Role.TEST
                confirmed = executor.map(confirm_pairs, _tasks(index, followers, leaders, is_leak))
                is_near = np.concatenate([np.empty(0, dtype=bool), *confirmed])
                for rule, is_dropped in (("in_test", is_near & is_leak), ("near_duplicate", is_near & ~is_leak)):
                    decisions.drop_copies(followers[is_dropped], leaders[is_dropped], rule)
                dropped_any |= bool(is_near.any())
                progress.advance(first_round)
            first_round = False


def _tasks(
    index: PieceIndex, followers: Indices, leaders: Indices, is_leak: Flags
) -> Iterator[tuple[PieceIndex, Indices, Indices, Flags]]:
    for start in range(0, len(followers), _PAIRS_PER_TASK):
        chunk = slice(start, start + _PAIRS_PER_TASK)
        yield index, followers[chunk], leaders[chunk], is_leak[chunk]
