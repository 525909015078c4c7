"""How a shard is stored between passes: as pieces, each a whole record or a part of one, with their hashes.

A piece's *row* is its position in its shard. Its *number* is its position in the whole corpus.
"""

import io
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, concatenated_ranges
from pangu_dialogue.data_pipeline.cleaning.arrays.hashing import Hashes, Indices, hash_pairs, mix
from pangu_dialogue.data_pipeline.cleaning.arrays.turns import TurnArrays
from pangu_dialogue.data_pipeline.cleaning.shards.workspace import Workspace
from pangu_dialogue.data_pipeline.cleaning.speakers import Speakers
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.layouts.common import parse_turns
from pangu_dialogue.data_pipeline.records import Record, fact_to_json, to_line

Columns = dict[str, NDArray[Any]]
# The stages of a shard, after passes 1, 2 and 3. They are part of its file names.
PREPARED, COUNTED, FILTERED = "prepared", "counted", "filtered"
# Column names: a piece's `Usage`, and whether a duplicate of it was dropped.
USAGE, HAS_DUPLICATE = "role", "has_copy"
# The columns that a piece inherits from its record. `record` is the record's position in the shard.
RECORD_COLUMNS = (USAGE, "record", "file_index", "line", "record_hash", HAS_DUPLICATE)
TURN_COLUMNS = ("turn_hash", "turn_length", "is_reply", "is_new_speaker")


class Exchanges(NamedTuple):
    """An exchange is a reply and the turn before it. `turn` is the reply's index among all turns of the shard."""

    piece: Indices
    turn: Indices
    hashes: Hashes
    lengths: Indices

    @classmethod
    def of(cls, columns: Columns) -> "Exchanges":
        turn, hashes, lengths = np.flatnonzero(columns["is_reply"]), columns["turn_hash"], columns["turn_length"]
        piece = np.repeat(np.arange(len(columns["turn_count"])), columns["turn_count"])[turn]
        return cls(piece, turn, hash_pairs(hashes[turn - 1], hashes[turn]), lengths[turn - 1] + lengths[turn])


@dataclass
class Pieces:
    """The pieces of one shard. `lines` holds them as they will be written to the clean corpus.

    A column has one value per piece, or one per turn if it is in `TURN_COLUMNS`. Four columns are hashes of a piece:

        text_key     its turns
        context_key  its turns except the last
        setting      its speakers, system prompt and facts
        key          `text_key` and `setting` together; pieces with the same `key` are exact duplicates
    """

    lines: list[bytes]
    match_keys: list[bytes]
    columns: Columns

    @classmethod
    def of(cls, batch: Batch, record_columns: Columns) -> "Pieces":
        keys = batch.dedup_keys().encode().split(b"\n")[:-1]
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, keys), np.uint64, len(keys))
        positional = mix(hashes, np.arange(len(hashes)) - np.repeat(batch.first_turns, batch.turn_counts))
        text_key = np.add.reduceat(positional, batch.first_turns)
        setting = np.zeros(len(batch.records), dtype=np.uint64)
        has_assistant = np.zeros(len(batch.records), dtype=bool)
        for index, record in batch.annotated.items():
            if isinstance(record, Conversation):
                setting[index] = _setting_hash(record, batch.speakers[index])
                has_assistant[index] = not record.equal_speakers
        # Plain text has a single turn. That turn stays in `context_key`, or all documents would share one context.
        last = np.where(batch.turn_counts > 1, positional[batch.first_turns + batch.turn_counts - 1], np.uint64(0))
        columns: Columns = {
            **record_columns,
            "has_assistant": has_assistant,
            "turn_count": batch.turn_counts.astype(np.int32),
            "setting": setting,
            "text_key": text_key,
            "key": mix(text_key, setting),
            "context_key": text_key - last,
            "turn_hash": hashes,
            "turn_length": batch.count_by_turn(batch.in_match_key).astype(np.int32),
            "is_reply": batch.is_reply,
            "is_new_speaker": batch.is_new_speaker,
        }
        # orjson gives each result a buffer of several kilobytes, so each is copied out and freed at once.
        lines = io.BytesIO()
        lines.writelines(map(to_line, batch.records))
        lines.seek(0)
        return cls(lines.readlines(), batch.match_key_lines.encode().splitlines(keepends=True), columns)

    @classmethod
    def load(cls, workspace: Workspace, stage: str, shard: int, only: Sequence[str] = ()) -> "Pieces":
        """With `only`, load just those columns, and no match keys."""
        match_keys = [] if only else workspace.read_lines(f"{stage}.match_keys", shard)
        return cls(workspace.read_lines(f"{stage}.jsonl", shard), match_keys, workspace.read_arrays(stage, shard, only))

    def save(self, workspace: Workspace, stage: str, shard: int) -> None:
        workspace.write_lines(f"{stage}.jsonl", shard, self.lines)
        workspace.write_lines(f"{stage}.match_keys", shard, self.match_keys)
        workspace.write_arrays(stage, shard, **self.columns)
        sizes = [np.fromiter(map(len, lines), np.int64, len(lines)) for lines in (self.lines, self.match_keys)]
        index = [
            *(column for size in sizes for column in (size, size.cumsum() - size)),
            *(self.columns[name] for name in _INDEXED_COLUMNS),
        ]
        workspace.write_lines(
            f"{stage}.index", shard, [np.stack(index, axis=1, dtype=np.int64, casting="unsafe").tobytes()]
        )

    @property
    def first_turns(self) -> Indices:
        return np.asarray(np.cumsum(self.columns["turn_count"], dtype=np.int64) - self.columns["turn_count"])

    def dialogue(self, row: int) -> Conversation:
        """Parse a piece again in order to cut it. It must be a dialogue; plain text is never cut."""
        (record,) = parse_turns(orjson.loads(self.lines[row]))
        return cast(Conversation, record)

    def take(self, rows: Indices) -> "Pieces":
        turns = concatenated_ranges(self.first_turns[rows], self.columns["turn_count"][rows])
        columns = {name: column[turns if name in TURN_COLUMNS else rows] for name, column in self.columns.items()}
        lines, match_keys = (list(map(items.__getitem__, rows.tolist())) for items in (self.lines, self.match_keys))
        return Pieces(lines, match_keys, columns)

    def replacing(self, replacements: dict[int, Sequence[Record]]) -> "Pieces":
        """Replace each given row by the given records, keeping the order. An empty list removes the row."""
        is_kept = np.ones(len(self.lines), dtype=bool)
        is_kept[list(replacements)] = False
        rows = np.array([row for row, records in replacements.items() for _ in records], dtype=np.int64)
        batch = Batch([record for records in replacements.values() for record in records])
        new = Pieces.of(batch, {name: self.columns[name][rows] for name in RECORD_COLUMNS})
        columns = {name: np.concatenate([column, new.columns[name]]) for name, column in self.columns.items()}
        order = np.argsort(np.append(np.arange(len(is_kept)), rows), kind="stable")
        order = order[np.append(is_kept, np.ones(len(rows), dtype=bool))[order]]
        return Pieces(self.lines + new.lines, self.match_keys + new.match_keys, columns).take(order)


