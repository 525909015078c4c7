"""Allocates the slots of the KV cache, one for each token, and remembers which prefix each of them holds."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

_Key = tuple[int | str, int]


class PrefixCache:
    """A slot is looked up by the previous slot and its token, so sequences with a common prefix share slots.

    A first token is looked up by its `scope` instead, so two scopes share nothing. A released slot keeps its token
    until it is evicted to make room.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free, self._ref_counts = list(reversed(range(capacity))), [0] * capacity
        self._slot_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}
        # Least recently used first. A sequence is released from its end, so a prefix is evicted after what follows it.
        self._evictable: OrderedDict[int, None] = OrderedDict()

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def acquire_prefix(self, tokens: Iterable[int], scope: str = "") -> list[int]:
        """The slots of the longest cached prefix of `tokens`."""
        slots = list[int]()
        for token in tokens:
            if (slot := self._slot_of.get((slots[-1] if slots else scope, token))) is None:
                break
            slots.append(self._acquire(slot))
        return slots

    def extend(
        self, prefix: Sequence[int], tokens: Iterable[int], computed_in: Sequence[int] = (), scope: str = ""
    ) -> list[int]:
        """Acquire slots for the tokens that follow the slots `prefix`, and let other requests find them.

        `computed_in` names slots that already hold these tokens. Without it, the next step must compute them.
        """
        slots, start = list[int](), prefix[-1] if prefix else scope
        for index, token in enumerate(tokens):
            key = (slots[-1] if slots else start, token)
            if key in self._slot_of:
                slot = self._acquire(self._slot_of[key])
            else:
                slot = self._acquire(computed_in[index]) if computed_in else self.allocate()
                self._slot_of[key], self._key_of[slot] = slot, key
            slots.append(slot)
        return slots

    def allocate(self) -> int:
        """A slot that other requests cannot find. If none is free, the least recently used is evicted."""
        if self._free:
            return self._acquire(self._free.pop())
        slot, _ = self._evictable.popitem(last=False)
        del self._slot_of[self._key_of.pop(slot)]
        return self._acquire(slot)

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._ref_counts[slot] -= 1
            if self._ref_counts[slot]:
                continue
            if slot in self._key_of:
                self._evictable[slot] = None
            else:
                self._free.append(slot)

    def _acquire(self, slot: int) -> int:
        self._ref_counts[slot] += 1
        self._evictable.pop(slot, None)
        return slot
