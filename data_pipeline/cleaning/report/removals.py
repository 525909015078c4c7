"""What the passes removed, and the two files in which a user can review it."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import orjson

from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import ShardFates
from pangu_dialogue.data_pipeline.cleaning.normalizers.text import Change, report_masker
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Strike
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PieceIndex, Pieces, StoredPiece, texts_of
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import FATES, Workspace

DROPPED_FILE, CUT_FILE = "dropped.jsonl", "cut.jsonl"


class Removal(NamedTuple):
    """What one pass took from one piece. `record` is the record's number in its shard, and `lost` indexes `texts`."""

    record: int
    file_index: int
    line: int
    id: str | None
    texts: list[str]
    strikes: Sequence[Strike]
    lost: Sequence[int]
    matched: StoredPiece | None = None
    cause: str | None = None

    @classmethod
    def at(cls, pieces: Pieces, row: int, strikes: Sequence[Strike], lost: Sequence[int]) -> "Removal":
        stored = orjson.loads(pieces.lines[row])
        record, file_index, line = (int(pieces.columns[name][row]) for name in ("record", "file_index", "line"))
        return cls(record, file_index, line, stored.get("id"), texts_of(stored), strikes, lost)


def whole_removals(pieces: Pieces, fates: ShardFates, index: PieceIndex) -> dict[int, Removal]:
    """By row, for the pieces that the main process has dropped."""
    stored, removals = index.stored(fates.leaders.values()), {}
    for row in fates.codes.nonzero()[0].tolist():
        count = int(pieces.columns["turn_count"][row])
        removal = Removal.at(pieces, row, [Strike(FATES[fates.codes[row]], 0, count)], list(range(count)))
        removals[row] = removal._replace(matched=stored[fates.leaders[row]]) if row in fates.leaders else removal
    return removals


def save_removals(workspace: Workspace, step: str, shard: int, removals: Iterable[Removal]) -> None:
    workspace.write_lines(f"{step}.removals", shard, [orjson.dumps(list(removals), default=list)])


def load_removals(workspace: Workspace, step: str, shard: int) -> list[Removal]:
    return [
        Removal._make((*start, list(map(Strike._make, strikes)), lost, matched and StoredPiece(*matched), cause))
        for *start, strikes, lost, matched, cause in orjson.loads(
            workspace.path(f"{step}.removals", shard).read_bytes()
        )
    ]


def settle_removals(
    workspace: Workspace, shard: int, removals: Sequence[Removal], kept_records: set[int], tally: Tally
) -> None:
    """Count the shard's removals, given in the order of the passes, and write its part of both files.

    A record of which nothing is kept counts under the rule that took its last piece.
    """
    mask = report_masker(workspace.rules)
    dropped, cut = [], []
    for record, group in groupby(sorted(removals, key=attrgetter("record")), key=attrgetter("record")):
        own = list(group)
        file = workspace.file_names[own[0].file_index]
        for removal in own:
            for rule, start, end in removal.strikes if removal.texts else ():
                shown = removal.texts[max(0, start - 1) : end]
                tally.note_removal(rule, f"{file}:{removal.line}", shown, turns=end - start)
        if record in kept_records:
            cut += [_entry(removal, file, mask) | {"cut": removal.lost} for removal in own]
            tally.by_file.update(dict.fromkeys((f"{each.file_index} cut {each.strikes[0].rule}" for each in own), 1))
        else:
            last = own[-1]._replace(texts=own[0].texts)
            dropped.append(_entry(last, file, mask))
            tally.dropped[last.strikes[0].rule] += 1
            tally.by_file[f"{last.file_index} dropped {last.strikes[0].rule}"] += 1
    for name, entries in ((DROPPED_FILE, dropped), (CUT_FILE, cut)):
        workspace.write_lines(name, shard, (orjson.dumps(each, option=orjson.OPT_APPEND_NEWLINE) for each in entries))


def _entry(removal: Removal, file: str, mask: Change) -> dict[str, Any]:
    def describe(file: str, line: int, own_id: str | None, texts: list[str]) -> dict[str, Any]:
        return {"file": file, "line": line, "id": own_id and mask(own_id), "turns": list(map(mask, texts))}

    other = removal.matched
    return {
        "rule": removal.strikes[0].rule,
        **describe(file, removal.line, removal.id, removal.texts),
        "matched": other and describe(other.file, other.line, other.stored.get("id"), texts_of(other.stored)),
        **({"cause": mask(removal.cause)} if removal.cause else {}),
    }
