"""The list of normalizers, and the loop that applies them to a text.

To add a normalizer, write a function from text to text in text.py, list it in `enabled_normalizers`, and give `Rules`
a field of the same name.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from pangu_dialogue.data_pipeline.cleaning.arrays.batch import Batch, Flags
from pangu_dialogue.data_pipeline.cleaning.counts import RuleCounts
from pangu_dialogue.data_pipeline.cleaning.normalizers import masking, text
from pangu_dialogue.data_pipeline.cleaning.normalizers.masking import Transform
from pangu_dialogue.data_pipeline.cleaning.rules import Rules

_ANY_CHARACTER = r"\s\S"
# One change can expose more noise: &lt;br&gt; becomes <br>. So the normalizers run again until the text is stable.
# A text that still changes after this many rounds is treated as pure noise and emptied.
_MAX_ROUNDS = 8


class Normalizer(NamedTuple):
    name: str
    apply: Transform
    # A regular-expression character class. For speed, `apply` is skipped on a text with none of these characters.
    trigger_chars: str = _ANY_CHARACTER
    # Whether it also applies to plain text, system prompts and facts, besides the turns of a dialogue.
    for_prose: bool = True
    # Marks the turns of a batch that `apply` might change. Useful if most turns contain a trigger character.
    prefilter: Callable[[Batch], Flags] | None = None


def enabled_normalizers(rules: Rules) -> list[Normalizer]:
    """The normalizers that `rules` switches on, in the order in which they run."""
    traditional_chars, simplify = text.simplifier() if rules.traditional.enabled else ("", str)
    may_repeat = partial(text.may_repeat, max_times=rules.repeat.max_times)
    normalizers = [
        Normalizer("markup", text.remove_markup, "<&"),
        Normalizer("line_break", text.restore_line_breaks, "<"),
        Normalizer("control_character", text.remove_control_characters, masking.INVISIBLE + "\u200c\u200d"),
        Normalizer("traditional", simplify, traditional_chars),
        Normalizer("repost_chain", text.remove_repost_chain, "@＠", for_prose=False),
        Normalizer("reply_prefix", text.remove_reply_prefix, "@＠", for_prose=False),
        Normalizer("link", text.remove_links, "/_wWkK"),
        *enabled_maskers(rules),
        Normalizer("mention", text.remove_mentions, "@＠", for_prose=False),
        Normalizer("topic_tag", text.remove_topic_tags, "#＃", for_prose=False),
        Normalizer("emoticon", text.remove_emoticons, r"\[", for_prose=False),
        Normalizer("whitespace", text.collapse_whitespace, r"\s"),
        Normalizer("trim", text.trim, r"\s"),
        Normalizer("repeat", text.repeat_collapser(rules.repeat), prefilter=may_repeat),
    ]
    return [normalizer for normalizer in normalizers if getattr(rules, normalizer.name).enabled]


def enabled_maskers(rules: Rules) -> list[Normalizer]:
    """The normalizers that mask personal data. Only these also apply to ids and speakers' names."""
    maskers = [
        *([Normalizer("patterns", masking.pattern_masker(rules.patterns))] if rules.patterns.masks else []),
        Normalizer("email", masking.email_masker(rules.email), "@＠"),
        Normalizer(
            "identity_number", masking.identity_masker(rules.identity_number), r"\d", prefilter=_has_many_digits
        ),
        Normalizer("phone", masking.phone_masker(rules.phone), r"\d", prefilter=_has_many_digits),
    ]
    return [masker for masker in maskers if getattr(rules, masker.name).enabled]


def _has_many_digits(batch: Batch) -> Flags:
    return batch.count_by_turn(batch.matching(r"\d")) >= masking.MIN_DIGITS


class NormalizerChain:
    """Applies normalizers in order until the text stops changing, and counts the ones that changed it."""

    def __init__(self, normalizers: Sequence[Normalizer]) -> None:
        self._steps = [(step.name, re.compile(f"[{step.trigger_chars}]").search, step.apply) for step in normalizers]

    def __call__(self, original: str, location: str, counts: RuleCounts) -> str:
        current, applied = original, {}
        for _ in range(_MAX_ROUNDS):
            before_round = current
            for name, is_triggered, apply in self._steps:
                if is_triggered(current) and (changed := apply(current)) != current:
                    current, applied[name] = changed, True
            if current == before_round:
                break
        else:
            current = ""
        for name in applied:
            counts.add_change(name, location, original, current)
        return current
