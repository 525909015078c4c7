"""Pass 4: write what survived, and settle each record as kept or dropped."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.dedup.exact import ShardFates
from pangu_dialogue.data_pipeline.cleaning.holdout import cut_recurring
from pangu_dialogue.data_pipeline.cleaning.report.removals import load_removals, settle_removals, whole_removals
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PREPARED, SIFTED, TURN_COLUMNS, PieceIndex, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import ALIVE, Role, Roles, Workspace
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, to_line
from pangu_dialogue.data_pipeline.stats import CorpusStats

_ROLES_OF_SPLIT = {
    TRAIN: (Role.TRAIN, Role.TRAIN_ONLY),
    VALID: (Role.VALID, Role.HELD_OUT_VALID),
    TEST: (Role.TEST, Role.HELD_OUT_TEST),
}


def write_shard(
    workspace: Workspace, number: int, roles: Roles, fates: ShardFates, index: PieceIndex, out: Path
) -> dict[str, Any]:
    pieces = Pieces.load(workspace, SIFTED, number, only=("record", "file_index", "line", "turn_count", *TURN_COLUMNS))
    removals = [*load_removals(workspace, PREPARED, number), *load_removals(workspace, SIFTED, number)]
    removals += whole_removals(pieces, fates, index).values()
    for row, left, removal in cut_recurring(workspace, pieces, roles):
        pieces.lines[row] = b"".join(map(to_line, left))
        removals.append(removal)

    is_kept = (fates.codes == ALIVE) & (roles != Role.GUARD)
    kept_records = set(pieces.columns["record"][is_kept].tolist())
    tally, stats, written = Tally(kept=len(kept_records)), CorpusStats(), {}
    settle_removals(workspace, number, removals, kept_records, tally)
    for split, own_roles in _ROLES_OF_SPLIT.items():
        content = b"".join(compress(pieces.lines, (is_kept & np.isin(roles, own_roles)).tolist()))
        written[split] = content.count(b"\n")
        if content:
            (out / split).mkdir(exist_ok=True)
            (out / split / f"part-{number:05d}.jsonl").write_bytes(content)
            stats.add_stored(map(orjson.loads, content.splitlines()))
    return {"tally": vars(tally), "written": written, "stats": stats}
