"""Published corpora put spaces between characters or words. Detect that, and undo it."""

import re
from collections.abc import Iterable
from enum import StrEnum

HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_HAN_RUN = re.compile(f"[{HAN}]+")
_SPACED_HAN = re.compile(f"(?<=[{HAN}]) (?=[{HAN}，。？！])")
_GLUED_PUNCTUATION = re.compile(f"[{HAN}][，。？！]")
_LATIN = "0-9A-Za-z\u00c0-\u024f\u0400-\u04ff\uac00-\ud7af"
_LATIN_PAIR = re.compile(f"[{_LATIN}] +[{_LATIN}]")
_LONG_LATIN_WORD = re.compile(f"[{_LATIN}]{{2}}")
# Spaces between two Latin words were there before the corpus was segmented.
_WORD_GAP = re.compile(f"(?<=[{_LATIN}]) +(?=[{_LATIN}])")
# In a corpus spaced per character, `2 0 1 8` was one word but `Lion King` was two.
_GAP_BESIDE_LONG_WORD = re.compile(
    f"(?<=[{_LATIN}]{{2}}) +(?=[{_LATIN}])|(?<=[{_LATIN}]) +(?=[{_LATIN}]{{2}})",
)


class Spacing(StrEnum):
    NONE = "none"
    WORD = "word"
    CHARACTER = "character"


def detect_spacing(texts: Iterable[str]) -> Spacing:
    """People also type spaces in place of commas. Unlike a word segmenter, they leave long runs of characters."""
    sample = "\n".join(texts)
    run_lengths = [len(run) for run in _HAN_RUN.findall(sample)]
    characters = sum(run_lengths)
    gaps = len(_SPACED_HAN.findall(sample))
    if not gaps or len(_GLUED_PUNCTUATION.findall(sample)) > 0.1 * gaps:
        return Spacing.NONE
    if run_lengths.count(1) >= 0.95 * characters:
        return Spacing.CHARACTER
    in_long_runs = sum(length for length in run_lengths if length > 4)
    if gaps >= 0.2 * characters and in_long_runs <= 0.1 * characters and characters <= 2.3 * len(run_lengths):
        return Spacing.WORD
    return Spacing.NONE


def undo_spacing(text: str, spacing: Spacing) -> str:
    if spacing is Spacing.NONE:
        return text
    if spacing is Spacing.WORD:
        gap = _WORD_GAP if _LATIN_PAIR.search(text) else None
    else:
        gap = _GAP_BESIDE_LONG_WORD if _LONG_LATIN_WORD.search(text) else None
    if gap is None:
        return text.replace(" ", "")
    return " ".join(part.replace(" ", "") for part in gap.split(text))
