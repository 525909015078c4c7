"""A file together with everything that was detected about it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from pangu_dialogue.data_pipeline.conversation import Conversation, new_message
from pangu_dialogue.data_pipeline.readers.containers.lines import (
    Frame,
    Framer,
    keyed_frames,
    line_frames,
    paired_frames,
)
from pangu_dialogue.data_pipeline.readers.containers.text import detect_encoding, open_text
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout, Unwanted
from pangu_dialogue.data_pipeline.readers.sources import Source
from pangu_dialogue.data_pipeline.readers.spacing import Spacing, undo_spacing
from pangu_dialogue.data_pipeline.readers.split_names import split_in_name
from pangu_dialogue.data_pipeline.records import Record

_DIALOGUE_ID = re.compile(r'"dialog_id"\s*:\s*"([^"]*)"')


class Container(Protocol):
    """Where a file's records lie."""

    @property
    def names_splits(self) -> bool: ...

    @property
    def companions(self) -> Sequence[Source]:
        """Other files that are read as part of this one."""

    def frames(self, source: Source) -> Iterator[Frame]: ...


@dataclass(frozen=True)
class TextContainer:
    encoding: str
    framer: Framer
    companions: Sequence[Source] = ()

    @property
    def names_splits(self) -> bool:
        return self.framer is keyed_frames

    def frames(self, source: Source) -> Iterator[Frame]:
        with open_text(source, self.encoding) as text:
            yield from self.framer(text, source)


@dataclass(frozen=True)
class PairedContainer:
    """STC: posts in one file and their replies in another."""

    encoding: str
    replies: Source
    reply_encoding: str
    names_splits: bool = False

    @property
    def companions(self) -> Sequence[Source]:
        return [self.replies]

    def frames(self, source: Source) -> Iterator[Frame]:
        with open_text(source, self.encoding) as posts, open_text(self.replies, self.reply_encoding) as replies:
            yield from paired_frames(posts, replies, source, self.replies)


@dataclass(frozen=True)
class ListedSplitsContainer:
    """NaturalConv: one file of dialogues, and beside it a list of ids for each split."""

    dialogues: Container
    companions: Sequence[Source]
    names_splits: bool = True

    def frames(self, source: Source) -> Iterator[Frame]:
        split_of: dict[str, str | None] = {}
        for id_list in self.companions:
            with open_text(id_list, detect_encoding(id_list)) as text:
                split = split_in_name(id_list.name, id_list)
                split_of |= {line.strip(): split for _, _, line in line_frames(text, id_list)}
        for line, _, record in self.dialogues.frames(source):
            match = _DIALOGUE_ID.search(record)
            yield line, split_of.get(match[1]) if match else None, record


@dataclass(frozen=True)
class CorpusFile:
    source: Source
    container: Container
    layout: Layout
    corpus: str
    spacing: Spacing = Spacing.NONE
    domain: str | None = None
    # Only where there is evidence of a published corpus, and of one from Weibo or Douban.
    is_published: bool = False
    is_social: bool = False

    def frames(self) -> Iterator[Frame]:
        return self.container.frames(self.source)

    def splits(self) -> set[str | None]:
        """The splits that the file holds. None stands for records that no name assigns to one."""
        if not self.container.names_splits:
            return {self.source.split}
        return {split or self.source.split for _, split, _ in self.frames()}

    def parse(self, text: str) -> Sequence[Record]:
        """The records of one frame, with their spacing undone. Raises BadRecord or Unwanted."""
        try:
            records = self.layout.read(text)
        except Unwanted as reason:
            if reason.true_part:
                _undo_spacing(reason.true_part, self.spacing)
            raise
        for record in records:
            record.source = record.source or self.corpus
            if self.domain and isinstance(record, Conversation):
                record.domain = self.domain
            if self.spacing is not Spacing.NONE:
                _undo_spacing(record, self.spacing)
        return records


def _undo_spacing(record: Record, spacing: Spacing) -> None:
    if not isinstance(record, Conversation):
        record.text = undo_spacing(record.text, spacing)
        return
    record.messages = [new_message((role, undo_spacing(turn, spacing), name)) for role, turn, name in record.messages]
    for fact in record.knowledge or ():
        fact.value = undo_spacing(fact.value, spacing)
        fact.subject = fact.subject and undo_spacing(fact.subject, spacing)
        fact.relation = fact.relation and undo_spacing(fact.relation, spacing)
