"""Pass 3: cut out the turns that the corpus-wide tables condemn, and key what is left for finding copies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.near_duplicates import band_keys
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Span, spans_between
from pangu_dialogue.data_pipeline.cleaning.scores import Scores, context_starts, fluency, overlap
from pangu_dialogue.data_pipeline.cleaning.survey import counted_turns, guarded_hashes, read_table, reply_ids
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.turn_arrays import TurnArrays, hash_lines, is_in
from pangu_dialogue.data_pipeline.cleaning.workspace import ALIVE, FATES, Fates, Role, Roles, Workspace
from pangu_dialogue.data_pipeline.conversation import Conversation

_GENERIC = FATES.index("generic_reply")


def locator(workspace: Workspace, number: int, file_names: Sequence[str]) -> Callable[[int], str]:
    """From a prepared piece's row to its file and line."""
    files, lines = (workspace.read_array("prepared", number, key).tolist() for key in ("file_index", "line"))
    return lambda row: f"{file_names[files[row]]}:{lines[row]}"


def _condemned(
    workspace: Workspace, number: int, turns: TurnArrays, roles: Roles, fates: Fates, lines: Sequence[bytes]
) -> Iterator[tuple[str, NDArray[np.bool_]]]:
    """Each corpus-wide rule with the turns that it strikes."""
    rules = workspace.rules
    if rules.in_test.enabled:
        hashes, is_long = guarded_hashes(turns, rules.in_test.min_exchange_chars)
        is_learned_from = (roles > Role.HELD_OUT_TEST)[turns.piece]
        yield "in_test", is_learned_from & is_long & is_in(hashes, read_table(workspace, "test_exchanges"))
    if rules.advert.enabled:
        # A help desk rightly gives one long answer to many wordings of a question.
        is_chat = ~workspace.read_array("prepared", number, "has_assistant")[turns.piece]
        yield "advert", is_chat & turns.is_reply & is_in(reply_ids(turns), read_table(workspace, "adverts"))
    if rules.fluency.enabled:
        scores = fluency(turns, read_table(workspace, "ngrams"), counted_turns(turns, roles, fates))
        is_judged = (turns.last_turn > turns.first_turn)[turns.piece] & (turns.lengths >= rules.fluency.min_chars)
        yield "fluency", is_judged & (scores < rules.fluency.min_score)
    if rules.relevance.enabled:
        if rules.relevance.encoder:
            is_wanted = ((fates == ALIVE) & (roles != Role.GUARD))[turns.piece]
            scores = _encoder_relevance(rules.relevance.encoder, turns, lines, is_wanted)
        else:
            scores = overlap(turns, read_table(workspace, "ngrams"))
        yield "relevance", turns.is_reply & (scores < rules.relevance.threshold)
    if rules.generic_reply.enabled:
        frequent = turns.sum_by_turn(read_table(workspace, "is_frequent")[turns.ngram_slots(3)], turns.within_turn(3))
        is_generic = (frequent > 0) & (frequent >= rules.generic_reply.share * (turns.lengths - 2))
        yield "generic_reply", turns.is_reply & is_generic


def _encoder_relevance(name: str, turns: TurnArrays, lines: Sequence[bytes], is_wanted: NDArray[np.bool_]) -> Scores:
    from pangu_dialogue.data_pipeline.cleaning.encoder import encoder_named

    texts = [text for line in lines for text in texts_of(orjson.loads(line))]
    pairs = [(reply, start) for reply, start in context_starts(turns) if is_wanted[reply]]
    replies = [reply for reply, _ in pairs]
    scores = np.zeros(len(texts))
    contexts = [" ".join(texts[start:reply]) for reply, start in pairs]
    scores[replies] = encoder_named(name).similarities(contexts, [texts[reply] for reply in replies])
    return scores


def _turn_faults(codes: Sequence[int]) -> list[str | None]:
    """A generic reply goes only where it ends a dialogue. Midway, it holds a real conversation together."""
    faults: list[str | None] = [None] * len(codes)
    is_last = True
    for index in reversed(range(len(codes))):
        if codes[index] != ALIVE and (is_last or codes[index] != _GENERIC):
            faults[index] = FATES[codes[index]]
        is_last = faults[index] is not None
    return faults


def sift_shard(
    workspace: Workspace, number: int, roles: Roles, fates: Fates, file_names: Sequence[str]
) -> dict[str, Any]:
    if finished := workspace.read_summary("sifted", number):
        return finished
    skeletons = workspace.read_skeletons("prepared.skeletons", number)
    turns, tally, fates = TurnArrays(skeletons), Tally(), fates.copy()
    codes = np.zeros(len(turns.texts), dtype=np.uint8)
    lines, place_of = workspace.read_lines("prepared.jsonl", number), locator(workspace, number, file_names)
    may_be_cut = ((fates == ALIVE) & (roles != Role.GUARD))[turns.piece]
    for rule, condemned in _condemned(workspace, number, turns, roles, fates, lines):
        codes[condemned & may_be_cut & (codes == ALIVE)] = FATES.index(rule)

    for row in np.flatnonzero(fates != ALIVE).tolist():
        texts = texts_of(orjson.loads(lines[row]))
        tally.note_removal(FATES[fates[row]], place_of(row), texts, turns=len(texts))
    cut: dict[int, list[Span]] = {}
    for row in np.unique(turns.piece[codes != ALIVE]).tolist():
        faults = _turn_faults(codes[turns.first_turn[row] : turns.last_turn[row] + 1].tolist())
        if any(faults):
            dialogue = Conversation.from_turns(orjson.loads(lines[row])["turns"])
            spans = spans_between(faults)
            cut[row], reason = workspace.cleaner.settle(dialogue, faults, spans, place_of(row), tally, dialogue.turns)
            fates[row] = FATES.index(reason or "")

    # Each surviving stretch: its prepared piece, its first turn and its end. An end of 0 stands for the whole piece.
    rows = [(row, *span) for row in np.flatnonzero(fates == ALIVE).tolist() for span in cut.get(row, [(0, 0)])]
    kept = ["\t".join(skeletons[row].split("\t")[start:end]) if end else skeletons[row] for row, start, end in rows]
    _save(workspace, number, np.array(rows, dtype=np.int64).reshape(-1, 3), kept, roles, fates)
    return workspace.write_summary("sifted", number, {"tally": vars(tally), "pieces": len(rows)})


def texts_of(stored: dict[str, Any]) -> list[str]:
    return list(stored.get("turns") or [stored["text"]])


def _save(
    workspace: Workspace, number: int, rows: NDArray[np.int64], skeletons: list[str], roles: Roles, fates: Fates
) -> None:
    encoded = "\n".join([*skeletons, ""]).encode()
    workspace.write_lines("sifted.skeletons", number, [encoded])
    bands = band_keys(TurnArrays(skeletons)) if workspace.rules.near_duplicate.enabled else []
    workspace.write_arrays(
        "sifted",
        number,
        span=rows,
        role=roles[rows[:, 0]],
        prepared_fate=fates,
        offset=np.append(0, np.flatnonzero(np.frombuffer(encoded, dtype=np.uint8) == ord("\n")) + 1),
        key=hash_lines(skeletons),
        # Plain text has no context, so it stands for its own.
        context_key=hash_lines([line.rpartition("\t")[0] or line for line in skeletons]),
        **{f"band_{index}": keys for index, keys in enumerate(bands)},
    )
