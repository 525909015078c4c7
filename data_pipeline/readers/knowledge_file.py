"""Read a user's knowledge: triples, passages, or both."""

import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pangu_dialogue.data_pipeline.conversation import Fact
from pangu_dialogue.data_pipeline.readers.containers.delimited import Row, csv_rows, escapes_with_backslash
from pangu_dialogue.data_pipeline.readers.containers.text import detect_encoding, numbered_lines, open_text
from pangu_dialogue.data_pipeline.readers.entry_file import is_workbook, readings_as_table
from pangu_dialogue.data_pipeline.readers.layouts.base import BadRecord, facts_of
from pangu_dialogue.data_pipeline.readers.sources import Source
from pangu_dialogue.errors import CorpusError

MOST_CHARS = 50_000_000
_HEADERS = (["subject", "relation", "value"], ["实体", "属性", "值"])
_ADVICE = 'Give triples such as ["故宫", "门票", "60元"], or passages of text.'


def read_knowledge(path: Path) -> list[Fact]:
    """Any bad entry is an error, since a fact that is silently missing shows only as a wrong reply."""
    if not path.is_file():
        raise CorpusError(f"{path}: no such knowledge file. Check the path.")
    facts = []
    for place, entry in _sheet_entries(path) if is_workbook(Source(path)) else _entries(_text(path), path):
        try:
            facts += [fact for fact in _facts(entry) if fact.value.strip()]
        except (BadRecord, UnicodeEncodeError) as error:
            raise CorpusError(f"{place}: {error}. {_ADVICE}") from None
    if not facts:
        raise CorpusError(f"{path}: it holds no knowledge. {_ADVICE}")
    return facts


def _text(path: Path) -> str:
    with open_text(Source(path), detect_encoding(Source(path))) as file:
        text = file.read(MOST_CHARS + 1)
    if len(text) > MOST_CHARS:
        raise CorpusError(f"{path}: it is over the limit of {MOST_CHARS:,} characters. Give a part of it.")
    if (at := text.find("\udcff")) >= 0:
        raise CorpusError(f"{path}:{text.count(chr(10), 0, at) + 1}: these bytes are not text. Save it as UTF-8.")
    return text


def _sheet_entries(path: Path) -> Iterator[tuple[str, list[str]]]:
    for title, rows in readings_as_table(Source(path)):
        yield from _triples(_cells(rows, f"{path}, sheet {title}, row "))


def _entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    lines = [(f"{path}:{at}", line) for at, line in enumerate(text.split("\n"), start=1) if line.strip()]
    if {".json", ".jsonl"} & suffixes or (
        lines and lines[0][1].lstrip()[:2].strip() in ("{", '{"', "[", '["', "[[", "[{")
    ):
        yield from _json_entries(text, lines, path)
    elif {".csv", ".tsv"} & suffixes or all(line.count("\t") == 2 for _, line in lines):
        yield from _triples(_table_rows(text, path))
    else:
        yield from ((place, line.strip()) for place, line in lines)


def _table_rows(text: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Spreadsheets choose their own delimiter."""
    first = text.lstrip("\r\n").partition("\n")[0]
    delimiter = next((each for each in "\t,;" if first.count(each) >= 2), ",")
    lines = list(numbered_lines(io.StringIO(text), path))
    return _cells(csv_rows(lines, delimiter, backslashes=escapes_with_backslash(lines, delimiter)), f"{path}:")


def _cells(rows: Iterable[Row], place: str) -> Iterator[tuple[str, list[str]]]:
    """Without the empty cells that spreadsheets pad rows with."""
    for number, cells in rows:
        if isinstance(cells, str):
            raise CorpusError(f"{place}{number}: not a valid table: {cells}.")
        width = max(at for at, cell in enumerate(cells, start=1) if cell)
        yield f"{place}{number}", cells[: max(width, 3)]


def _triples(rows: Iterable[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """Under a header, the columns may come in any order and among others."""
    columns, width = None, 0
    for place, cells in rows:
        names = [cell.lower() for cell in cells]
        if header := next((each for each in _HEADERS if set(each) <= set(names)), None):
            columns, width = list(map(names.index, header)), len(cells)
        else:
            yield place, [cells[at] for at in columns] if columns and max(columns) < len(cells) <= width else cells


def _json_entries(text: str, lines: list[tuple[str, str]], path: Path) -> Iterator[tuple[str, Any]]:
    def parsed(place: str, part: str) -> Any:
        try:
            return json.loads(part)
        except (ValueError, RecursionError) as error:
            raise CorpusError(f"{place}: not valid JSON ({error}). Mend it.") from None

    try:
        first = json.loads(lines[0][1]) if lines else []
    except (ValueError, RecursionError):
        first = None
    if first is not None and (len(lines) > 1 or ".jsonl" in path.suffixes):
        yield from ((place, parsed(place, line)) for place, line in lines)
    elif isinstance(whole := parsed(str(path), text) if lines else [], list):
        yield from ((f"{path}, entry {at}", entry) for at, entry in enumerate(whole, start=1))
    elif isinstance(whole, dict) and not {"value", "text"} & whole.keys():
        for subject, entries in whole.items():
            listed = [[subject, *pair] for pair in entries.items()] if isinstance(entries, dict) else entries
            for entry in listed if isinstance(listed, list) else [listed]:
                yield (
                    f"{path}, under {subject:.40}",
                    {"title": subject, "text": entry} if isinstance(entry, str) else entry,
                )
    else:
        yield str(path), whole


def _facts(entry: Any) -> list[Fact]:
    if isinstance(entry, dict) and "value" not in entry and "text" in entry:
        entry = {"subject": entry.get("title"), "value": entry["text"]}
    if isinstance(entry, list) and not (len(entry) == 3 and all(isinstance(each, str | int | float) for each in entry)):
        raise BadRecord(f"expected a subject, a relation and a value, found {entry!r:.80}")
    facts = [replace(fact, turn=None) for fact in facts_of([entry])]
    "".join(f"{fact.subject}{fact.relation}{fact.value}" for fact in facts).encode()
    return facts
