"""Filters that need only the record itself.

To add one, subclass `Filter`, list it in `FILTERS` at the end of this file, and give `Rules` a field of the same name.
"""

import operator
import re
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

import numpy as np

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.rules import Rules, WordListRule
from pangu_dialogue.data_pipeline.cleaning.speakers import has_reply, speakers_of
from pangu_dialogue.data_pipeline.conversation import Conversation
from pangu_dialogue.data_pipeline.readers.spacing import HAN
from pangu_dialogue.data_pipeline.similarity import match_key
from pangu_dialogue.data_pipeline.words import BLOCKLIST_FILE, WordList, read_word_list

_HAS_HAN = re.compile(f"[{HAN}]").search
_CONTENT = r"(?:[^\W_]|[\u2600-\u27bf\U0001f000-\U0001faff])"
# Ignored when looking for an echo. A question mark is not, because 明天去。 is a good answer to 明天去？
_TONE_MARKS = "。.!！~～…，, "
_CONTACT = re.compile(
    r"(?:微信|威信|薇信|徽信|v信|[加+] ?[v微q]|vx|wx|qq|扣扣|q群)[号群]?[:： ]{0,2}(?:[a-z0-9_-]{5}|<电话>)"
    r"|(?:热线|咨询|详询|订购)(?:电话)?[:： ]{0,2}(?:\d{7}|<电话>)",
    re.IGNORECASE,
)
# Friends swap contact details too, so these count only in a turn with a sales word, and then as this many words.
_CONTACT_WEIGHT = 3


class Filter:
    """Override one or more of the `rejects_` methods. Everything else is optional."""

    # The filter's field in `Rules`, its key in a rules file, and the drop reason in reports.
    name: ClassVar[str]
    # Whether the turns before and after a rejected one become separate dialogues.
    splits: ClassVar[bool] = True

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def rejects_turn(self, text: str) -> bool:
        return False

    def rejected_turns(self, dialogue: Conversation) -> Iterable[int]:
        """Override this instead of `rejects_turn` if the decision depends on the neighbouring turns."""
        return [index for index, turn in enumerate(dialogue.turns) if self.rejects_turn(turn)]

    def rejects_dialogue(self, dialogue: Conversation) -> bool:
        """Called on each piece that remains after the rejected turns are cut out."""
        return False

    def rejects_document(self, text: str) -> bool:
        """Called on plain text, which has no turns."""
        return False

    def prefilter(self, batch: Batch) -> Flags:
        """For speed, mark the dialogues that might be rejected, wholly or in part. The rest are not looked at again."""
        return np.ones(len(batch.turn_counts), dtype=bool)


class TooShort(Filter):
    name = "too_short"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._long_enough = re.compile(rf"(?:.*?{_CONTENT}){{{rules.too_short.min_chars}}}+", re.DOTALL).match

    def rejects_turn(self, text: str) -> bool:
        return not self._long_enough(text)

    rejects_document = rejects_turn

    def prefilter(self, batch: Batch) -> Flags:
        letters = batch.count_by_turn(batch.is_letter)
        return batch.dialogues_with(letters < self.rules.too_short.min_chars)


class Empty(Filter):
    """An empty turn is often a picture in a chat log. The answer after it is still good, so nothing is split."""

    name, splits = "empty", False

    def rejects_turn(self, text: str) -> bool:
        return not text.strip()

    rejects_document = rejects_turn

    def prefilter(self, batch: Batch) -> Flags:
        return batch.dialogues_with(~batch.turns_with(batch.matching(r"\S")))


class TooLong(Filter):
    name = "too_long"

    def rejects_turn(self, text: str) -> bool:
        return len(text) > self.rules.too_long.max_chars

    def prefilter(self, batch: Batch) -> Flags:
        return batch.dialogues_with(batch.lengths > self.rules.too_long.max_chars)


class TooFewTurns(Filter):
    name = "too_few_turns"

    def rejects_dialogue(self, dialogue: Conversation) -> bool:
        return not has_reply(dialogue)

    def prefilter(self, batch: Batch) -> Flags:
        return ~batch.dialogues_with(batch.is_reply)


def _entries(rule: WordListRule, builtin: Path) -> list[str]:
    files = [*([builtin] if rule.builtin else []), *rule.files]
    return [*rule.words, *(entry for file in files for entry in read_word_list(file))]


