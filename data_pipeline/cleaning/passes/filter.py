"""Pass 3: cut out the turns that the corpus-wide tables reject, and key what is left for finding near duplicates."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Flags
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TurnArrays, is_in, places_in
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import ShardFates
from pangu_dialogue.data_pipeline.cleaning.dedup.minhash import band_keys
from pangu_dialogue.data_pipeline.cleaning.filters.scores import Scores, context_starts, fluency, overlap
from pangu_dialogue.data_pipeline.cleaning.passes.count import counted_turns, long_replies
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal, save_removals, whole_removals
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import (
    PREPARED,
    SIFTED,
    Exchanges,
    PieceIndex,
    Pieces,
    load_turns,
    texts_of,
)
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import ALIVE, FATES, Fates, Role, Workspace
from pangu_dialogue.data_pipeline.records import Record

_IN_TEST, _GENERIC = FATES.index("in_test"), FATES.index("generic_reply")


def _leaks(workspace: Workspace, pieces: Pieces) -> tuple[NDArray[np.int64], dict[int, int]]:
    """The replies that follow the same turn in the test data, and by row, the test piece that the first matches."""
    exchanges = Exchanges.of(pieces.columns)
    places, is_leak = places_in(exchanges.hashes, workspace.read_table("test_exchanges"))
    owners = workspace.read_table("test_pieces")[places[is_leak]]
    matches = zip(exchanges.piece[is_leak][::-1].tolist(), owners[::-1].tolist(), strict=True)
    return exchanges.turn[is_leak], dict(matches)


def _rejected_by_counts(
    workspace: Workspace, turns: TurnArrays, pieces: Pieces, fates: Fates
) -> Iterator[tuple[str, Flags]]:
    """Each rule with the turns that it rejects."""
    rules, roles = workspace.rules, pieces.columns["role"]
    if rules.advert.enabled:
        replies, ids = long_replies(turns, pieces.columns, rules)
        is_advert = np.zeros(len(turns.lengths), dtype=bool)
        is_advert[replies] = is_in(ids, workspace.read_table("adverts"))
        yield "advert", is_advert
    if rules.fluency.enabled:
        scores = fluency(turns, workspace.read_table("ngrams"), counted_turns(turns, roles, fates))
        is_judged = (turns.last_turn > turns.first_turn)[turns.piece] & (turns.lengths >= rules.fluency.min_chars)
        yield "fluency", is_judged & (scores < rules.fluency.min_score)
    if rules.relevance.enabled:
        if rules.relevance.encoder:
            scores = _encoder_relevance(
                rules.relevance.encoder, turns, pieces.lines, counted_turns(turns, roles, fates)
            )
        else:
            scores = overlap(turns, workspace.read_table("ngrams"))
        yield "relevance", turns.is_reply & (scores < rules.relevance.threshold)
    if rules.generic_reply.enabled:
        frequent = turns.sum_by_turn(workspace.read_table("is_frequent")[turns.ngram_slots(3)], turns.within_turn(3))
        is_generic = (frequent > 0) & (frequent >= rules.generic_reply.share * (turns.lengths - 2))
        yield "generic_reply", turns.is_reply & is_generic & ~pieces.columns["has_assistant"][turns.piece]


def _encoder_relevance(name: str, turns: TurnArrays, lines: Sequence[bytes], is_wanted: Flags) -> Scores:
    from pangu_dialogue.data_pipeline.cleaning.filters.encoder import encoder_named

    texts = [text for line in lines for text in texts_of(orjson.loads(line))]
    pairs = [(reply, start) for reply, start in context_starts(turns) if is_wanted[reply]]
    replies = [reply for reply, _ in pairs]
    scores = np.zeros(len(texts))
    contexts = [" ".join(texts[start:reply]) for reply, start in pairs]
    scores[replies] = encoder_named(name).similarities(contexts, [texts[reply] for reply in replies])
    return scores


def _rules_by_turn(codes: Sequence[int]) -> dict[int, str]:
    """A generic reply goes only where it ends a dialogue. Midway, it holds a real conversation together."""
    rules: dict[int, str] = {}
    for index in reversed(range(len(codes))):
        is_last = index + 1 == len(codes) or index + 1 in rules
        if codes[index] != ALIVE and (is_last or codes[index] != _GENERIC):
            rules[index] = FATES[codes[index]]
    return rules


def sift_shard(
    workspace: Workspace, number: int, fates: ShardFates, has_copy: Flags, index: PieceIndex
) -> dict[str, Any]:
    if finished := workspace.read_summary(SIFTED, number):
        return finished
    rules, pieces = workspace.rules, Pieces.load(workspace, PREPARED, number)
    pieces.columns["has_copy"] = has_copy
    counts, first_turns = pieces.columns["turn_count"], pieces.first_turns
    codes, matches = np.zeros(counts.sum(), dtype=np.uint8), dict[int, int]()
    if rules.in_test.enabled:
        leaks, matches = _leaks(workspace, pieces)
        codes[leaks] = _IN_TEST
    if rules.judges_by_counts:
        turns = load_turns(workspace, PREPARED, number)
        for rule, is_rejected in _rejected_by_counts(workspace, turns, pieces, fates.codes):
            codes[is_rejected & (codes == ALIVE)] = FATES.index(rule)

    removals = whole_removals(pieces, fates, index)
    replacements: dict[int, Sequence[Record]] = dict.fromkeys(removals, ())
    may_be_cut = (fates.codes == ALIVE) & (pieces.columns["role"] > Role.TEST)
    rows = np.flatnonzero(may_be_cut & (np.add.reduceat(codes != ALIVE, first_turns) > 0)).tolist()
    matched = index.stored(matches[row] for row in rows if row in matches)
    for row in rows:
        if rejected := _rules_by_turn(codes[first_turns[row] : first_turns[row] + counts[row]].tolist()):
            replacements[row], strikes, lost = workspace.cleaner.cut(pieces.dialogue(row), rejected)
            removal = Removal.at(pieces, row, strikes, lost)
            removals[row] = removal._replace(matched=matched[matches[row]]) if strikes[0].rule == "in_test" else removal

    pieces = pieces.replacing(replacements)
    pieces.save(workspace, SIFTED, number)
    save_removals(workspace, SIFTED, number, (removals[row] for row in sorted(removals)))
    if rules.near_duplicate.enabled:
        bands = band_keys(load_turns(workspace, SIFTED, number))
        workspace.write_arrays("bands", number, **{str(band): keys for band, keys in enumerate(bands)})
    return workspace.write_summary(SIFTED, number, {"pieces": len(pieces.lines)})
