"""Decides which requests may share cached tokens.

A cache hit shows in `cached_tokens` and in the timing, so a shared cache would let one caller test guesses at another's
text. Requests with the same secret salt share a scope. Without a salt, a request inherits the scope of the conversation
that it continues. That proves little, since callers may share an address and a reply may be predictable, so each
conversation can be tried only once.
"""

import hashlib
import json
import threading
import uuid
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from pangu_dialogue.data_pipeline.conversation import Conversation

_MAX_CONVERSATIONS = 2**16


class Caller(NamedTuple):
    """`names` are the client's address and its self-chosen ids. Others can copy them, so they alone grant nothing."""

    names: Sequence[object] = ()
    salt: str | None = None


class CacheScopes:
    """Passes the scope of a finished reply to the one request that continues it. Any thread may call it."""

    def __init__(self) -> None:
        # The key is the messages' lengths, not their text, so that a wrong guess also uses the entry up.
        # A new entry replaces one with the same key, so no one can store many guesses and see which the owner hits.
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
        """Keep the scope for the request that will follow `context` and `reply`."""
        if caller.salt:
            return
        lengths, text = _digests(caller, context.system, [*context.turns, reply])
        with self._lock:
            self._by_lengths[lengths] = text, scope
            self._by_lengths.move_to_end(lengths)
            if len(self._by_lengths) > _MAX_CONVERSATIONS:
                self._by_lengths.popitem(last=False)


def _digests(caller: Caller, system: str | None, turns: Sequence[str]) -> tuple[bytes, bytes]:
    """Hashes of the messages' lengths and of their text. They are stripped first, as clients often do with a reply."""
    texts = [text.strip() for text in (system or "", *turns)]
    return _digest([caller.names, list(map(len, texts))]), _digest(texts)


def _digest(value: object) -> bytes:
    return hashlib.sha256(json.dumps(value).encode()).digest()
