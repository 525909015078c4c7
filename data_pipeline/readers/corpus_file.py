"""A corpus file, with the container, layout and spacing that were detected for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pangu_dialogue.data_pipeline.conversation import Conversation, new_message
from pangu_dialogue.data_pipeline.readers.bad_records import SkippedRecord
from pangu_dialogue.data_pipeline.readers.containers.base import Container
from pangu_dialogue.data_pipeline.readers.frames import Frame, RawRecord
from pangu_dialogue.data_pipeline.readers.layouts.base import Layout
from pangu_dialogue.data_pipeline.readers.sources import SourceFile
from pangu_dialogue.data_pipeline.readers.spacing import Spacing, undo_spacing
from pangu_dialogue.data_pipeline.records import Record


@dataclass(frozen=True)
class CorpusFile:
    """Call `frames` to cut the file into raw records, and `parse` on each of them."""

    source: SourceFile
    container: Container
    layout: Layout
    corpus: str  # The `source` of records that name none.
    spacing: Spacing = Spacing.NONE
    domain: str | None = None
    # Whether it is a published corpus, and whether its text is from Weibo or Douban. See detection/provenance.py.
    is_published: bool = False
    is_social: bool = False

    def frames(self) -> Iterator[Frame]:
        return self.container.frames(self.source)

    def splits(self) -> set[str | None]:
        """The splits that the file holds. It includes None if some records belong to no split."""
        if not self.container.names_splits:
            return {self.source.split}
        return {split or self.source.split for _, split, _ in self.frames()}

    def parse(self, raw: RawRecord) -> Sequence[Record]:
        """The records of one frame, with their spacing undone. Raises BadRecord or SkippedRecord."""
        try:
            records = self.layout.read(raw)
        except SkippedRecord as skipped:
            if skipped.context:
                _undo_spacing(skipped.context, self.spacing)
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
