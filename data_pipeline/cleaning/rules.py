"""The settings of every cleaning rule. `Rules`, at the end, has one field per rule, and a rules file has those keys.

docs/cleaning.md describes each rule.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pangu_dialogue.settings import Settings

_MOBILE_DIGITS = 11


class Rule(Settings):
    enabled: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value


class Traditional(Rule):
    mixed: bool = False


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _as_written(value: Any) -> Any:
    if isinstance(value, int) and len(str(value)) < _MOBILE_DIGITS:
        raise ValueError("YAML changes a number that starts with 0. Put each number in quotes")
    if isinstance(value, str) and re.search("[,，、;；]", value):
        raise ValueError('this is several entries in one. Write them as a list, as in ["one", "other"]')
    return str(value) if isinstance(value, int) else value


class Mask(Rule):
    mask: str | None = None
    allow: Annotated[tuple[Annotated[str, BeforeValidator(_as_written)], ...], BeforeValidator(_as_list)] = ()


class ContactMask(Mask):
    business: bool = False


class Patterns(Rule):
    """`masks` maps each regular expression to its mask. It is stored as pairs because rules must be hashable."""

    masks: tuple[tuple[str, str], ...] = ()

    @field_validator("masks", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        pairs = list(value.items()) if isinstance(value, dict) else value
        if not isinstance(pairs, list) or any(isinstance(pair, str) for pair in pairs):
            raise ValueError("write each pattern with its mask, as in {'VIP\\d{8}': <会员号>}")
        return pairs

    @model_validator(mode="after")
    def _compile(self) -> Self:
        for pattern, _ in self.masks:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"{pattern} is not a regular expression ({error}). Mend it") from None
            if matched := next((mask for _, mask in self.masks if mask and re.search(pattern, mask)), None):
                raise ValueError(f"{pattern} matches the mask {matched}, which it would mask again. Change one of them")
        return self


class Repeat(Rule):
    max_times: int = Field(default=6, ge=1, le=1000)
    keep: int = Field(default=3, ge=1)

    @model_validator(mode="after")
    def _keeps_less_than_it_finds(self) -> Self:
        if self.keep > self.max_times:
            raise ValueError(f"keep is {self.keep}, which is more than max_times. Lower it")
        return self


class TooShort(Rule):
    min_chars: int = Field(default=1, ge=1, le=10_000)


class TooLong(Rule):
    max_chars: int = Field(default=2000, ge=1)


class TooManyTurns(Rule):
    max_turns: int = Field(default=30, ge=4)


class NoChinese(Rule):
    every_turn: bool = False


class Echo(Rule):
    greeting_chars: int = Field(default=4, ge=0)


class WordListRule(Rule):
    builtin: bool = True
    words: tuple[str, ...] = ()
    files: Annotated[tuple[Path, ...], BeforeValidator(_as_list)] = ()


class WordCountRule(WordListRule):
    min_words: int = Field(default=3, ge=1)


class SalesPitch(WordCountRule):
    min_words: int = Field(default=4, ge=1)


class Advert(Rule):
    over_chars: int = Field(default=20, ge=0)
    max_contexts: int = Field(default=2, ge=1)


class GenericReply(Rule):
    frequent_over: int = Field(default=1000, ge=1)
    share: float = Field(default=0.9, gt=0, le=1)


class Relevance(Rule):
    min_score: float | None = Field(default=None, ge=-1, le=1)
    encoder: str | None = None

    @property
    def threshold(self) -> float:
        """The two methods have different scales, so each has its own default."""
        if self.min_score is not None:
            return self.min_score
        return 0.15 if self.encoder else 0.005


class Fluency(Rule):
    min_score: float = 0.0
    min_chars: int = Field(default=6, ge=1)


class RepliesPerContext(Rule):
    max_replies: int = Field(default=100, ge=1)


class NearDuplicate(Rule):
    similarity: float = Field(default=0.8, ge=0.5, le=1)
    reply_similarity: float = Field(default=0.6, ge=0.3, le=1)


class InTest(Rule):
    min_exchange_chars: int = Field(default=10, ge=0)


class Rules(Settings):
    """These defaults are the `default` set, which switches on only the rules that are safe for any text.

    A new field is also on in the `social` set, unless rule_sets.py lists it in `_ONLY_ON_REQUEST`.
    """

    # Normalizers: normalizers/registry.py
    markup: Rule = Rule(enabled=False)
    line_break: Rule = Rule()
    control_character: Rule = Rule()
    traditional: Traditional = Traditional()
    repost_chain: Rule = Rule(enabled=False)
    reply_prefix: Rule = Rule(enabled=False)
    link: Rule = Rule(enabled=False)
    patterns: Patterns = Patterns()
    email: ContactMask = ContactMask()
    identity_number: Mask = Mask()
    phone: ContactMask = ContactMask()
    mention: Rule = Rule(enabled=False)
    topic_tag: Rule = Rule(enabled=False)
    emoticon: Rule = Rule(enabled=False)
    whitespace: Rule = Rule(enabled=False)
    trim: Rule = Rule()
    repeat: Repeat = Repeat(enabled=False)

    # Record filters: filters/record.py. `too_many_turns` only splits dialogues, in record_cleaner.py.
    too_short: TooShort = TooShort(enabled=False)
    empty: Rule = Rule()
    too_long: TooLong = TooLong(enabled=False)
    too_few_turns: Rule = Rule()
    stock_reply: WordListRule = WordListRule(enabled=False)
    no_chinese: NoChinese = NoChinese(enabled=False)
    blocklist: WordListRule = WordListRule(enabled=False)
    sales_pitch: SalesPitch = SalesPitch(enabled=False)
    fan_chatter: WordCountRule = WordCountRule(enabled=False)
    echo: Echo = Echo(enabled=False)
    too_many_turns: TooManyTurns = TooManyTurns(enabled=False)

    # Rules over the whole corpus: dedup/ and filters/corpus.py
    in_test: InTest = InTest()
    duplicate: Rule = Rule()
    advert: Advert = Advert(enabled=False)
    generic_reply: GenericReply = GenericReply(enabled=False)
    relevance: Relevance = Relevance(enabled=False)
    fluency: Fluency = Fluency(enabled=False)
    replies_per_context: RepliesPerContext = RepliesPerContext(enabled=False)
    near_duplicate: NearDuplicate = NearDuplicate(enabled=False)

    def word_files(self) -> list[Path]:
        return [path for _, rule in self if isinstance(rule, WordListRule) and rule.enabled for path in rule.files]
