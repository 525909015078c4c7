"""What a corpus holds, and how a clean corpus stores it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson
import xxhash

from pangu_dialogue.folders import FolderKind

TRAIN, VALID, TEST = SPLITS = ("train", "valid", "test")
USER, ASSISTANT, SYSTEM = "user", "assistant", "system"
CLEAN_CORPUS = FolderKind(
    "clean corpus",
    "report.json",
    version=1,
    entries=("report.html", "README.md", *SPLITS, *(f"{split}/part-*.jsonl" for split in SPLITS)),
)
FETCH_MANIFEST, EXPORT_MANIFEST = "fetched.json", "exported.json"
STARTER_CORPUS = Path(__file__).resolve().parent / "starter"


@dataclass(slots=True)
class Fact:
    """A knowledge triple, or a passage if only `value` is set. `turn` is the index of the turn that uses it."""

    value: str
    subject: str | None = None
    relation: str | None = None
    turn: int | None = None

    def to_json(self) -> dict[str, Any]:
        return _without_empty(subject=self.subject, relation=self.relation, value=self.value, turn=self.turn)


@dataclass(slots=True)
class Dialogue:
    turns: list[str]
    source: str = ""
    roles: list[str] | None = None
    system: str | None = None
    domain: str | None = None
    knowledge: list[Fact] | None = None

    @property
    def texts(self) -> list[str]:
        return self.turns

    def piece(self, start: int, end: int) -> "Dialogue":
        """The turns from `start` up to `end`, with their own roles and facts."""
        facts = [
            fact if fact.turn is None else replace(fact, turn=fact.turn - start)
            for fact in self.knowledge or ()
            if fact.turn is None or start <= fact.turn < end
        ]
        roles = self.roles and self.roles[start:end]
        return Dialogue(self.turns[start:end], self.source, roles, self.system, self.domain, facts or None)

    def to_json(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"turns": self.turns, "source": self.source}
        if self.roles or self.system or self.domain or self.knowledge:
            facts = [fact.to_json() for fact in self.knowledge or ()] or None
            fields |= _without_empty(roles=self.roles, system=self.system, domain=self.domain, knowledge=facts)
        return fields


@dataclass(slots=True)
class Document:
    """Plain text, for pretraining."""

    text: str
    source: str = ""

    @property
    def texts(self) -> list[str]:
        return [self.text]

    def to_json(self) -> dict[str, Any]:
        return {"text": self.text, "source": self.source}


Record = Dialogue | Document


def to_line(record: Record) -> bytes:
    return orjson.dumps(record.to_json(), option=orjson.OPT_APPEND_NEWLINE)


def content_hash(record: Record) -> int:
    """64 bits that depend on the text alone, and are the same on every machine."""
    return xxhash.xxh3_64_intdigest("\x1f".join(record.texts).encode())


def _without_empty(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
