"""Pass 4: write the kept pieces to the clean corpus, and count each record as kept or dropped."""

from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from pangu_dialogue.data_pipeline.cleaning.counts import SUMMARY_KEY, RuleCounts
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import KEPT, ShardDrops
from pangu_dialogue.data_pipeline.cleaning.holdout import cut_recurring
from pangu_dialogue.data_pipeline.cleaning.report.removals import load_removals, removals_of_dropped, report_removals
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import FILTERED, PREPARED, TURN_COLUMNS, PieceIndex, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Usages, Workspace
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, to_line
from pangu_dialogue.data_pipeline.stats import CorpusStats

_USAGES_OF_SPLIT = {
    TRAIN: (Usage.TRAIN, Usage.TRAIN_ONLY),
    VALID: (Usage.VALID, Usage.HELD_OUT_VALID),
    TEST: (Usage.TEST, Usage.HELD_OUT_TEST),
}


def write_shard(
    workspace: Workspace, shard: int, usages: Usages, drops: ShardDrops, index: PieceIndex, out: Path
) -> dict[str, Any]:
    pieces = Pieces.load(workspace, FILTERED, shard, only=("record", "file_index", "line", "turn_count", *TURN_COLUMNS))
    removals = [*load_removals(workspace, PREPARED, shard), *load_removals(workspace, FILTERED, shard)]
    removals += removals_of_dropped(pieces, drops, index).values()
    for row, remaining, removal in cut_recurring(workspace, pieces, usages):
        pieces.lines[row] = b"".join(map(to_line, remaining))
        removals.append(removal)

    is_kept = (drops.codes == KEPT) & (usages != Usage.EXCLUDED)
    kept_records = set(pieces.columns["record"][is_kept].tolist())
    counts, stats, written = RuleCounts(kept=len(kept_records)), CorpusStats(), {}
    report_removals(workspace, shard, removals, kept_records, counts)
    for split, split_usages in _USAGES_OF_SPLIT.items():
        content = b"".join(compress(pieces.lines, (is_kept & np.isin(usages, split_usages)).tolist()))
        written[split] = content.count(b"\n")
        if content:
            (out / split).mkdir(exist_ok=True)
            (out / split / f"part-{shard:05d}.jsonl").write_bytes(content)
            stats.add_stored(map(orjson.loads, content.splitlines()))
    return {SUMMARY_KEY: vars(counts), "written": written, "stats": stats}
