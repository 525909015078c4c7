"""Most dialogues are already clean. Picking them out of a whole batch with numpy spares them the rules, one by one.

Each test here is looser than the rule that it stands for, so a dialogue that passes is one that no rule would touch.
"""

import re
import sys
from collections.abc import Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.erasers import MAX_PHRASE_CHARS, erasers
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.screens import Screens
from pangu_dialogue.data_pipeline.reading.spacing import HAN

Flags = NDArray[np.bool_]


def _table(character_class: str) -> Flags:
    """For every code point, whether it is in the class."""
    every_character = np.arange(sys.maxunicode + 1, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(len(every_character), dtype=bool)
    for run in re.finditer(f"[{character_class}]+", every_character):
        table[run.start() : run.end()] = True
    return table


def _may_repeat(codes: NDArray[np.uint32], max_times: int) -> Flags:
    """Marks a place in every stretch that repeats too often: there, several codes in a row equal those a phrase on."""
    found = np.zeros(len(codes), dtype=bool)
    for period in range(1, MAX_PHRASE_CHARS + 1):
        matches, covered, wanted = codes[period:] == codes[:-period], 1, max_times * period
        while covered < wanted and matches.any():
            step = min(covered, wanted - covered)
            matches, covered = matches[step:] & matches[:-step], covered + step
        found[: len(matches)] |= matches
    return found


class Triage:
    def __init__(self, rules: Rules, screens: Screens) -> None:
        self._rules, self._screens = rules, screens
        # Lower-casing İ lengthens it, which would shift every place after it.
        self._needs_a_look = _table("".join(eraser.needs for eraser in erasers(rules)) + "İ")
        self._is_word, self._is_han = _table(r"^\W_"), _table(HAN)

    def clean_skeletons(self, dialogues: Sequence[list[str]]) -> list[str | None]:
        """For each dialogue that needs no cleaning, its turns' skeletons between tabs. None for the others."""
        if not dialogues:
            return []
        rules = self._rules
        text = "\n".join(map("\t".join, dialogues)) + "\n"
        codes = np.frombuffer(text.encode("utf-32-le"), dtype=np.uint32)
        turn_counts = np.fromiter(map(len, dialogues), dtype=np.int64)
        lengths = np.fromiter(map(len, chain.from_iterable(dialogues)), dtype=np.int64)
        ends = np.cumsum(lengths + 1) - 1
        starts, first_turns = ends - lengths, np.cumsum(turn_counts) - turn_counts

        is_suspect = self._needs_a_look[codes]
        is_suspect[ends] = False
        is_suspect[self._screens.listed.ends_in(text.replace("İ", "i"))] = True
        if rules.repeat.enabled:
            is_suspect |= _may_repeat(codes, rules.repeat.max_times)
        is_word = self._is_word[codes]
        has_han = np.logical_or.reduceat(self._is_han[codes], starts)
        turn_is_suspect = (
            np.logical_or.reduceat(is_suspect, starts)
            | (np.add.reduceat(is_word, starts, dtype=np.int64) < rules.too_short.min_chars)
            | (lengths > rules.too_long.max_chars)
            | (~has_han & rules.no_chinese.every_turn)
        )
        is_clean = (
            ~np.logical_or.reduceat(turn_is_suspect, first_turns)
            & np.logical_or.reduceat(has_han, first_turns)
            & (turn_counts >= 2)
            & (turn_counts <= rules.too_many_turns.max_turns)
        )

        is_word[ends] = True
        lines = codes[is_word].tobytes().decode("utf-32-le").lower().split("\n")
        return [
            line if clean and self._screens.are_distinct_and_not_stock(line.split("\t")) else None
            for line, clean in zip(lines, is_clean.tolist(), strict=False)
        ]
