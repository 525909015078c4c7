"""Most turns are already clean. Picking them out of a whole batch with numpy spares them the rules, one by one.

Each test here is more suspicious than the rule that it stands for, so what passes is what no rule would touch.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.erasers import MAX_PHRASE_CHARS, erasers
from pangu_dialogue.data_pipeline.cleaning.rules import Rules
from pangu_dialogue.data_pipeline.cleaning.screens import Screens
from pangu_dialogue.data_pipeline.reading.spacing import HAN

Flags = NDArray[np.bool_]
_END_OF_SCRIPTS = 0x40000  # Unicode has no letters, digits or spaces beyond its first four planes.


@cache
def _table(character_class: str) -> Flags:
    """For every code point, whether it is in the class."""
    every_character = np.arange(_END_OF_SCRIPTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(sys.maxunicode + 1, dtype=bool)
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


class _Batch:
    """The turns of many dialogues as one array of codes, with a tab or a line break after each."""

    def __init__(self, dialogues: Sequence[list[str]]) -> None:
        self.text = "\n".join([*map("\t".join, dialogues), ""])
        self.codes = np.frombuffer(self.text.encode("utf-32-le"), dtype=np.uint32)
        self.turn_counts = np.fromiter(map(len, dialogues), dtype=np.int64)
        self.lengths = np.fromiter(map(len, chain.from_iterable(dialogues)), dtype=np.int64)
        self.ends = np.cumsum(self.lengths + 1) - 1
        self.first_turns = np.cumsum(self.turn_counts) - self.turn_counts

    def turns_with(self, codes: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(codes, self.ends - self.lengths))

    def dialogues_with(self, turns: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(turns, self.first_turns))


class Triage:
    def __init__(self, rules: Rules, screens: Screens) -> None:
        self._rules, self._screens = rules, screens
        self._may_need_erasing = _table("".join(eraser.needs for eraser in erasers(rules)) + "\x00")
        self._is_word, self._is_han = _table(r"^\W_"), _table(HAN)

    def untidy_turns(self, dialogues: Sequence[list[str]]) -> Iterable[tuple[int, int]]:
        """The index of the dialogue and of the turn, for each turn that a rule might change."""
        batch = _Batch(dialogues)
        is_suspect = self._may_need_erasing[batch.codes]
        is_suspect[batch.ends] = False
        if self._rules.repeat.enabled:
            is_suspect |= _may_repeat(batch.codes, self._rules.repeat.max_times)
        turns = np.flatnonzero(batch.turns_with(is_suspect))
        owners = np.searchsorted(batch.first_turns, turns, side="right") - 1
        return zip(owners.tolist(), (turns - batch.first_turns[owners]).tolist(), strict=True)

    def sound_skeletons(self, dialogues: Sequence[list[str]]) -> list[str | None]:
        """For each dialogue that no rule would drop or split, its turns' skeletons between tabs. Otherwise None."""
        rules, batch = self._rules, _Batch(dialogues)
        # Lower-casing İ lengthens it, which would shift every place after it.
        is_suspect = batch.codes == ord("İ")
        is_suspect[self._screens.listed.ends_in(batch.text.replace("İ", "i"))] = True
        is_word, has_han = self._is_word[batch.codes], batch.turns_with(self._is_han[batch.codes])
        turn_is_suspect = (
            batch.turns_with(is_suspect)
            | (np.add.reduceat(is_word, batch.ends - batch.lengths, dtype=np.int64) < rules.too_short.min_chars)
            | (batch.lengths > rules.too_long.max_chars)
            | (~has_han & rules.no_chinese.every_turn)
        )
        is_sound = (
            ~batch.dialogues_with(turn_is_suspect)
            & batch.dialogues_with(has_han)
            & (batch.turn_counts >= 2)
            & (batch.turn_counts <= rules.too_many_turns.max_turns)
        )
        is_word[batch.ends] = True
        lines = batch.codes[is_word].tobytes().decode("utf-32-le").lower().split("\n")
        return [
            line if sound and self._screens.are_distinct_and_not_stock(line.split("\t")) else None
            for line, sound in zip(lines, is_sound.tolist(), strict=False)
        ]
