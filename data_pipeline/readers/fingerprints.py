"""Fingerprints of corpora. Runs and model folders store them, so what is hashed here must never change."""

import json
from collections.abc import Iterable
from typing import Any

import orjson
import xxhash

from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord, SkippedRecord
from pangu_dialogue.data_pipeline.readers.corpus_file import CorpusFile
from pangu_dialogue.data_pipeline.readers.frames import RawRecord, decode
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


def version_1_fingerprint(files: Iterable[tuple[CorpusFile, Iterable[RawRecord]]]) -> str:
    """The fingerprint in folders of format version 1: a hash of each file's layout, spacing and raw records."""
    digest = xxhash.xxh3_128()
    for file, raw_records in files:
        digest.update(f"\x1e{file.layout.name} {file.spacing}\x1e".encode())
        for raw in raw_records:
            digest.update(f"{_version_1_text(raw)}\x1e".encode(errors="surrogatepass"))
    return digest.hexdigest()


def _version_1_text(raw: RawRecord) -> str:
    """Version 1 hashed a table's row as JSON, and an unusable row as a marker followed by the message."""
    if isinstance(raw, str):
        return raw
    if isinstance(raw, dict):
        return json.dumps(raw, ensure_ascii=False)
    try:
        return orjson.dumps(decode(raw)).decode()
    except BadRecord as error:
        return f"\udc00{error}"
    except SkippedRecord as skipped:
        return f"\udc01{skipped}"
