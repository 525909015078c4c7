"""Pass 1: parse each record and apply the rules that need nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.counts import Tally
from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Strike
from pangu_dialogue.data_pipeline.cleaning.report.removals import Removal, save_removals
from pangu_dialogue.data_pipeline.cleaning.rule_sets import RuleSet
from pangu_dialogue.data_pipeline.cleaning.shards.pieces import PREPARED, Pieces
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Role, Workspace
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.frames import Frame, size_in_chars
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, Record, content_hash, to_line

SHARD_RECORDS = 20_000
_SHARD_CHARS = 2_000_000
_ROLE_OF_SPLIT = {None: Role.TRAIN, TRAIN: Role.TRAIN, VALID: Role.VALID, TEST: Role.TEST}


class Assignment(NamedTuple):
    """A file to read. `relabel` renames its splits, and `role`, if set, is that of all its records."""

    file: CorpusFile
    rule_set: RuleSet
    relabel: dict[str | None, str]
    role: Role | None = None


class Segment(NamedTuple):
    """Consecutive records of the assignment with this index."""

    index_of_file: int
    assignment: Assignment
    frames: list[Frame]


def cut_shards(assignments: Sequence[Assignment]) -> Iterator[list[Segment]]:
    """Where shards end depends on the input alone, so the output is the same for any number of workers."""
    shard: list[Segment] = []
    records = chars = 0
    for index, assignment in enumerate(assignments):
        if shard and shard[-1].assignment.rule_set.name != assignment.rule_set.name:
            yield shard
            shard, records, chars = [], 0, 0
        frames: list[Frame] = []
        for frame in assignment.file.frames():
            frames.append(frame)
            records += 1
            chars += size_in_chars(frame[2])
            if records >= SHARD_RECORDS or chars >= _SHARD_CHARS:
                yield [*shard, Segment(index, assignment, frames)]
                shard, frames, records, chars = [], [], 0, 0
        if frames:
            shard.append(Segment(index, assignment, frames))
    if shard:
        yield shard


class _Parsed:
    """A shard's records, each with its role, its number, its file and its line, and what the readers left out."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self.rows: list[tuple[int, int, int, int]] = []
        self.removals: list[Removal] = []

    def add(self, segment: Segment) -> dict[str, Any]:
        """Returns how much was read, and the line and the fault of each bad record."""
        (file, _, relabel, own_role), index = segment.assignment, segment.index_of_file
        roles = {split: _ROLE_OF_SPLIT[relabel.get(split, split)] for split in _ROLE_OF_SPLIT}
        read, bad = 0, []
        for line, split, raw in segment.frames:
            role = roles[split or file.source.split] if own_role is None else own_role
            try:
                records = file.parse(raw)
            except SkippedRecord as reason:
                read += 1
                self._leave_out(str(reason), role, index, line, reason.id)
                if reason.context and role <= Role.TEST:
                    self._keep(reason.context, Role.GUARD, index, line)
            except BadRecord as fault:
                read += 1
                self._leave_out("bad_record", role, index, line, cause=str(fault))
                bad.append((line, str(fault)))
            else:
                read += len(records)
                for record in records:
                    self._keep(record, role, index, line)
        return {"file": index, "frames": len(segment.frames), "read": 0 if own_role is Role.GUARD else read, "bad": bad}

    def _keep(self, record: Record, role: Role, file_index: int, line: int) -> None:
        if role is Role.TRAIN_ONLY or (record.train_only and role is Role.TRAIN):
            record.train_only, role = True, Role.TRAIN_ONLY
        self.rows.append((role, len(self.rows) + len(self.removals), file_index, line))
        self.records.append(record)

    def _leave_out(
        self, rule: str, role: Role, file_index: int, line: int, own_id: str | None = None, cause: str | None = None
    ) -> None:
        if role is not Role.GUARD:
            number = len(self.rows) + len(self.removals)
            self.removals.append(Removal(number, file_index, line, own_id, [], [Strike(rule, 0, 0)], [], None, cause))


def prepare_shard(workspace: Workspace, number: int, segments: Sequence[Segment], holds_out: bool) -> dict[str, Any]:
    if finished := workspace.read_summary(PREPARED, number):
        return finished
    parsed, cleaner, tally, uncounted = _Parsed(), workspace.cleaner, Tally(), Tally()
    files = [parsed.add(segment) for segment in segments]
    tally.read = sum(file["read"] for file in files)
    roles, numbers, file_indices, lines = np.array(parsed.rows, dtype=np.uint32).reshape(-1, 4).T
    published_files = [segment.index_of_file for segment in segments if segment.assignment.file.is_published]
    # A published test split is written as it is. Its tidied copy only serves to find its like.
    is_published = (roles == Role.TEST) & np.isin(file_indices, published_files)
    is_exempt = (is_published | (roles == Role.GUARD)).tolist()

    def locate(row: int) -> tuple[str, Tally]:
        _, _, file_index, line = parsed.rows[row]
        return f"{workspace.file_names[file_index]}:{line}", uncounted if is_exempt[row] else tally

    batch = cleaner.tidy_all(parsed.records, locate)
    replacements: dict[int, Sequence[Record]] = {}
    for row, filters in sorted(cleaner.suspects(batch).items()):
        if is_exempt[row]:
            continue
        record, (role, *origin) = batch.records[row], parsed.rows[row]
        left, strikes, lost = (
            cleaner.judge_test(record) if role == Role.TEST else cleaner.judge(record, filters, *locate(row))
        )
        if strikes:
            original = parsed.records[row]
            parsed.removals.append(Removal._make((*origin, original.id, original.texts, strikes, lost, None, None)))
        if strikes or len(left) > 1:
            replacements[row] = left

    hashes = np.fromiter(map(content_hash, parsed.records), np.uint64) if holds_out else np.zeros(len(roles), np.uint8)
    places = {"record": numbers, "file_index": file_indices, "line": lines, "record_hash": hashes}
    pieces = Pieces.of(batch, {"role": roles.astype(np.uint8), "has_copy": np.zeros(len(roles), dtype=bool), **places})
    for row in np.flatnonzero(is_published).tolist():
        pieces.lines[row] = to_line(parsed.records[row])
    pieces = pieces.replacing(replacements)
    pieces.save(workspace, PREPARED, number)
    save_removals(workspace, PREPARED, number, parsed.removals)
    summary = {"tally": vars(tally), "pieces": len(pieces.lines), "files": files, "published": int(is_published.sum())}
    return workspace.write_summary(PREPARED, number, summary)
