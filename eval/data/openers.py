"""Prompt sets in PGCED's form: an opener, its domain, its keywords and the wanted number of turns."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.readers.bad_records import BadRecord
from pangu_dialogue.data_pipeline.readers.containers.headers import HEADER_WITHIN_ROWS
from pangu_dialogue.data_pipeline.readers.entry_file import EntryFile, Table
from pangu_dialogue.errors import CorpusError
from pangu_dialogue.eval.data.items import seeded_hash

BUILT_IN = Path(__file__).parents[1] / "prompts.tsv"
DEFAULT_TURNS, MOST_TURNS, _MOST_OPENERS = 8, 100, 100_000
_HEADERS = {
    "text": ("首轮提示", "提示", "开场白", "prompt", "opener", "openingprompt", "firstprompt", "firstturn", "opening"),
    "domain": ("领域", "領域", "类别", "domain", "category", "topic"),
    "turns": (
        "要求对话轮次",
        "对话轮次",
        "轮次",
        "轮数",
        "turns",
        "wantedturns",
        "numturns",
        "length",
        "wantedlength",
        "rounds",
    ),
    "keywords": ("关键词", "关键字", "關鍵詞", "keywords", "keyword"),
}
_TRADITIONAL = str.maketrans("輪對話開場類別數", "轮对话开场类别数")


class Opener(NamedTuple):
    """`turns` counts both speakers, and the opener itself."""

    text: str
    domain: str
    turns: int
    keywords: list[str]


def read_openers(path: Path | None) -> list[Opener]:
    path = path or BUILT_IN
    if not path.is_file():
        raise CorpusError(f"{path}: no such file. Give a prompt set as TSV, CSV or xlsx.")
    openers: list[Opener] = []
    for table in EntryFile(path).tables(lambda rows: any(map(_is_header, rows))):
        found = list(_openers_in(table))
        openers += found
        if table.sheet and not found:
            warn(f"{path}: the sheet {table.sheet} has no prompts under a known header, so it was not read.")
    if not openers:
        raise CorpusError(f"{path}: it has no prompts. Put them under a header such as 首轮提示 or prompt.")
    return openers


def sample_openers(openers: Iterable[Opener], samples: int | None, seed: int) -> list[Opener]:
    """Draw from each domain in turn, so that a small sample covers them all."""
    by_domain: dict[str, list[Opener]] = {}
    for opener in sorted(openers, key=lambda opener: seeded_hash(seed, opener.text)):
        by_domain.setdefault(opener.domain, []).append(opener)
    return list(filter(None, chain(*zip_longest(*by_domain.values()))))[:samples]


def _columns(cells: Sequence[str]) -> dict[str, int]:
    names = [
        re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell)).lower().translate(_TRADITIONAL) for cell in cells
    ]
    return {field: names.index(name) for field, known in _HEADERS.items() for name in reversed(known) if name in names}


def _is_header(cells: Sequence[str] | BadRecord) -> bool:
    return not isinstance(cells, BadRecord) and "text" in _columns(cells)


def _openers_in(table: Table) -> Iterator[Opener]:
    header = next((cells for _, cells in islice(table.rows, HEADER_WITHIN_ROWS) if _is_header(cells)), None)
    if header is None:
        return
    columns = _columns(header)
    for count, (place, cells) in enumerate(table.rows):
        if count == _MOST_OPENERS:
            raise CorpusError(f"{place}: a prompt set may have {_MOST_OPENERS:,} prompts. Split it.")
        # In a text file, extra cells usually mean that a prompt was cut at an unquoted comma.
        if not (table.sheet or isinstance(cells, BadRecord)) and any(cells[len(header) :]):
            cells = BadRecord(f"it has {len(cells)} cells under a header of {len(header)}")
        if isinstance(cells, BadRecord):
            raise CorpusError(f"{place}: {cells}. Mend that row, and put quotes around a cell with a comma.")
        if cells != header:
            yield _opener({field: cells[column] for field, column in columns.items() if column < len(cells)}, place)


def _opener(cells: Mapping[str, str], place: str) -> Opener:
    if not cells.get("text"):
        raise CorpusError(f"{place}: the prompt is empty. Fill it in, or delete the row.")
    if re.search("[\ud800-\udfff]", "".join(cells.values())):
        raise CorpusError(f"{place}: it has bytes that are not text. Mend that row, and save the file as UTF-8.")
    turns = re.fullmatch(r"(\d{1,3})(?:\.0+)?\s*轮?", cells.get("turns") or str(DEFAULT_TURNS))
    if not turns or not 2 <= int(turns[1]) <= MOST_TURNS:
        raise CorpusError(f"{place}: {cells['turns']!r:.40} is no number of turns. Give one from 2 to {MOST_TURNS}.")
    keywords = re.findall(r"[^\s、,，;；]+", cells.get("keywords", ""))
    return Opener(cells["text"], cells.get("domain") or "other", int(turns[1]), keywords)
