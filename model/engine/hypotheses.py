"""A reply in the making, and the rule against repeating itself."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass

# The end of a text that is in a number, a link or an address, or in a Latin word amid Chinese.
_IN_LITERAL = re.compile(r"([0-9@/]|[^\x00-\x7f] ?[!-~])[!-~]*\Z")
# Enough for 10000000 or a link that is given twice, and few enough to end a loop of digits.
_MOST_LITERAL_REPEATS = 3


@dataclass(eq=False, slots=True)
class Hypothesis:
    """`tokens` has one character for each token id, so that n-grams of tokens are found as fast as those of text.

    `unfinished` is the start of a character whose other bytes are still to come. `slot` is its last token's.
    """

    parent: "Hypothesis | None" = None
    tokens: str = ""
    text: str = ""
    unfinished: bytes = b""
    is_broken: bool = False
    has_ended: bool = False
    score: float = 0.0
    log_probability: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()
    slot: int = -1

    @property
    def token(self) -> int:
        return ord(self.tokens[-1])

    def followed_by(self, token: int, spelling: bytes) -> "Hypothesis":
        """Bytes that make no character are left out of the text."""
        data = self.unfinished + spelling
        text, used = utf_8_decode(data, "replace", False)
        whole = text.replace("\ufffd", "")
        return Hypothesis(self, self.tokens + chr(token), self.text + whole, data[used:], len(whole) < len(text))

    def path(self) -> list["Hypothesis"]:
        """Itself after each of its tokens."""
        steps, step = [], self
        while step.parent:
            steps.append(step)
            step = step.parent
        return steps[::-1]


class NoRepeat:
    def __init__(self, size: int, counts_tokens: bool, context: str, *, spares_literals: bool) -> None:
        self._size, self._counts_tokens, self._context = size, counts_tokens, context
        self._spares_literals = spares_literals

    def allows(self, before: Hypothesis, after: Hypothesis) -> bool:
        """With its first choice blocked, a reply must not fall to a broken character or to ending while empty."""
        if after.is_broken or (after.has_ended and (before.unfinished or not before.text)):
            return False
        old, new = (before.tokens, after.tokens) if self._counts_tokens else (before.text, after.text)
        said = self._context + new
        ends = range(max(self._size, len(self._context) + len(old) + 1), len(said) + 1)
        if all(said.find(said[end - self._size : end], 0, end - 1) < 0 for end in ends):
            return True
        # Any other token in or right after a number would make it another number.
        is_literal = self._spares_literals and any(_IN_LITERAL.search(each.text[-200:]) for each in (after, before))
        return is_literal and new.count(said[-self._size :]) <= _MOST_LITERAL_REPEATS
