"""Fingerprints of corpora. Runs and model folders store them, so what is hashed here must never change."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
import xxhash

from pangu_dialogue.data_pipeline.records import Document, Record

PREFIX = "2:"


def fingerprint_of(records: Iterable[Record]) -> str:
    """A hash of what a model would learn from. It is the same in any layout, encoding and place."""
    digest = xxhash.xxh3_128()
    for record in records:
        digest.update(orjson.dumps(_values(record)))
    return PREFIX + digest.hexdigest()


def _values(record: Record) -> list[Any]:
    if isinstance(record, Document):
        return [record.text, record.train_only]
    messages = [(message.role, message.content, message.name) for message in record.messages]
    facts = [(fact.subject, fact.relation, fact.value, fact.turn) for fact in record.knowledge or ()]
    return [messages, record.equal_speakers, record.system, facts, record.train_only]


def version_1_fingerprint(files: Iterable[tuple[str, str, Iterator[str]]]) -> str:
    """What folders of format version 1 hold: a hash of each file's `--format`, `--spacing` and raw records."""
    digest = xxhash.xxh3_128()
    for layout, spacing, texts in files:
        digest.update(f"\x1e{layout} {spacing}\x1e".encode())
        for text in texts:
            digest.update(f"{text}\x1e".encode(errors="surrogatepass"))
    return digest.hexdigest()
