"""When two texts count as the same, or as nearly so."""

import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import pairwise

_NOT_WORD = re.compile(r"[\W_]+")
_REPEAT_OVERLAP = 0.8


def skeleton(text: str) -> str:
    """Letters and digits in lower case: what must be equal for two texts to count as the same."""
    return _NOT_WORD.sub("", text).lower() or "".join(text.split())


def repeats_any(text: str, earlier: Iterable[str]) -> bool:
    """Whether its bigrams, without punctuation, overlap those of an earlier text by 80% (Dice's measure)."""
    own = _bigrams(text)
    return any(2 * len(own & other) >= _REPEAT_OVERLAP * (len(own) + len(other)) for other in map(_bigrams, earlier))


@lru_cache(maxsize=4096)
def _bigrams(text: str) -> frozenset[tuple[str, str]]:
    return frozenset(pairwise(f"^{skeleton(text)}$"))
