"""Prompt sets in PGCED's form: an opener, its domain, its keywords and the wanted number of turns."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from pangu_dialogue.console import warn
from pangu_dialogue.data_pipeline.readers.entry_file import HEADER_WITHIN_ROWS, Row, readings_as_table
from pangu_dialogue.data_pipeline.readers.sources import Source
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
    source = Source(path or BUILT_IN)
    if not source.path.is_file():
        raise CorpusError(f"{source}: no such file. Give a prompt set as TSV, CSV or xlsx.")
    openers: list[Opener] = []
    for sheet, rows in readings_as_table(source):
        found = list(_openers_in(iter(rows), f"{source}, sheet {sheet}, row " if sheet else f"{source}:"))
        openers += found
        if sheet and not found:
            warn(f"{source}: the sheet {sheet} has no prompts under a known header, so it was not read.")
        if found and not sheet:
            break
    if not openers:
        raise CorpusError(f"{source}: it has no prompts. Put them under a header such as 首轮提示 or prompt.")
    return openers


def sample_openers(openers: Iterable[Opener], samples: int | None, seed: int) -> list[Opener]:
    """The domains take turns, so that a small sample covers them all."""
    by_domain: dict[str, list[Opener]] = {}
    for opener in sorted(openers, key=lambda each: seeded_hash(seed, each.text)):
        by_domain.setdefault(opener.domain, []).append(opener)
    return list(filter(None, chain(*zip_longest(*by_domain.values()))))[:samples]


def _columns(cells: Sequence[str]) -> dict[str, int]:
    names = [
        re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", cell)).lower().translate(_TRADITIONAL) for cell in cells
    ]
    return {field: names.index(name) for field, known in _HEADERS.items() for name in reversed(known) if name in names}


def _openers_in(rows: Iterator[Row], place: str) -> Iterator[Opener]:
    for _, (_, header) in zip(range(HEADER_WITHIN_ROWS), rows, strict=False):
        if not isinstance(header, str) and "text" in (columns := _columns(header)):
            break
    else:
        return
    for count, (number, cells) in enumerate(rows):
        if count == _MOST_OPENERS:
            raise CorpusError(f"{place}{number}: a prompt set may have {_MOST_OPENERS:,} prompts. Split it.")
        if isinstance(cells, str) or (place.endswith(":") and any(cells[len(header) :])):
            cause = cells if isinstance(cells, str) else f"it has {len(cells)} cells under a header of {len(header)}"
            raise CorpusError(f"{place}{number}: {cause}. Mend that row, and put quotes around a cell with a comma.")
        if cells != header:
            yield _opener({field: cells[at] for field, at in columns.items() if at < len(cells)}, f"{place}{number}")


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
