"""The interface of a safety check, and the built-in one, which matches keywords. docs/replies.md gives its limits."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Annotated

import regex
from opencc import OpenCC
from pydantic import AfterValidator, Field

from pangu_dialogue.data_pipeline.words import BLOCKLIST_FILE, cuts_latin_word, read_word_list
from pangu_dialogue.errors import ConfigError
from pangu_dialogue.folders import json_digest
from pangu_dialogue.settings import Settings, read_yaml

_GAP, _GAP_CHARS, _MAX_GAPS = "…", 6, 3
_BUILT_IN = Path(__file__).with_name("safety.yaml")


class SafetyCheck(ABC):
    """Decides which texts are blocked. A subclass needs only `fallback_for`, `fallbacks` and `fingerprint`."""

    checks_input = checks_replies = True

    @abstractmethod
    def fallback_for(self, text: str) -> str | None:
        """The fixed reply to give if the text is blocked, or None if it passes."""

    @abstractmethod
    def fallbacks(self) -> Iterable[str]:
        """Every reply that `fallback_for` can give."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Changes whenever the check's decisions may change. Evaluations record it."""

    def safe_prefix_length(self, text: str, known: int = 0) -> int:
        """How much of an unfinished reply a stream may show. `known` is the answer for its previous, shorter text.

        By default nothing is shown until the whole reply has passed.
        """
        return 0

    def is_fallback(self, reply: str) -> bool:
        """Also true of a streamed reply, in which the fallback follows the blocked reply's start on a new line."""
        return f"\n{reply.strip()}".endswith(tuple(f"\n{fallback.strip()}" for fallback in self.fallbacks()))


@cache
def _simplifier() -> OpenCC:
    return OpenCC("t2s")


@lru_cache(maxsize=2**16)
def _normalize_character(character: str) -> str:
    """Drops spaces and symbols, which can disguise a word. Punctuation separates words, so it stays as 。 or ，."""
    if not character.isprintable():
        return "。" * (character == "\n")
    forms = str(_simplifier().convert(unicodedata.normalize("NFKC", character).lower()))
    return "".join("。" if char in "。!?;" else "，" if char in ",、:" else char * char.isalnum() for char in forms)


def _parts(rule: str) -> list[list[str]]:
    return [["".join(map(_normalize_character, word)) for word in part.split("|")] for part in rule.split(_GAP)]


def _valid_rule(rule: str) -> str:
    if not all(map(all, parts := _parts(rule))) or len(parts) > 1 + _MAX_GAPS:
        raise ValueError(f"{rule!r:.80} needs a word on both sides of each | and {_GAP}, and at most {_MAX_GAPS} gaps")
    return rule


Rules = tuple[Annotated[str, AfterValidator(_valid_rule)], ...]


class Category(Settings):
    rules: Rules = ()
    files: tuple[Path, ...] = ()
    fallback: str | None = Field(default=None, min_length=1)


class SafetyConfig(Settings):
    builtin: bool = True
    check_input: bool = True
    check_replies: bool = True
    hold_whole_reply: bool = False
    fallback: str = Field(default="这个话题我不方便聊，我们说点别的吧。", min_length=1)
    allow: Rules = ()
    categories: dict[str, Category | None] = Field(default_factory=dict)


def _pattern(rules: Iterable[str], pauses: str = "。") -> "regex.Pattern[str]":
    """One pattern for all rules. A gap in a rule does not reach across any character of `pauses`."""
    gap = f"[^{pauses}]{{0,{_GAP_CHARS}}}?"
    patterns = (gap.join(f"(?:{'|'.join(map(regex.escape, part))})" for part in _parts(rule)) for rule in rules)
    return regex.compile("|".join(patterns) or "(?!)")


def _normalize(text: str) -> tuple[str, Sequence[int]]:
    """The normalized text, and for each of its characters the position in `text` that it came from."""
    forms = list(map(_normalize_character, text))
    return "".join(forms), [at for at, form in enumerate(forms) for _ in form]


class KeywordCheck(SafetyCheck):
    """Blocks text that matches a rule of any category, unless the match begins or ends inside an allowed phrase."""

    def __init__(self, config: SafetyConfig, folder: Path = Path()) -> None:
        categories, allowed = config.categories, config.allow
        if config.builtin:
            built_in = SafetyConfig.parse(read_yaml(_BUILT_IN), str(_BUILT_IN))
            listed = {"blocklist": Category(files=(BLOCKLIST_FILE,))}
            categories, allowed = built_in.categories | listed | categories, built_in.allow + allowed
        self.config, self._allowed = config, _pattern(allowed, "。，")
        self.checks_input, self.checks_replies = config.check_input, config.check_replies
        self._categories = [
            (_pattern(_rules_of(category, folder)), category.fallback) for category in categories.values() if category
        ]

    def fingerprint(self) -> str:
        rules = [(pattern.pattern, fallback) for pattern, fallback in self._categories]
        return json_digest([self.config.model_dump(mode="json"), self._allowed.pattern, rules])

    def fallbacks(self) -> Iterable[str]:
        return (fallback or self.config.fallback for _, fallback in self._categories)

    def fallback_for(self, text: str) -> str | None:
        normalized, positions = _normalize(text)
        allowed: set[int] | None = None
        for pattern, fallback in self._categories:
            for start, end in (match.span() for match in pattern.finditer(normalized, overlapped=True)):
                if allowed is None:
                    phrases = self._allowed.finditer(normalized, overlapped=True)
                    allowed = {at for phrase in phrases for at in range(*phrase.span())}
                is_inside_word = cuts_latin_word(text, positions[start], positions[end - 1] + 1)
                if not is_inside_word and allowed.isdisjoint((start, end - 1)):
                    return fallback or self.config.fallback
        return None

    def safe_prefix_length(self, text: str, known: int = 0) -> int:
        """All before the first position at which a rule matches, or could match once more text has come."""
        if self.config.hold_whole_reply:
            return 0
        normalized, positions = _normalize(text[known:])
        for at, position in enumerate(positions):
            if any(pattern.match(normalized, at, partial=True) for pattern, _ in self._categories):
                return known + position
        return len(text)


@cache
def default_check() -> KeywordCheck:
    return KeywordCheck(SafetyConfig())


def load_safety_check(name: str | Path) -> SafetyCheck | None:
    """`name` is `default`, `none` or a YAML file."""
    if name in ("default", "none"):
        return default_check() if name == "default" else None
    return KeywordCheck(SafetyConfig.parse(read_yaml(Path(name)), str(name)), Path(name).parent)


def _rules_of(category: Category, folder: Path) -> list[str]:
    return [*category.rules, *(rule for file in category.files for rule in _rules_in(folder / file))]


def _rules_in(path: Path) -> Iterator[str]:
    try:
        yield from map(_valid_rule, read_word_list(path))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}. Mend that line.") from None
