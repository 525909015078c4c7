"""Every cleaning rule by name, with its settings. docs/cleaning.md says what each one does."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from pangu_dialogue.errors import ConfigError
from pangu_dialogue.settings import Settings, read_yaml


class Rule(Settings):
    enabled: bool = True

    @model_validator(mode="before")
    @classmethod
    def _from_switch(cls, value: Any) -> Any:
        return {"enabled": value} if isinstance(value, bool) else value


class Mask(Rule):
    mask: str | None = None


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


class Listed(Rule):
    builtin: bool = True
    words: tuple[str, ...] = ()
    files: Annotated[tuple[Path, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = ()


class Counted(Listed):
    min_words: int = Field(default=3, ge=1)


class SalesPitch(Counted):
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
    # These change a turn.
    markup: Rule = Rule()
    control_character: Rule = Rule()
    traditional: Rule = Rule()
    repost_chain: Rule = Rule()
    reply_prefix: Rule = Rule()
    email: Mask = Mask()
    link: Rule = Rule()
    identity_number: Mask = Mask()
    phone: Mask = Mask()
    mention: Rule = Rule()
    topic_tag: Rule = Rule()
    emoticon: Rule = Rule()
    repeat: Repeat = Repeat()
    whitespace: Rule = Rule()

    # These drop a turn and split its dialogue there, or drop a dialogue.
    too_short: TooShort = TooShort()
    too_long: TooLong = TooLong()
    no_chinese: NoChinese = NoChinese()
    stock_reply: Listed = Listed()
    blocklist: Listed = Listed()
    sales_pitch: SalesPitch = SalesPitch()
    fan_chatter: Counted = Counted()
    echo: Echo = Echo()
    too_few_turns: Rule = Rule()
    too_many_turns: TooManyTurns = TooManyTurns()

    # These look at the whole corpus.
    in_test: InTest = InTest()
    duplicate: Rule = Rule()
    advert: Advert = Advert()
    generic_reply: GenericReply = GenericReply()
    # Off unless asked for, because a good reply can share nothing with its context, or use words seen nowhere else.
    relevance: Relevance = Relevance(enabled=False)
    fluency: Fluency = Fluency(enabled=False)
    replies_per_context: RepliesPerContext = RepliesPerContext()
    near_duplicate: NearDuplicate = NearDuplicate()

    @property
    def needs_ngram_counts(self) -> bool:
        return self.fluency.enabled or (self.relevance.enabled and not self.relevance.encoder)

    def word_files(self) -> list[Path]:
        return [path for _, rule in self if isinstance(rule, Listed) and rule.enabled for path in rule.files]


def load_rules(choice: str) -> Rules:
    """`default`, `none`, or a YAML file that changes either of them."""
    path = Path(choice)
    if choice in ("default", "none"):
        values: dict[str, Any] = {"base": choice}
    elif path.is_file():
        values = read_yaml(path)
    else:
        raise ConfigError(f"--rules {choice}: no such file. Give default, none or a YAML file.")
    base = values.pop("base", "default")
    if base not in ("default", "none"):
        raise ConfigError(f"{choice}: base is {base!r}. Use default or none.")
    rules = Rules.parse((dict.fromkeys(Rules.model_fields, False) if base == "none" else {}) | values, choice)
    # Word lists are found beside the rules file, wherever the command runs.
    located = {
        name: rule.model_copy(
            update={"files": tuple((path.parent / file.expanduser()).absolute() for file in rule.files)}
        )
        for name, rule in rules
        if isinstance(rule, Listed)
    }
    return rules.model_copy(update=located)