class StockReply(Filter):
    name = "stock_reply"

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self._stock = set(map(match_key, _entries(rules.stock_reply, Path(__file__).with_name("stock_replies.txt"))))

    def rejects_turn(self, text: str) -> bool:
        return match_key(text) in self._stock

    def prefilter(self, batch: Batch) -> Flags:
        return batch.dialogues_with(np.fromiter(map(self._stock.__contains__, batch.match_keys), dtype=bool))


class NoChinese(Filter):
    name = "no_chinese"

    def rejects_turn(self, text: str) -> bool:
        return self.rules.no_chinese.every_turn and not _HAS_HAN(text)

    def rejects_dialogue(self, dialogue: Conversation) -> bool:
        return not any(map(_HAS_HAN, dialogue.turns))

    def rejects_document(self, text: str) -> bool:
        return not _HAS_HAN(text)

    def prefilter(self, batch: Batch) -> Flags:
        has_han = batch.turns_with(batch.matching(HAN))
        return batch.dialogues_with(~has_han) if self.rules.no_chinese.every_turn else ~batch.dialogues_with(has_han)


class _WordFilter(Filter):
    builtin: ClassVar[Path]

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        entries = _entries(getattr(rules, self.name), self.builtin)
        self._words = WordList(entries)
        self._alphabet = re.escape("".join(sorted(set("".join(entries).lower()))))

    def prefilter(self, batch: Batch) -> Flags:
        # Most characters occur in no entry. Leaving them out makes the search several times faster.
        positions, text = batch.lowered_with_only(self._alphabet or "\x00")
        return batch.dialogues_at(positions[self._words.ends_in(text)])


class Blocklist(_WordFilter):
    name, builtin = "blocklist", BLOCKLIST_FILE

    def rejects_turn(self, text: str) -> bool:
        return self._words.holds_word(text)

    rejects_document = rejects_turn


class SalesPitch(_WordFilter):
    name, builtin = "sales_pitch", Path(__file__).with_name("sales_words.txt")

    def rejects_turn(self, text: str) -> bool:
        if not (words := self._words.find_anywhere(text)):
            return False
        contact = _CONTACT_WEIGHT if _CONTACT.search(text) else 0
        # A customer uses the same words in a question, so a question passes unless it gives contact details.
        return bool(contact or "吗" not in text) and len(words) + contact >= self.rules.sales_pitch.min_words


class FanChatter(_WordFilter):
    name, builtin = "fan_chatter", Path(__file__).with_name("fan_words.txt")

    def rejects_turn(self, text: str) -> bool:
        return len(self._words.find_anywhere(text)) >= self.rules.fan_chatter.min_words


class Echo(Filter):
    name = "echo"

    def rejected_turns(self, dialogue: Conversation) -> Iterable[int]:
        turns, (is_new, is_reply) = dialogue.turns, speakers_of(dialogue)
        return [
            at
            for at in range(1, len(turns))
            if is_new[at]
            and is_reply[at]
            and _are_equal(turns[at - 1], turns[at])
            and len(match_key(turns[at])) > self.rules.echo.greeting_chars
        ]

    def rejects_dialogue(self, dialogue: Conversation) -> bool:
        # Returning a greeting is fine within a longer dialogue, but two equal turns alone are not a dialogue.
        return len(dialogue.messages) == 2 and _are_equal(*dialogue.turns)

    def prefilter(self, batch: Batch) -> Flags:
        equals_next = np.fromiter(map(operator.eq, batch.match_keys, [*batch.match_keys[1:], None]), dtype=bool)
        # A turn without letters keeps its tone marks in its match key, so it can be an echo though the keys differ.
        return batch.dialogues_with(equals_next | ~batch.turns_with(batch.is_letter))


def _are_equal(said: str, answer: str) -> bool:
    return said.rstrip(_TONE_MARKS) == answer.rstrip(_TONE_MARKS)


# If several filters reject a turn, the first in this list is recorded as the drop reason.
FILTERS: list[type[Filter]] = [
    TooShort, Empty, TooLong, TooFewTurns, StockReply, NoChinese, Blocklist, SalesPitch, FanChatter, Echo
]  # fmt: skip
