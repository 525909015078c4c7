"""A partly generated sequence, and the blocking of repeated n-grams in it."""

import re
from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass

from pangu_dialogue.model.engine.inputs import GenerationRequest

# Matches a text that ends inside a literal: a number, a link, an address, or a Latin word amid Chinese.
_ENDS_IN_LITERAL = re.compile(r"([0-9@/]|[^\x00-\x7f] ?[!-~])[!-~]*\Z")
# Enough for 10000000 or a link that is given twice, and few enough to end a loop of digits.
_MAX_LITERAL_REPEATS = 3
_TURN_SEPARATOR = "\0"


@dataclass(eq=False, slots=True)
class Hypothesis:
    """A node in the tree of beams: its parent's sequence and one more token."""

    parent: "Hypothesis | None" = None
    # One character for each token id, so that n-grams of tokens can be found with `str.find`.
    tokens: str = ""
    text: str = ""
    # The first bytes of a character whose other bytes are still to come.
    pending_bytes: bytes = b""
    has_invalid_bytes: bool = False
    # True after the end token or a stop string.
    has_ended: bool = False
    # The sum over all tokens, after temperature and penalties.
    score: float = 0.0
    # These three describe the last token.
    logprob: float = 0.0
    alternatives: Sequence[tuple[int, float]] = ()
    slot: int = -1

    @property
    def token(self) -> int:
        return ord(self.tokens[-1])

    def followed_by(self, token: int, token_bytes: bytes) -> "Hypothesis":
        """Bytes that are not valid UTF-8 are left out of the text."""
        data = self.pending_bytes + token_bytes
        text, used = utf_8_decode(data, "replace", False)
        valid = text.replace("\ufffd", "")
        return Hypothesis(self, self.tokens + chr(token), self.text + valid, data[used:], len(valid) < len(text))

    def path(self) -> list["Hypothesis"]:
        """The nodes from the first token to this one."""
        steps, step = [], self
        while step.parent:
            steps.append(step)
            step = step.parent
        return steps[::-1]


class NgramBlocker:
    """Forbids a token that would repeat an n-gram of tokens or of characters."""

    def __init__(self, request: GenerationRequest, size: int) -> None:
        params = request.params
        self._size, self._spares_literals = size, params.no_repeat_spares_literals
        self._counts_tokens, covers_context = params.no_repeat_unit == "tokens", params.no_repeat_scope == "context"
        # What comes before the output, in the form of a hypothesis's `tokens` or `text`.
        if self._counts_tokens:
            self._context = "".join(map(chr, request.prompt_ids if covers_context else request.reply_prefix_ids))
        else:
            turns = request.context_turns if covers_context else ()
            self._context = _TURN_SEPARATOR.join([*turns, request.reply_prefix])

    def allows(self, parent: Hypothesis, child: Hypothesis) -> bool:
        # When the likeliest token is blocked, the next one must not break a character or leave the reply empty.
        if child.has_invalid_bytes or (child.has_ended and (parent.pending_bytes or not parent.text)):
            return False
        old, new = (parent.tokens, child.tokens) if self._counts_tokens else (parent.text, child.text)
        whole = self._context + new
        ends = range(max(self._size, len(self._context) + len(old) + 1), len(whole) + 1)
        if all(whole.find(whole[end - self._size : end], 0, end - 1) < 0 for end in ends):
            return True
        # Blocking a token in or right after a number would turn it into a different number.
        if not (self._spares_literals and any(_ENDS_IN_LITERAL.search(step.text[-200:]) for step in (child, parent))):
            return False
        return new.count(whole[-self._size :]) <= _MAX_LITERAL_REPEATS
