"""Pass 1: parse each record and apply the rules that need nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Piece, turns_for_triage
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.turn_arrays import hash_lines
from pangu_dialogue.data_pipeline.cleaning.workspace import Role, Workspace
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.reading.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.reading.frames import Frame
from pangu_dialogue.data_pipeline.reading.layouts import BadRecord, Unwanted
from pangu_dialogue.data_pipeline.records import TEST, TRAIN, VALID, Record, content_hash, to_line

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
        self.has_assistant.append(isinstance(piece, Conversation) and not piece.equal_speakers)

    def save(self, workspace: Workspace, number: int) -> None:
        roles, records, files, lines = np.array(self.rows, dtype=np.int64).reshape(-1, 4).T
        workspace.write_lines("prepared.jsonl", number, self.lines)
        workspace.write_lines("prepared.skeletons", number, ["\n".join([*self.skeletons, ""]).encode()])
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
            key=hash_lines(self.skeletons),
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

    def locate(index: int) -> tuple[str, Tally]:
        line, split, _ = parsed[index]
        return f"{file.source.label}:{line}", uncounted if _ROLE_OF_SPLIT[split] is Role.GUARD else tally

    tidied = cleaner.tidy_all([record for _, _, record in parsed], locate)
    known_sound = cleaner.triage.sound_skeletons(list(map(turns_for_triage, tidied)))
    for index, ((line, split, original), record, skeletons) in enumerate(zip(parsed, tidied, known_sound, strict=True)):
        role = _ROLE_OF_SPLIT[split]
        if split == TEST:
            shard.published_test.append(to_line(original))
        row, record_hash = (role, len(shard.rows), segment.index_of_file, line), content_hash(original)
        if skeletons is not None:
            shard.add(record, skeletons, row, record_hash)
            continue
        for piece in [Piece.of(record)] if role is Role.GUARD else cleaner.judge(record, original, *locate(index)):
            shard.add(piece.record, "\t".join(piece.skeletons), row, record_hash)
    return bad
