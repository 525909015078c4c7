"""Read a user's knowledge: triples, passages, or both."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.entry_file import Entry, EntryFile, parse_entries
from pangu_dialogue.data_pipeline.readers.frames import checked_utf8
from pangu_dialogue.data_pipeline.readers.layouts.base import facts_of
from pangu_dialogue.errors import CorpusError

_MAX_CHARS = 50_000_000
_HEADERS = (["subject", "relation", "value"], ["实体", "属性", "值"])
_ADVICE = 'Give triples such as ["故宫", "门票", "60元"], or passages of text.'


def read_knowledge(path: Path) -> list[Fact]:
    if not path.is_file():
        raise CorpusError(f"{path}: no such knowledge file. Check the path.")
    file = EntryFile(path, max_entry_chars=_MAX_CHARS)
    if not file.is_workbook and len(file.text(_MAX_CHARS + 1)) > _MAX_CHARS:
        raise CorpusError(f"{path}: it is over the limit of {_MAX_CHARS:,} characters. Give a part of it.")
    facts = [fact for parsed in parse_entries(_entries(file), _facts, _ADVICE) for fact in parsed if fact.value.strip()]
    if not facts:
        raise CorpusError(f"{path}: it holds no knowledge. {_ADVICE}")
    return facts


def _entries(file: EntryFile) -> Iterator[Entry]:
    if file.is_json:
        for entry in file.json_entries():
            is_map = isinstance(entry.value, dict) and not {"value", "text"} & entry.value.keys()
            yield from _by_subject(file.path, entry.value) if is_map and file.is_one_json_object else [entry]
    elif file.is_workbook or {".csv", ".tsv"} & file.suffixes or all(text.count("\t") == 2 for _, text in file.lines()):
        for table in file.tables(lambda rows: len(rows[0]) >= 3):
            yield from _triples(table.rows)
    else:
        yield from (Entry(place, line.strip()) for place, line in file.lines())


def _by_subject(path: Path, subjects: dict[str, Any]) -> Iterator[Entry]:
    """The entries of `{subject: [triples]}`, `{subject: {relation: value}}` or `{subject: passage}`."""
    for subject, known in subjects.items():
        values = [[subject, *pair] for pair in known.items()] if isinstance(known, dict) else known
        for value in values if isinstance(values, list) else [values]:
            yield Entry(
                f"{path}, under {subject:.40}", {"title": subject, "text": value} if isinstance(value, str) else value
            )


def _triples(rows: Iterable[Entry]) -> Iterator[Entry]:
    """Under a header, the three columns may come in any order and among others."""
    columns, header_width = None, 0
    for place, cells in rows:
        if not isinstance(cells, BadRecord):
            while len(cells) > 3 and not cells[-1]:  # Spreadsheets pad rows with empty cells.
                cells = cells[:-1]
            names = [cell.lower() for cell in cells]
            if header := next((header for header in _HEADERS if set(header) <= set(names)), None):
                columns, header_width = list(map(names.index, header)), len(cells)
                continue
            if columns and max(columns) < len(cells) <= header_width:
                cells = [cells[column] for column in columns]
        yield Entry(place, cells)


def _facts(value: Any) -> list[Fact]:
    if isinstance(value, dict) and "value" not in value and "text" in value:
        value = {"subject": value.get("title"), "value": value["text"]}
    if isinstance(value, list) and not (len(value) == 3 and all(isinstance(part, str | int | float) for part in value)):
        raise BadRecord(f"expected a subject, a relation and a value, found {value!r:.80}")
    facts = [replace(fact, turn=None) for fact in facts_of([value])]
    checked_utf8("".join(f"{fact.subject}{fact.relation}{fact.value}" for fact in facts))
    return facts
