"""Pass 2: count over each shard, and merge the counts into the corpus-wide tables that pass 3 uses."""

from collections.abc import Sequence
from typing import Any

import orjson

from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Indices
from pangu_dialogue.data_pipeline.cleaning.dedup.decontamination import collect_test_exchanges, save_test_exchanges
from pangu_dialogue.data_pipeline.cleaning.dedup.drops import KEPT, DropCodes
from pangu_dialogue.data_pipeline.cleaning.filters.corpus import CorpusFilter, ShardTurns, enabled_corpus_filters
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import (
    COUNTED,
    PREPARED,
    TURN_COLUMNS,
    USAGE,
    Columns,
    load_turns,
    texts_of,
)
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Workspace


def load_shard_turns(workspace: Workspace, shard: int, columns: Columns, drop_codes: DropCodes) -> ShardTurns:
    def read_texts() -> list[str]:
        lines = workspace.read_lines(f"{PREPARED}.jsonl", shard)
        return [text for line in lines for text in texts_of(orjson.loads(line))]

    turns = load_turns(workspace, PREPARED, shard)
    is_counted = (drop_codes == KEPT) & (columns[USAGE] > Usage.TEST)
    return ShardTurns(turns, is_counted[turns.piece], ~columns["has_assistant"][turns.piece], read_texts)


def _filters_by_table(rules: Rules) -> dict[str, CorpusFilter]:
    return {rule.table_name: rule for rule in enabled_corpus_filters(rules) if rule.table_name}


def count_shard(workspace: Workspace, shard: int, drop_codes: DropCodes) -> dict[str, Any]:
    if finished := workspace.read_summary(COUNTED, shard):
        return finished
    rules, counts = workspace.rules, Columns()
    columns = workspace.read_arrays(PREPARED, shard, only=(USAGE, "has_assistant", "turn_count", *TURN_COLUMNS))
    if rules.in_test.enabled:
        counts |= collect_test_exchanges(columns, rules.in_test.min_exchange_chars)
    if filters := _filters_by_table(rules):
        turns = load_shard_turns(workspace, shard, columns, drop_codes)
        counts |= {table_name: rule.count(turns) for table_name, rule in filters.items()}
    workspace.write_arrays(COUNTED, shard, **counts)
    return workspace.write_summary(COUNTED, shard, {"pieces": len(drop_codes)})


def build_tables(workspace: Workspace, shard_rules: Sequence[Rules], starts: Indices) -> None:
    """A table covers only the shards in which its rule is on. A rule has the same settings in all of those."""
    if shards := [shard for shard, rules in enumerate(shard_rules) if rules.in_test.enabled]:
        save_test_exchanges(workspace, shards, starts)
    tables: dict[str, tuple[CorpusFilter, list[int]]] = {}
    for shard, rules in enumerate(shard_rules):
        for table_name, rule in _filters_by_table(rules).items():
            tables.setdefault(table_name, (rule, []))[1].append(shard)
    for table_name, (rule, shards) in tables.items():
        shard_counts = (workspace.read_array(COUNTED, shard, table_name) for shard in shards)
        workspace.write_table(table_name, rule.build_table(shard_counts))
