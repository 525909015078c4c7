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
    """For every code point, whether it is in the class."""
    every_character = np.arange(_END_OF_SCRIPTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    table = np.zeros(sys.maxunicode + 1, dtype=bool)
    for run in re.finditer(f"[{character_class}]+", every_character):
        table[run.start() : run.end()] = True
    return table


class Batch:
    """`codes` holds every character, with a tab after each turn, or a line break after a dialogue's last.

    Plain text counts as a dialogue of one turn.
    """

    def __init__(self, records: Sequence[Record], texts: list[list[str]] | None = None) -> None:
        """`texts` are the records' own, where the caller has them already."""
        self.records = records
        self.texts = dialogues = texts or [record.texts for record in records]
        self._text = "\n".join([*map("\t".join, dialogues), ""])
        self.codes = np.frombuffer(self._text.encode("utf-32-le"), dtype=np.uint32)
        self.turn_counts = np.fromiter(map(len, dialogues), dtype=np.int64)
        self.lengths = np.fromiter(map(len, chain.from_iterable(dialogues)), dtype=np.int64)
        self.ends = np.cumsum(self.lengths + 1) - 1
        self.first_turns = np.cumsum(self.turn_counts) - self.turn_counts

    def changed(self, records: Sequence[Record], texts: list[list[str]]) -> "Batch":
        """The same records with other texts."""
        batch = Batch(records, texts)
        batch.annotated = {index: records[index] for index in self.annotated}
        return batch

    @cached_property
    def annotated(self) -> dict[int, Record]:
        """The records that are more than a list of turns. Large corpora have none, so they are spared any look."""
        return {
            index: each
            for index, each in enumerate(self.records)
            if not isinstance(each, Conversation)
            or not each.equal_speakers
            or each.messages[0].name
            or each.system
            or each.knowledge
            or each.id
        }

    @cached_property
    def speakers(self) -> dict[int, Speakers]:
        """Of the annotated dialogues. In the others, each turn is a reply to the one before it."""
        return {index: speakers_of(each) for index, each in self.annotated.items() if isinstance(each, Conversation)}

    @cached_property
    def is_reply(self) -> Flags:
        flags = np.ones(len(self.lengths), dtype=bool)
        flags[self.first_turns] = False
        return self._with_labelled(flags, (each.is_reply for each in self.speakers.values()))

    @property
    def is_new_speaker(self) -> Flags:
        flags = np.ones(len(self.lengths), dtype=bool)
        return self._with_labelled(flags, (each.is_new for each in self.speakers.values()))

    def _with_labelled(self, flags: Flags, labelled: Iterable[Sequence[bool]]) -> Flags:
        rows = list(self.speakers)
        flags[concatenated_ranges(self.first_turns[rows], self.turn_counts[rows])] = list(chain.from_iterable(labelled))
        return flags

    def matching(self, character_class: str) -> Flags:
        """Which characters of the turns are in a regular expression's class."""
        flags: Flags = _table(character_class).take(self.codes)
        flags[self.ends] = False
        return flags

    def count_by_turn(self, characters: Flags) -> NDArray[np.int64]:
        return np.diff(np.cumsum(characters, dtype=np.int32)[self.ends], prepend=0)

    def turns_with(self, characters: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(characters, self.ends - self.lengths))

    def dialogues_with(self, turns: Flags) -> Flags:
        return np.asarray(np.logical_or.reduceat(turns, self.first_turns))

    def dialogues_at(self, places: NDArray[np.int64]) -> Flags:
        """Those that hold one of these places in `codes`."""
        found = np.zeros(len(self.turn_counts), dtype=bool)
        found[np.searchsorted(self.first_turns, np.searchsorted(self.ends, places), side="right") - 1] = True
        return found

    def lowered_with_only(self, character_class: str) -> tuple[NDArray[np.int64], str]:
        """The places and the text of the characters that are in the class when in lower case."""
        places = np.flatnonzero(_table(character_class).take(self._lowered))
        return places, self._lowered[places].tobytes().decode("utf-32-le")

    @cached_property
    def _lowered(self) -> NDArray[np.uint32]:
        # Lower-casing İ lengthens it, which would shift every place after it.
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
        """A line for each dialogue, with tabs between its turns' match_keys."""
        return self._joined(self.in_match_key).lower()

    @cached_property
    def match_keys(self) -> list[str]:
        return self.match_key_lines.replace("\n", "\t").split("\t")[:-1]

    def comparison_keys(self) -> str:
        """A line for each turn, with what must be equal for it to be a copy: all but a sentence's punctuation.

        Between digits, letters or symbols, as in 1.5, 9:30 or a!=b, punctuation and spaces count too. So do
        the marks in 5!, .env, `cd ..` and 不，要退货.
        """
        is_mark, is_text = self.matching(_PUNCTUATION), self.matching(f"^{_PUNCTUATION}{HAN}")
        edges = np.flatnonzero(np.diff(is_mark, prepend=False))
        starts, ends = edges[0::2], edges[1::2]
        is_digit = _table(r"\d").take
        counts = (
            (is_text[starts - 1] & is_text[ends])
            | ((self.codes[starts] == ord("!")) & is_digit(self.codes[starts - 1]))
            | ((self.codes[ends - 1] == ord(".")) & is_text[ends])
            | ((self.codes[ends - 1] == ord(".")) & is_text[starts - 1] & (self.codes[starts] == ord(" ")))
            | ((self.codes[starts - 1] == ord("不")) & _table(HAN).take(self.codes[ends]))
        )
        is_mark[concatenated_ranges(starts[counts], (ends - starts)[counts])] = False
        is_mark[self.ends] = True
        is_kept = self._or_all_visible(~is_mark)
        codes = np.where(self.codes == ord("\n"), np.uint32(ord("\r")), self.codes)
        codes[self.ends], is_kept[self.ends] = ord("\n"), True
        return codes[is_kept].tobytes().decode("utf-32-le")

    def _or_all_visible(self, is_kept: Flags) -> Flags:
        """A turn of which nothing would be kept keeps all but its spaces."""
        bare = np.flatnonzero(~self.turns_with(is_kept))
        places = concatenated_ranges((self.ends - self.lengths)[bare], self.lengths[bare])
        is_kept[places] = ~_table(r"\s")[self.codes[places]]
        return is_kept

    def _joined(self, is_kept: Flags) -> str:
        with_ends = is_kept.copy()
        with_ends[self.ends] = True
        return self.codes[with_ends].tobytes().decode("utf-32-le")


def concatenated_ranges(starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum()))
