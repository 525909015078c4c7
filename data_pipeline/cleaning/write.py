"""Pass 4: write what survived, and settle each record as kept or dropped."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from pangu_dialogue.data_pipeline.cleaning.sift import locator, texts_of
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.workspace import ALIVE, FATES, Fates, Role, Workspace
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.reading.common_layouts import parse_turns
from pangu_dialogue.data_pipeline.records import SPLITS, TEST, TRAIN, VALID, to_line
from pangu_dialogue.data_pipeline.stats import CorpusStats

_SPLIT_OF_ROLE = {Role.HELD_OUT_TEST: TEST, Role.VALID: VALID, Role.TRAIN: TRAIN}


def _cut(line: bytes, start: int, end: int) -> bytes:
    (record,) = parse_turns(orjson.loads(line))
    return to_line(record.piece(start, end) if isinstance(record, Conversation) else record)


def write_shard(
    workspace: Workspace, number: int, fates: Fates, file_names: Sequence[str], out: Path
) -> dict[str, Any]:
    prepared, place_of = workspace.read_lines("prepared.jsonl", number), locator(workspace, number, file_names)
    spans, roles, earlier_fates = (
        workspace.read_array("sifted", number, key).tolist() for key in ("span", "role", "prepared_fate")
    )
    records = workspace.read_array("prepared", number, "record").tolist()
    lines: dict[str, list[bytes]] = {split: [] for split in SPLITS}
    lines[TEST] = workspace.read_lines("published_test.jsonl", number)
    tally = Tally(kept=len(lines[TEST]))

    # A record is kept if any piece of it is. Otherwise it counts under the rule that took its last piece.
    record_fates = {record: fate for record, fate in zip(records, earlier_fates, strict=True) if fate != ALIVE}
    kept_records = set()
    for (row, start, end), role, fate in zip(spans, roles, fates.tolist(), strict=True):
        if role == Role.GUARD:
            continue
        line = _cut(prepared[row], start, end) if end else prepared[row]
        if fate == ALIVE:
            lines[_SPLIT_OF_ROLE[role]].append(line)
            kept_records.add(records[row])
        else:
            texts = texts_of(orjson.loads(line))
            tally.note_removal(FATES[fate], place_of(row), texts, turns=len(texts))
            record_fates[records[row]] = fate
    tally.kept += len(kept_records)
    tally.dropped.update(FATES[fate] for record, fate in record_fates.items() if record not in kept_records)

    stats = CorpusStats()
    for split, written in lines.items():
        if written:
            (out / split).mkdir(exist_ok=True)
            (out / split / f"part-{number:05d}.jsonl").write_bytes(b"".join(written))
            stats.add_stored(map(orjson.loads, written))
    return {"tally": vars(tally), "written": {split: len(written) for split, written in lines.items()}, "stats": stats}
