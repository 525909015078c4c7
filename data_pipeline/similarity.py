"""Decide whether two texts are the same, or nearly the same."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

_NOT_WORD = re.compile(r"[\W_]+")
_REPEAT_OVERLAP = 0.8


def match_key(text: str) -> str:
    """The text's letters and digits, in lower case. Two texts count as the same if their keys are equal.

    A text made only of punctuation or emoji keeps those, so that such texts do not all match each other.
    """
    return _NOT_WORD.sub("", text).lower() or "".join(text.split())


def repeats_any(text: str, earlier: Iterable[str]) -> bool:
    """Whether the text shares at least 80% of its character bigrams (Dice coefficient) with an earlier text."""
    bigrams = _bigrams(text)
    return any(
        2 * len(bigrams & other) >= _REPEAT_OVERLAP * (len(bigrams) + len(other)) for other in map(_bigrams, earlier)
    )


@lru_cache(maxsize=4096)
def _bigrams(text: str) -> frozenset[tuple[str, str]]:
    return frozenset(pairwise(f"^{match_key(text)}$"))
