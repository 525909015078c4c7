"""Pass 1: parse each record and apply the rules that need nothing else."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from pangu_dialogue.data_pipeline.cleaning.record_cleaner import Piece
from pangu_dialogue.data_pipeline.cleaning.tally import Tally
from pangu_dialogue.data_pipeline.cleaning.workspace import Role, Workspace
from pangu_dialogue.data_pipeline.reading.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.reading.frames import Frame
from pangu_dialogue.data_pipeline.reading.layouts import BadRecord, Unwanted
from pangu_dialogue.data_pipeline.records import TEST, VALID, content_hash, to_line

SHARD_RECORDS = 20_000
_SHARD_CHARS = 4_000_000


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
        # For each piece: its role, its record's number in the shard, that record's file, line and hash.
        self.rows: list[tuple[int, int, int, int]] = []
        self.record_hashes: list[int] = []

    def add(self, piece: Piece, row: tuple[int, int, int, int], record_hash: int) -> None:
        self.lines.append(to_line(piece.record))
        self.skeletons.append("\t".join(piece.skeletons))
        self.rows.append(row)
        self.record_hashes.append(record_hash)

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


def _prepare(segment: Segment, workspace: Workspace, shard: _Shard, tally: Tally) -> list[tuple[int, str]]:
    """Add the segment's records to the shard. Returns the line and the fault of each bad one."""
    file, relabel, is_excluded = segment.assignment
    cleaner, uncounted, bad = workspace.cleaner, Tally(), []
    if is_excluded:
        tally = uncounted
    name = str(file.source).encode(errors="replace").decode()
    for line, split, text in segment.frames:
        try:
            records = file.parse(text)
        except (BadRecord, Unwanted) as error:
            tally.read += 1
            tally.dropped[str(error) if isinstance(error, Unwanted) else "bad_record"] += 1
            if isinstance(error, BadRecord):
                bad.append((line, str(error)))
            continue
        split = split or file.source.split
        split = relabel.get(split, split)
        place = f"{name}:{line}"
        for record in records:
            tally.read += 1
            if is_excluded or split == TEST:
                role, pieces = Role.GUARD, [cleaner.tidy(record, place, uncounted)]
                if not is_excluded:
                    shard.published_test.append(to_line(record))
            else:
                role, pieces = Role.VALID if split == VALID else Role.TRAIN, cleaner.clean(record, place, tally)
            row = (role, len(shard.rows), segment.index_of_file, line)
            for piece in pieces:
                shard.add(piece, row, content_hash(record))
    return bad
