"""Segment Chinese text into words, and search text for the entries of a word list."""

import io
import logging
import re
from collections.abc import Iterable
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import ahocorasick

from pangu_dialogue.data_pipeline.readers.entry_file import EntryFile
from pangu_dialogue.errors import ConfigError

BLOCKLIST_FILE = Path(__file__).parent / "cleaning" / "filters" / "blocklist.txt"
# An entry this short is often part of a harmless word: 操 in 操场, 妈的 in 妈妈的.
_SHORT_ENTRY_CHARS = 2
_NEIGHBOURHOOD_CHARS = 8
# The sum of all counts in jieba's dictionary, which turns them into probabilities.
_DICTIONARY_WORDS_SEEN = 60_000_000


@cache
def _jieba() -> Any:
    import jieba  # Slow to import, and most work never needs it.

    jieba.setLogLevel(logging.ERROR)
    return jieba


def cut_words(text: str) -> list[str]:
    return list(_jieba().cut(text))


def read_word_list(path: Path) -> list[str]:
    """One entry a line. Lines that start with # are comments."""
    if not path.is_file():
        raise ConfigError(f"{path}: no such word list. Check the path.")
    lines = (line.strip() for _, line in EntryFile(path).lines())
    return [line for line in lines if not line.startswith("#")]


def cuts_latin_word(text: str, start: int, end: int) -> bool:
    """Whether `text[start:end]` begins or ends in the middle of a Latin word."""
    pairs = (text[edge - 1 : edge + 1] for edge in (start, end) if edge)
    return any(len(pair) == 2 and pair.isascii() and pair.isalpha() for pair in pairs)


class WordList:
    """Finds any number of entries in one pass over a text, whatever their case."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._automaton = ahocorasick.Automaton()
        for entry in filter(None, map(str.lower, entries)):
            self._automaton.add_word(entry, entry)
        self._automaton.make_automaton()

    def _hits(self, lowered: str) -> Iterable[tuple[int, str]]:
        return self._automaton.iter(lowered) if len(self._automaton) else ()

    def ends_in(self, lowered: str) -> list[int]:
        """The index of the last character of each hit in a lower-case text."""
        return [last for last, _ in self._hits(lowered)]

    def find_anywhere(self, text: str) -> set[str]:
        return {entry for _, entry in self._hits(text.lower())}

    def holds_word(self, text: str) -> bool:
        """Whether an entry occurs in the text as a whole word, and not just as a part of one."""
        text = text.lower()
        return any(self._stands_alone(text, last + 1 - len(entry), last + 1) for last, entry in self._hits(text))

    def _stands_alone(self, text: str, start: int, end: int) -> bool:
        if cuts_latin_word(text, start, end):
            return False
        if not _is_short(text[start:end]):
            return True
        left = max(0, start - _NEIGHBOURHOOD_CHARS)
        words = self._segmenter.cut(text[left : end + _NEIGHBOURHOOD_CHARS], HMM=False)
        return {start, end} <= set(accumulate(map(len, words), initial=left))

    @cached_property
    def _segmenter(self) -> Any:
        """jieba with only the words that could overlap a short entry. Its whole dictionary takes a second to load."""
        characters = {character for entry in self._automaton if _is_short(entry) for character in entry}
        segmenter = _jieba().Tokenizer()
        with segmenter.get_dict_file() as file:
            wanted = re.findall(f"\n(. .*|[^ ]*[{re.escape(''.join(characters))}].*)", file.read().decode())
        segmenter.FREQ, _ = segmenter.gen_pfdict(io.BytesIO("\n".join(wanted).encode()))
        segmenter.total, segmenter.initialized = _DICTIONARY_WORDS_SEEN, True
        return segmenter


def _is_short(entry: str) -> bool:
    return len(entry) <= _SHORT_ENTRY_CHARS and not entry.isascii()
