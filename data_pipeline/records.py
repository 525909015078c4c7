"""The records of a corpus (conversations and plain-text documents), and their JSON form in a clean corpus."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
import xxhash

from pangu_dialogue.data_pipeline.conversation import USER, Conversation, Fact
from pangu_dialogue.folders import FolderKind, unchanged

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")
# Version 2 adds `id`, `first_role` and `train_only` to the records, and dropped.jsonl to the folder.
CLEAN_CORPUS = FolderKind("clean corpus", "report.json", migrations=[unchanged])
FETCH_MANIFEST, EXPORT_MANIFEST = "fetched.json", "exported.json"
STARTER_CORPUS = Path(__file__).resolve().parent / "starter"
EVERYDAY_CORPUS, CONTRASTS_CORPUS = STARTER_CORPUS.with_name("everyday"), STARTER_CORPUS.with_name("contrasts")


@dataclass(slots=True)
class Document:
    """Plain text, for pretraining."""

    text: str
    source: str = ""
    id: str | None = None
    train_only: bool = False

    @property
    def texts(self) -> list[str]:
        return [self.text]


Record = Conversation | Document


def fact_to_json(fact: Fact) -> dict[str, Any]:
    return _without_empty(subject=fact.subject, relation=fact.relation, value=fact.value, turn=fact.turn)


def to_json(record: Record) -> dict[str, Any]:
    """The record as a clean corpus stores it. `readers.layouts.common.parse_turns` reads it back."""
    fields: dict[str, Any]
    if isinstance(record, Document):
        fields = {"text": record.text, "source": record.source}
    else:
        fields = {"turns": record.turns, "source": record.source}
        if (labels := record.labels) or record.system or record.domain or record.knowledge:
            facts = [fact_to_json(fact) for fact in record.knowledge or ()] or None
            fields |= _without_empty(roles=labels, system=record.system, domain=record.domain, knowledge=facts)
        if record.equal_speakers and record.messages[0].role != USER:
            fields["first_role"] = record.messages[0].role
    if record.id is not None:
        fields["id"] = record.id
    if record.train_only:
        fields["train_only"] = True
    return fields


def to_line(record: Record) -> bytes:
    return orjson.dumps(to_json(record), option=orjson.OPT_APPEND_NEWLINE)


def content_hash(record: Record) -> int:
    """64 bits that depend on the text alone, and are the same on every machine."""
    return xxhash.xxh3_64_intdigest("\x1f".join(record.texts).encode())


def _without_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