def load_turns(workspace: Workspace, stage: str, shard: int) -> TurnArrays:
    match_keys = workspace.path(f"{stage}.match_keys", shard).read_bytes().decode()
    return TurnArrays(match_keys, workspace.read_array(stage, shard, "is_reply"))


def _setting_hash(dialogue: Conversation, speakers: Speakers) -> int:
    """Hash the speakers, system prompt and facts. It is 0 for two alternating speakers with no prompt or facts."""
    is_plain = all(speakers.is_new) and all(speakers.is_reply[1:])
    if is_plain and not dialogue.system and not dialogue.knowledge:
        return 0
    setting = [
        None if is_plain else [*speakers],
        dialogue.system,
        [*map(fact_to_json, dialogue.knowledge or ())],
    ]
    return xxhash.xxh3_64_intdigest(orjson.dumps(setting))


class _Entry(NamedTuple):
    """A piece's entry in its shard's index file."""

    line_size: int
    line_offset: int
    match_key_size: int
    match_key_offset: int
    file_index: int
    line: int
    setting: int


_INDEXED_COLUMNS = _Entry._fields[4:]
_ENTRY_BYTES = 8 * len(_Entry._fields)


class StoredPiece(NamedTuple):
    file: str
    line: int
    setting: int
    stored: dict[str, Any]


@dataclass(frozen=True)
class PieceIndex:
    """Reads pieces by number without loading whole shards. `starts` has the number of each shard's first piece."""

    workspace: Workspace
    stage: str
    starts: Indices

    def match_keys(self, pieces: Iterable[int]) -> dict[int, str]:
        return {
            piece: os.pread(file, entry.match_key_size - 1, entry.match_key_offset).decode()
            for piece, entry, file in self._entries(pieces, "match_keys")
        }

    def stored(self, pieces: Iterable[int]) -> dict[int, StoredPiece]:
        return {
            piece: StoredPiece(
                self.workspace.file_names[entry.file_index],
                entry.line,
                entry.setting,
                orjson.loads(os.pread(file, entry.line_size, entry.line_offset)),
            )
            for piece, entry, file in self._entries(pieces, "jsonl")
        }

    def _entries(self, pieces: Iterable[int], kind: str) -> Iterator[tuple[int, _Entry, int]]:
        wanted = np.unique(np.fromiter(pieces, dtype=np.int64))
        shards = np.searchsorted(self.starts, wanted, side="right") - 1
        locations = zip(shards.tolist(), wanted.tolist(), (wanted - self.starts[shards]).tolist(), strict=True)
        for shard, group in groupby(locations, key=lambda location: location[0]):
            paths = [self.workspace.path(f"{self.stage}.{name}", shard) for name in ("index", kind)]
            with paths[0].open("rb", buffering=0) as index, paths[1].open("rb", buffering=0) as file:
                for _, piece, row in group:
                    entry = memoryview(os.pread(index.fileno(), _ENTRY_BYTES, row * _ENTRY_BYTES)).cast("q")
                    yield piece, _Entry._make(entry), file.fileno()


def texts_of(stored: dict[str, Any]) -> list[str]:
    return list(stored.get("turns") or [stored["text"]])
