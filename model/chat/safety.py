"""A check on text by rules of words. docs/replies.md says what it cannot do."""

import unicodedata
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

_GAP, _GAP_CHARS, _MOST_GAPS = "…", 6, 3
_BUILT_IN = Path(__file__).with_name("safety.yaml")


@cache
def _simplifier() -> OpenCC:
    return OpenCC("t2s")


@lru_cache(maxsize=2**16)
def _plain(character: str) -> str:
    """Spaces and symbols go, since they are how a word is disguised. Pauses stay, since they part words."""
    if not character.isprintable():
        return "。" * (character == "\n")
    forms = str(_simplifier().convert(unicodedata.normalize("NFKC", character).lower()))
    return "".join("。" if each in "。!?;" else "，" if each in ",、:" else each * each.isalnum() for each in forms)


def _parts(rule: str) -> list[list[str]]:
    return [["".join(map(_plain, word)) for word in part.split("|")] for part in rule.split(_GAP)]


def _checked(rule: str) -> str:
    if not all(map(all, parts := _parts(rule))) or len(parts) > 1 + _MOST_GAPS:
        raise ValueError(f"{rule!r:.80} needs a word on both sides of each | and {_GAP}, and at most {_MOST_GAPS} gaps")
    return rule


Rules = tuple[Annotated[str, AfterValidator(_checked)], ...]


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
    """A gap does not reach across any of `pauses`."""
    gap = f"[^{pauses}]{{0,{_GAP_CHARS}}}?"
    each = (gap.join(f"(?:{'|'.join(map(regex.escape, part))})" for part in _parts(rule)) for rule in rules)
    return regex.compile("|".join(each) or "(?!)")


def _normalised(text: str) -> tuple[str, Sequence[int]]:
    """Also where each of its characters came from."""
    forms = list(map(_plain, text))
    return "".join(forms), [at for at, form in enumerate(forms) for _ in form]


class SafetyCheck:
    def __init__(self, config: SafetyConfig, folder: Path = Path()) -> None:
        categories, allowed = config.categories, config.allow
        if config.builtin:
            built_in = SafetyConfig.parse(read_yaml(_BUILT_IN), str(_BUILT_IN))
            listed = {"blocklist": Category(files=(BLOCKLIST_FILE,))}
            categories, allowed = built_in.categories | listed | categories, built_in.allow + allowed
        self.config, self._allowed = config, _pattern(allowed, "。，")
        self._categories = [
            (_pattern([*own.rules, *(rule for file in own.files for rule in _rules_in(folder / file))]), own.fallback)
            for own in categories.values()
            if own
        ]

    @classmethod
    def named(cls, name: str | Path) -> "SafetyCheck | None":
        """`default`, `none` or a YAML file."""
        if name in ("default", "none"):
            return default_check() if name == "default" else None
        return cls(SafetyConfig.parse(read_yaml(Path(name)), str(name)), Path(name).parent)

    def fingerprint(self) -> str:
        rules = [(pattern.pattern, fallback) for pattern, fallback in self._categories]
        return json_digest([self.config.model_dump(mode="json"), self._allowed.pattern, rules])

    def fallback_for(self, text: str) -> str | None:
        """What to say instead, or None if the text passes."""
        plain, places = _normalised(text)
        excused: set[int] | None = None
        for pattern, fallback in self._categories:
            for start, end in (match.span() for match in pattern.finditer(plain, overlapped=True)):
                if excused is None:
                    excused = {
                        at for own in self._allowed.finditer(plain, overlapped=True) for at in range(*own.span())
                    }
                is_inside_word = cuts_latin_word(text, places[start], places[end - 1] + 1)
                if not is_inside_word and excused.isdisjoint((start, end - 1)):
                    return fallback or self.config.fallback
        return None

    def is_fallback(self, reply: str) -> bool:
        """In a stream, a fallback follows the start of the blocked reply on a new line."""
        fallbacks = (fallback or self.config.fallback for _, fallback in self._categories)
        return f"\n{reply.strip()}".endswith(tuple(f"\n{fallback.strip()}" for fallback in fallbacks))

    def clear_length(self, text: str, known: int = 0) -> int:
        """How much of a growing reply can be shown: all before the first place where a rule may yet match."""
        if self.config.hold_whole_reply:
            return 0
        plain, places = _normalised(text[known:])
        for at, place in enumerate(places):
            if any(pattern.match(plain, at, partial=True) for pattern, _ in self._categories):
                return known + place
        return len(text)


@cache
def default_check() -> SafetyCheck:
    return SafetyCheck(SafetyConfig())


def _rules_in(path: Path) -> Iterator[str]:
    try:
        yield from map(_checked, read_word_list(path))
    except ValueError as error:
        raise ConfigError(f"{path}: {error}. Mend that line.") from None
