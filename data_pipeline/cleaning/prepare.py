"""Pass 1: parse each record and apply the rules that need nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.workspace import Role, Workspace
from pangu_dialogue.data_pipeline.reading.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.reading.frames import Frame
from pangu_dialogue.data_pipeline.reading.layouts import BadRecord, Unwanted
from pangu_dialogue.data_pipeline.records import ASSISTANT, TEST, TRAIN, VALID, Dialogue, Record, content_hash, to_line

SHARD_RECORDS = 20_000
_SHARD_CHARS = 2_000_000
_GUARD_ONLY = "guard only"
_ROLE_OF_SPLIT = {None: Role.TRAIN, TRAIN: Role.TRAIN, VALID: Role.VALID, TEST: Role.GUARD, _GUARD_ONLY: Role.GUARD}


class Assignment(NamedTuple):
    """A file to read. `relabel` renames its splits; an excluded file only guards."""

    file: CorpusFile
    relabel: dict[str | None, str]
    is_excluded: bool = False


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
        frames: list[Frame] = []
        for frame in assignment.file.frames():
            frames.append(frame)
            records += 1
            chars += len(frame[2])
            if records >= SHARD_RECORDS or chars >= _SHARD_CHARS:
                yield [*shard, Segment(index, assignment, frames)]
                shard, frames, records, chars = [], [], 0, 0
        if frames:
            shard.append(Segment(index, assignment, frames))
    if shard:
        yield shard


def key_of(skeletons: str) -> int:
    return xxhash.xxh3_64_intdigest(skeletons.encode())


class _Shard:
    def __init__(self) -> None:
        self.lines: list[bytes] = []
        self.skeletons: list[str] = []
        self.published_test: list[bytes] = []
        # For each piece: its role, and its record's number in the shard, file and line.
        self.rows: list[tuple[int, int, int, int]] = []
        self.record_hashes: list[int] = []
        self.has_assistant: list[bool] = []

    def add(self, piece: Record, skeletons: str, row: tuple[int, int, int, int], record_hash: int) -> None:
        self.lines.append(to_line(piece))
        self.skeletons.append(skeletons)
        self.rows.append(row)
        self.record_hashes.append(record_hash)
        self.has_assistant.append(isinstance(piece, Dialogue) and ASSISTANT in (piece.roles or ()))

    def save(self, workspace: Workspace, number: int) -> None:
        roles, records, files, lines = np.array(self.rows, dtype=np.int64).reshape(-1, 4).T
        workspace.write_lines("prepared.jsonl", number, self.lines)
        workspace.write_lines("prepared.skeletons", number, (f"{line}\n".encode() for line in self.skeletons))
        workspace.write_lines("published_test.jsonl", number, self.published_test)
        workspace.write_arrays(
            "prepared",
            number,
            role=roles.astype(np.uint8),
            record=records,
            file_index=files,
            line=lines,
            has_assistant=np.array(self.has_assistant, dtype=bool),
            record_hash=np.array(self.record_hashes, dtype=np.uint64),
            key=np.array([key_of(line) for line in self.skeletons], dtype=np.uint64),
        )


def prepare_shard(workspace: Workspace, number: int, segments: Sequence[Segment]) -> dict[str, Any]:
    if finished := workspace.read_summary("prepared", number):
        return finished
    shard, tally = _Shard(), Tally()
    files = [
        {
            "file": segment.index_of_file,
            "frames": len(segment.frames),
            "bad": _prepare(segment, workspace, shard, tally),
        }
        for segment in segments
    ]
    shard.save(workspace, number)
    return workspace.write_summary(
        "prepared", number, {"tally": vars(tally), "pieces": len(shard.rows), "files": files}
    )


def _parse(segment: Segment, tally: Tally) -> tuple[list[tuple[int, str | None, Record]], list[tuple[int, str]]]:
    """Each record with its line and split, and each bad record's line with its fault."""
    file, relabel, is_excluded = segment.assignment
    parsed, bad = [], []
    for line, split, text in segment.frames:
        split = split or file.source.split
        split = _GUARD_ONLY if is_excluded else relabel.get(split, split)
        try:
            for record in file.parse(text):
                parsed.append((line, split, record))
                tally.read += 1
        except Unwanted as reason:
            if reason.true_part and _ROLE_OF_SPLIT[split] is Role.GUARD:
                parsed.append((line, _GUARD_ONLY, reason.true_part))
            tally.dropped[str(reason)] += 1
            tally.read += 1
        except BadRecord as fault:
            tally.dropped["bad_record"] += 1
            tally.read += 1
            bad.append((line, str(fault)))
    return parsed, bad


def _prepare(segment: Segment, workspace: Workspace, shard: _Shard, tally: Tally) -> list[tuple[int, str]]:
    """Add the segment's records to the shard. Returns the line and the fault of each bad one."""
    file, _, is_excluded = segment.assignment
    cleaner, uncounted = workspace.cleaner, Tally()
    parsed, bad = _parse(segment, uncounted if is_excluded else tally)
    known_clean = cleaner.triage.clean_skeletons([_turns_if_alone(record) for _, _, record in parsed])
    for (line, split, record), skeletons in zip(parsed, known_clean, strict=True):
        role = _ROLE_OF_SPLIT[split]
        if split == TEST:
            shard.published_test.append(to_line(record))
        row, record_hash = (role, len(shard.rows), segment.index_of_file, line), content_hash(record)
        if skeletons is not None:
            shard.add(record, skeletons, row, record_hash)
            continue
        place = f"{file.source.label}:{line}"
        is_guard = role is Role.GUARD
        for piece in [cleaner.tidy(record, place, uncounted)] if is_guard else cleaner.clean(record, place, tally):
            shard.add(piece.record, "\t".join(piece.skeletons), row, record_hash)
    return bad


def _turns_if_alone(record: Record) -> list[str]:
    """Triage sees only turns, so a record with any other text gets a stand-in that never passes."""
    return record.turns if isinstance(record, Dialogue) and not (record.system or record.knowledge) else [""]
