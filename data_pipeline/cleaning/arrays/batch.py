"""The turns of many dialogues as one array, so that a rule can look at all of them without a Python loop."""

import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pangu_dialogue.data_pipeline.cleaning.speakers import Speakers, speakers_of
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.data_pipeline.records import Record

Flags = NDArray[np.bool_]
_END_OF_SCRIPTS = 0x40000  # Unicode has no letters, digits or spaces beyond its first four planes.
_PUNCTUATION = r"\s，。！？、；：…⋯·～〜\ufe0f,.!?;:~"


@cache
def _table(character_class: str) -> Flags:
    """A lookup table that says for every code point whether it is in a regular-expression character class."""
    every_character = np.arange(_END_OF_SCRIPTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(sys.maxunicode + 1, dtype=bool)
    for run in re.finditer(f"[{character_class}]+", every_character):
        table[run.start() : run.end()] = True
    return table


class Batch:
    """`codes` holds the code points of all turns. A tab ends each turn, and a line break ends each dialogue.

    `lengths` and `ends` have one value per turn, and `turn_counts` and `first_turns` one per dialogue.
    Plain text counts as a dialogue of one turn.
    """

    def __init__(self, records: Sequence[Record], texts: list[list[str]] | None = None) -> None:
        """Pass the records' `texts` if they are already at hand, to save collecting them again."""
        self.records = records
        self.texts = dialogues = texts or [record.texts for record in records]
        self._text = "\n".join([*map("\t".join, dialogues), ""])
        self.codes = np.frombuffer(self._text.encode("utf-32-le"), dtype=np.uint32)
        self.turn_counts = np.fromiter(map(len, dialogues), dtype=np.int64)
        self.lengths = np.fromiter(map(len, chain.from_iterable(dialogues)), dtype=np.int64)
        self.ends = np.cumsum(self.lengths + 1) - 1
        self.first_turns = np.cumsum(self.turn_counts) - self.turn_counts

    def with_texts(self, records: Sequence[Record], texts: list[list[str]]) -> "Batch":
        """A batch of the same records after their texts were changed. It reuses what is known about annotations."""
        batch = Batch(records, texts)
        batch.annotated = {index: records[index] for index in self.annotated}
        return batch

    @cached_property
    def annotated(self) -> dict[int, Record]:
        """The records that are more than a plain list of turns, by index. Only these take the slower code paths."""
        return {
            index: record
            for index, record in enumerate(self.records)
            if not isinstance(record, Conversation)
            or not record.equal_speakers
            or record.messages[0].name
            or record.system
            or record.knowledge
            or record.id
        }

    @cached_property
    def speakers(self) -> dict[int, Speakers]:
        """The speakers of the annotated dialogues. In all others, each turn replies to the one before it."""
        return {
            index: speakers_of(record) for index, record in self.annotated.items() if isinstance(record, Conversation)
        }

    @cached_property
    def is_reply(self) -> Flags:
        flags = np.ones(len(self.lengths), dtype=bool)
        flags[self.first_turns] = False
        return self._with_labelled(flags, (speakers.is_reply for speakers in self.speakers.values()))

    @property
    def is_new_speaker(self) -> Flags:
        flags = np.ones(len(self.lengths), dtype=bool)
        return self._with_labelled(flags, (speakers.is_new for speakers in self.speakers.values()))

    def _with_labelled(self, flags: Flags, labelled: Iterable[Sequence[bool]]) -> Flags:
        rows = list(self.speakers)
        flags[concatenated_ranges(self.first_turns[rows], self.turn_counts[rows])] = list(chain.from_iterable(labelled))
        return flags

    def matching(self, character_class: str) -> Flags:
        """Mark the characters that are in a regular-expression character class."""
        flags: Flags = _table(character_class).take(self.codes)
        flags[self.ends] = False
        return flags

    def count_by_turn(self, characters: Flags) -> NDArray[np.int64]:
        return np.diff(np.cumsum(characters, dtype=np.int32)[self.ends], prepend=0)

    def turns_with(self, characters: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(characters, self.ends - self.lengths))

    def dialogues_with(self, turns: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(turns, self.first_turns))

    def dialogues_at(self, positions: NDArray[np.int64]) -> Flags:
        """Mark the dialogues that contain one of these positions in `codes`."""
        found = np.zeros(len(self.turn_counts), dtype=bool)
        found[np.searchsorted(self.first_turns, np.searchsorted(self.ends, positions), side="right") - 1] = True
        return found

    def lowered_with_only(self, character_class: str) -> tuple[NDArray[np.int64], str]:
        """Lower-case the text and keep only the characters in the class. Returns their positions and their text."""
        positions = np.flatnonzero(_table(character_class).take(self._lowered))
        return positions, self._lowered[positions].tobytes().decode("utf-32-le")

    @cached_property
    def _lowered(self) -> NDArray[np.uint32]:
        # Lower-casing İ lengthens it, which would shift every position after it.
        return np.frombuffer(self._text.replace("İ", "i").lower().encode("utf-32-le"), dtype=np.uint32)

    @cached_property
    def is_letter(self) -> Flags:
        """Digits count as letters."""
        return self.matching(r"^\W_")

    @cached_property
    def in_match_key(self) -> Flags:
        """The characters that `similarity.match_key` keeps."""
        return self._or_all_visible(self.is_letter.copy())

    @cached_property
    def match_key_lines(self) -> str:
        """A line for each dialogue, with tabs between its turns' match keys."""
        return self._joined(self.in_match_key).lower()

    @cached_property
    def match_keys(self) -> list[str]:
        return self.match_key_lines.replace("\n", "\t").split("\t")[:-1]

    def dedup_keys(self) -> str:
        """One line per turn, holding its deduplication key: the text without spaces and sentence punctuation.

        Punctuation and spaces are kept where they change the meaning: between digits, letters or symbols (1.5, 9:30,
        a!=b), and in cases such as 5!, .env, `cd ..` and 不，要退货.
        """
        is_mark, is_text = self.matching(_PUNCTUATION), self.matching(f"^{_PUNCTUATION}{HAN}")
        edges = np.flatnonzero(np.diff(is_mark, prepend=False))
        starts, ends = edges[0::2], edges[1::2]
        is_digit = _table(r"\d").take
        is_meaningful = (
            (is_text[starts - 1] & is_text[ends])
            | ((self.codes[starts] == ord("!")) & is_digit(self.codes[starts - 1]))
            | ((self.codes[ends - 1] == ord(".")) & is_text[ends])
            | ((self.codes[ends - 1] == ord(".")) & is_text[starts - 1] & (self.codes[starts] == ord(" ")))
            | ((self.codes[starts - 1] == ord("不")) & _table(HAN).take(self.codes[ends]))
        )
        is_mark[concatenated_ranges(starts[is_meaningful], (ends - starts)[is_meaningful])] = False
        is_mark[self.ends] = True
        is_kept = self._or_all_visible(~is_mark)
        codes = np.where(self.codes == ord("\n"), np.uint32(ord("\r")), self.codes)
        codes[self.ends], is_kept[self.ends] = ord("\n"), True
        return codes[is_kept].tobytes().decode("utf-32-le")

    def _or_all_visible(self, is_kept: Flags) -> Flags:
        """If `is_kept` would leave a turn empty, keep all of that turn except its spaces."""
        bare = np.flatnonzero(~self.turns_with(is_kept))
        positions = concatenated_ranges((self.ends - self.lengths)[bare], self.lengths[bare])
        is_kept[positions] = ~_table(r"\s")[self.codes[positions]]
        return is_kept

    def _joined(self, is_kept: Flags) -> str:
        with_ends = is_kept.copy()
        with_ends[self.ends] = True
        return self.codes[with_ends].tobytes().decode("utf-32-le")


def concatenated_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """All of range(start, start + length) for each start and length, in one array."""
    return np.asarray(np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum()))
