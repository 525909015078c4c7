"""Pass 1: parse each record, and apply the normalizers and the record filters to it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.config import InputFile
from pangu_dialogue.data_pipeline.cleaning.counts import SUMMARY_KEY, RuleCounts
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Rejection, cleaner_for
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal, save_removals
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import HAS_DUPLICATE, PREPARED, USAGE, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Usage, Workspace
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.frames import Frame, size_in_chars
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, Record, content_hash, to_line

SHARD_RECORDS = 20_000
_SHARD_CHARS = 2_000_000
_USAGE_OF_SPLIT = {None: Usage.TRAIN, TRAIN: Usage.TRAIN, VALID: Usage.VALID, TEST: Usage.TEST}


class Segment(NamedTuple):
    """Consecutive records of one file, not yet parsed. A shard consists of one or more segments."""

    file_index: int
    input_file: InputFile
    frames: list[Frame]


def split_into_shards(files: Sequence[InputFile]) -> Iterator[list[Segment]]:
    """Shard boundaries depend only on the input, so the output is the same for any number of workers."""
    shard: list[Segment] = []
    records = chars = 0
    for index, input_file in enumerate(files):
        if shard and shard[-1].input_file.rule_set.name != input_file.rule_set.name:
            yield shard
            shard, records, chars = [], 0, 0
        frames: list[Frame] = []
        for frame in input_file.file.frames():
            frames.append(frame)
            records += 1
            chars += size_in_chars(frame[2])
            if records >= SHARD_RECORDS or chars >= _SHARD_CHARS:
                yield [*shard, Segment(index, input_file, frames)]
                shard, frames, records, chars = [], [], 0, 0
        if frames:
            shard.append(Segment(index, input_file, frames))
    if shard:
        yield shard


class _Parsed:
    """A shard's parsed records, and a removal for each record that the reader skipped or could not parse."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        # For each record: its usage, its position in the shard, its file's index and its line.
        self.rows: list[tuple[int, int, int, int]] = []
        self.removals: list[Removal] = []

    def add(self, segment: Segment) -> dict[str, Any]:
        """Parse a segment. Returns how many records were read, and the line and cause of each bad one."""
        (file, _, relabel, file_usage), index = segment.input_file, segment.file_index
        usages = {split: _USAGE_OF_SPLIT[relabel.get(split, split)] for split in _USAGE_OF_SPLIT}
        read, bad = 0, []
        for line, split, raw in segment.frames:
            usage = usages[split or file.source.split] if file_usage is None else file_usage
            try:
                records = file.parse(raw)
            except SkippedRecord as reason:
                read += 1
                self._drop(str(reason), usage, index, line, reason.id)
                if reason.context and usage <= Usage.TEST:
                    self._keep(reason.context, Usage.EXCLUDED, index, line)
            except BadRecord as fault:
                read += 1
                self._drop("bad_record", usage, index, line, cause=str(fault))
                bad.append((line, str(fault)))
            else:
                read += len(records)
                for record in records:
                    self._keep(record, usage, index, line)
        counted = 0 if file_usage is Usage.EXCLUDED else read
        return {"file": index, "frames": len(segment.frames), "read": counted, "bad": bad}

    def _keep(self, record: Record, usage: Usage, file_index: int, line: int) -> None:
        if usage is Usage.TRAIN_ONLY or (record.train_only and usage is Usage.TRAIN):
            record.train_only, usage = True, Usage.TRAIN_ONLY
        self.rows.append((usage, len(self.rows) + len(self.removals), file_index, line))
        self.records.append(record)

    def _drop(
        self, rule: str, usage: Usage, file_index: int, line: int, id: str | None = None, cause: str | None = None
    ) -> None:
        if usage is not Usage.EXCLUDED:
            position = len(self.rows) + len(self.removals)
            self.removals.append(Removal(position, file_index, line, id, [], [Rejection(rule, 0, 0)], [], cause=cause))


def prepare_shard(workspace: Workspace, shard: int, segments: Sequence[Segment], hash_records: bool) -> dict[str, Any]:
    if finished := workspace.read_summary(PREPARED, shard):
        return finished
    parsed = _Parsed()
    files = [parsed.add(segment) for segment in segments]
    counts, uncounted = RuleCounts(read=sum(file["read"] for file in files)), RuleCounts()
    usages, positions, file_indices, lines = np.array(parsed.rows, dtype=np.uint32).reshape(-1, 4).T
    published_files = [segment.file_index for segment in segments if segment.input_file.file.is_published]
    # The test split of a published corpus is written unchanged. It is normalized only to find its leaks in training.
    is_published = (usages == Usage.TEST) & np.isin(file_indices, published_files)
    is_exempt = (is_published | (usages == Usage.EXCLUDED)).tolist()

    def locate(row: int) -> tuple[str, RuleCounts]:
        _, _, file_index, line = parsed.rows[row]
        return f"{workspace.file_names[file_index]}:{line}", uncounted if is_exempt[row] else counts

    cleaner = cleaner_for(workspace.rules, workspace.fingerprint)
    batch = cleaner.normalize(parsed.records, locate)
    replacements: dict[int, Sequence[Record]] = {}
    for row, filters in sorted(cleaner.prefilter(batch).items()):
        if is_exempt[row]:
            continue
        usage, position, file_index, line = parsed.rows[row]
        if usage == Usage.TEST:
            remaining, rejections, lost_turns = cleaner.filter_test_record(batch.records[row])
        else:
            remaining, rejections, lost_turns = cleaner.filter(batch.records[row], filters, *locate(row))
        if rejections:
            record = parsed.records[row]  # The reports show it as it was before normalization.
            parsed.removals.append(Removal(position, file_index, line, record.id, record.texts, rejections, lost_turns))
        if rejections or len(remaining) > 1:
            replacements[row] = remaining

    zeros = np.zeros(len(usages), dtype=np.uint8)
    record_columns = {
        USAGE: usages.astype(np.uint8),
        HAS_DUPLICATE: zeros.astype(bool),
        "record": positions,
        "file_index": file_indices,
        "line": lines,
        "record_hash": np.fromiter(map(content_hash, parsed.records), np.uint64) if hash_records else zeros,
    }
    pieces = Pieces.of(batch, record_columns)
    for row in np.flatnonzero(is_published).tolist():
        pieces.lines[row] = to_line(parsed.records[row])
    pieces = pieces.replacing(replacements)
    pieces.save(workspace, PREPARED, shard)
    save_removals(workspace, PREPARED, shard, parsed.removals)
    summary = {"pieces": len(pieces.lines), "files": files, "published": int(is_published.sum())}
    return workspace.write_summary(PREPARED, shard, {SUMMARY_KEY: vars(counts), **summary})
