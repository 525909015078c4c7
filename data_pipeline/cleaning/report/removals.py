"""Record what each pass removed, and list it for the user in dropped.jsonl and cut.jsonl."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import orjson

from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import DROP_REASONS, ShardDrops
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import Transform, report_masker
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Rejection
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PieceIndex, Pieces, StoredPiece, texts_of
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Workspace

DROPPED_FILE, CUT_FILE = "dropped.jsonl", "cut.jsonl"


class Removal(NamedTuple):
    """What one pass removed from one piece.

    `record` is the record's position in its shard, and `lost_turns` are indices into `texts`. `matched` is the piece
    that this one duplicates, if any. `cause` says why a bad record could not be parsed.
    """

    record: int
    file_index: int
    line: int
    id: str | None
    texts: list[str]
    rejections: Sequence[Rejection]
    lost_turns: Sequence[int]
    matched: StoredPiece | None = None
    cause: str | None = None

    @classmethod
    def at(
        cls,
        pieces: Pieces,
        row: int,
        rejections: Sequence[Rejection],
        lost_turns: Sequence[int],
        matched: StoredPiece | None = None,
    ) -> "Removal":
        stored = orjson.loads(pieces.lines[row])
        record, file_index, line = (int(pieces.columns[name][row]) for name in ("record", "file_index", "line"))
        return cls(record, file_index, line, stored.get("id"), texts_of(stored), rejections, lost_turns, matched)


def removals_of_dropped(pieces: Pieces, drops: ShardDrops, index: PieceIndex) -> dict[int, Removal]:
    """The removals, by row, of the pieces that the main process has dropped whole."""
    originals, removals = index.stored(drops.originals.values()), {}
    for row in drops.codes.nonzero()[0].tolist():
        count = int(pieces.columns["turn_count"][row])
        rejection = Rejection(DROP_REASONS[drops.codes[row]], 0, count)
        matched = originals[drops.originals[row]] if row in drops.originals else None
        removals[row] = Removal.at(pieces, row, [rejection], list(range(count)), matched)
    return removals


def save_removals(workspace: Workspace, stage: str, shard: int, removals: Iterable[Removal]) -> None:
    workspace.write_lines(f"{stage}.removals", shard, [orjson.dumps(list(removals), default=list)])


def load_removals(workspace: Workspace, stage: str, shard: int) -> list[Removal]:
    rows = orjson.loads(workspace.path(f"{stage}.removals", shard).read_bytes())
    return [
        Removal._make((*start, list(map(Rejection._make, rejections)), lost, matched and StoredPiece(*matched), cause))
        for *start, rejections, lost, matched, cause in rows
    ]


def report_removals(
    workspace: Workspace, shard: int, removals: Sequence[Removal], kept_records: set[int], counts: RuleCounts
) -> None:
    """Count a shard's removals and write its part of both files. `removals` must be in the order of the passes.

    If no piece of a record is kept, its drop reason is the rule that removed the last piece.
    """
    mask = report_masker(workspace.rules)
    dropped, cut = [], []
    for record, group in groupby(sorted(removals, key=attrgetter("record")), key=attrgetter("record")):
        of_record = list(group)
        file = workspace.file_names[of_record[0].file_index]
        for removal in of_record:
            for rule, start, end in removal.rejections if removal.texts else ():
                shown = removal.texts[max(0, start - 1) : end]
                counts.add_removal(rule, f"{file}:{removal.line}", shown, turns=end - start)
        if record in kept_records:
            cut += [_entry(removal, file, mask) | {"cut": removal.lost_turns} for removal in of_record]
            keys = (f"{removal.file_index} cut {removal.rejections[0].rule}" for removal in of_record)
            counts.by_file.update(dict.fromkeys(keys, 1))
        else:
            last = of_record[-1]._replace(texts=of_record[0].texts)
            dropped.append(_entry(last, file, mask))
            counts.dropped[last.rejections[0].rule] += 1
            counts.by_file[f"{last.file_index} dropped {last.rejections[0].rule}"] += 1
    for name, entries in ((DROPPED_FILE, dropped), (CUT_FILE, cut)):
        workspace.write_lines(name, shard, (orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE) for entry in entries))


def _entry(removal: Removal, file: str, mask: Transform) -> dict[str, Any]:
    def describe(file: str, line: int, record_id: str | None, texts: list[str]) -> dict[str, Any]:
        return {"file": file, "line": line, "id": record_id and mask(record_id), "turns": list(map(mask, texts))}

    other = removal.matched
    return {
        "rule": removal.rejections[0].rule,
        **describe(file, removal.line, removal.id, removal.texts),
        "matched": other and describe(other.file, other.line, other.stored.get("id"), texts_of(other.stored)),
        **({"cause": mask(removal.cause)} if removal.cause else {}),
    }
