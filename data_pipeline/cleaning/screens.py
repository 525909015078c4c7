"""Rules that judge one turn or one dialogue by itself. Each answers with its own name, or None to let it pass."""

import re
from collections.abc import Sequence
from pathlib import Path

from pangu_dialogue.data_pipeline.cleaning.rules import Listed, Rules
from pangu_dialogue.data_pipeline.overlap import skeleton
from pangu_dialogue.data_pipeline.reading.spacing import HAN
from pangu_dialogue.data_pipeline.words import WordList, read_word_list

_HAS_HAN = re.compile(f"[{HAN}]").search
_CONTENT = r"(?:[^\W_]|[\u2600-\u27bf\U0001f000-\U0001faff])"
# A question mark is left out: 明天去？ is well answered by 明天去。
_TONE_MARKS = "。.!！~～…，, "
_CONTACT = re.compile(
    r"(?:微信|威信|薇信|徽信|v信|[加+] ?[v微q]|vx|wx|qq|扣扣|q群)[号群]?[:： ]{0,2}(?:[a-z0-9_-]{5}|<电话>)"
    r"|(?:热线|咨询|详询|订购)(?:电话)?[:： ]{0,2}(?:\d{7}|<电话>)",
    re.IGNORECASE,
)
# Friends swap contacts too, so a contact alone is not enough. Beside sales words it weighs this much.
_CONTACT_WEIGHT = 3


def _entries(rule: Listed, builtin_file: str) -> list[str]:
    if not rule.enabled:
        return []
    files = [*([Path(__file__).with_name(builtin_file)] if rule.builtin else []), *rule.files]
    return [*rule.words, *(entry for file in files for entry in read_word_list(file))]


class Screens:
    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._long_enough = re.compile(rf"(?:.*?{_CONTENT}){{{rules.too_short.min_chars}}}+", re.DOTALL).match
        self._stock = {skeleton(entry) for entry in _entries(rules.stock_reply, "stock_replies.txt")}
        blocked = _entries(rules.blocklist, "blocklist.txt")
        sales, fan = _entries(rules.sales_pitch, "sales_words.txt"), _entries(rules.fan_chatter, "fan_words.txt")
        self._blocked, self._sales, self._fan = WordList(blocked), WordList(sales), WordList(fan)
        self.listed = WordList([*blocked, *sales, *fan])

    def are_distinct_and_not_stock(self, skeletons: Sequence[str]) -> bool:
        different = set(skeletons)
        return len(different) == len(skeletons) and different.isdisjoint(self._stock)

    def turn_faults(self, turns: Sequence[str], skeletons: Sequence[str]) -> list[str | None]:
        # Few dialogues hold any listed word, so one search spares most of them three searches a turn.
        has_listed = bool(self.listed.ends_in("\n".join(turns)))
        faults = [
            self._form_fault(turn, bones) or (self._word_fault(turn) if has_listed else None)
            for turn, bones in zip(turns, skeletons, strict=True)
        ]
        if self._rules.echo.enabled:
            for index in range(1, len(turns)):
                if skeletons[index] == skeletons[index - 1] and len(skeletons[index]) > self._rules.echo.greeting_chars:
                    faults[index] = faults[index] or _echo(turns[index - 1], turns[index])
        return faults

    def _form_fault(self, turn: str, bones: str) -> str | None:
        rules = self._rules
        if rules.too_short.enabled and not self._long_enough(turn):
            return "too_short"
        if rules.too_long.enabled and len(turn) > rules.too_long.max_chars:
            return "too_long"
        if bones in self._stock:
            return "stock_reply"
        if rules.no_chinese.every_turn and rules.no_chinese.enabled and not _HAS_HAN(turn):
            return "no_chinese"
        return None

    def _word_fault(self, turn: str) -> str | None:
        if self._blocked.holds_word(turn):
            return "blocklist"
        if words := self._sales.find_anywhere(turn):
            contact = _CONTACT_WEIGHT if _CONTACT.search(turn) else 0
            # A customer uses the same words, but asks.
            if (contact or "吗" not in turn) and len(words) + contact >= self._rules.sales_pitch.min_words:
                return "sales_pitch"
        if len(self._fan.find_anywhere(turn)) >= self._rules.fan_chatter.min_words:
            return "fan_chatter"
        return None

    def dialogue_fault(self, turns: Sequence[str]) -> str | None:
        rules = self._rules
        if rules.too_few_turns.enabled and len(turns) < 2:
            return "too_few_turns"
        if rules.no_chinese.enabled and not any(map(_HAS_HAN, turns)):
            return "no_chinese"
        # A greeting may be returned within a conversation, but is not one by itself.
        return _echo(*turns) if rules.echo.enabled and len(turns) == 2 else None

    def prose_fault(self, text: str) -> str | None:
        if self._rules.too_short.enabled and not self._long_enough(text):
            return "too_short"
        if self._rules.no_chinese.enabled and not _HAS_HAN(text):
            return "no_chinese"
        return "blocklist" if self._blocked.holds_word(text) else None


def _echo(said: str, answer: str) -> str | None:
    return "echo" if said.rstrip(_TONE_MARKS) == answer.rstrip(_TONE_MARKS) else None
