"""Which requests may share cached tokens. A hit shows in `cached_tokens` and in the timing, so it confirms a guess.

Callers may share a key and an address, and a reply may be predictable. So nothing but a secret salt proves who a
caller is, and without one the number of guesses has to be limited.
"""

import hashlib
import json
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation

_MOST_CONVERSATIONS = 2**16


class Caller(NamedTuple):
    """`names` are its address and what it calls itself. Others can have the same, so they never grant a hit alone."""

    names: Sequence[object] = ()
    salt: str | None = None


class CacheScopes:
    """Hands the scope of a finished reply on to the request that goes on from it, once. Any thread may call it."""

    def __init__(self) -> None:
        # By the messages' lengths and not by their text, so that a wrong guess uses the entry up too.
        # A new entry replaces one of the same lengths, so that guesses cannot be stored for the owner to hit.
        self._by_lengths: OrderedDict[bytes, tuple[bytes, str]] = OrderedDict()
        self._lock = threading.Lock()

    def take(self, caller: Caller, context: Conversation) -> str:
        """The scope for a reply to `context`, which holds the turns that are in the prompt."""
        if caller.salt:
            return f"salt:{caller.salt}"
        lengths, text = _digests(caller, context.system, context.turns[:-1])
        with self._lock:
            known_text, scope = self._by_lengths.pop(lengths, (None, ""))
        return scope if text == known_text else uuid.uuid4().hex

    def offer(self, caller: Caller, context: Conversation, reply: str, scope: str) -> None:
        if caller.salt:
            return
        lengths, text = _digests(caller, context.system, [*context.turns, reply])
        with self._lock:
            self._by_lengths[lengths] = text, scope
            self._by_lengths.move_to_end(lengths)
            if len(self._by_lengths) > _MOST_CONVERSATIONS:
                self._by_lengths.popitem(last=False)


def _digests(caller: Caller, system: str | None, turns: Sequence[str]) -> tuple[bytes, bytes]:
    """Of the messages' lengths and of their text. Clients often strip a reply before they send it back."""
    texts = [text.strip() for text in (system or "", *turns)]
    return _digest([caller.names, list(map(len, texts))]), _digest(texts)


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()
