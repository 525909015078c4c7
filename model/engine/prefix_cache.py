"""Which slot of the cache holds which token. A slot that no one uses keeps its token until the room is needed."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

_Key = tuple[int | str, int]


class PrefixCache:
    """A token is known by the slot before it, so equal beginnings share their slots.

    A first token is known by its `scope`, so nothing is shared between two scopes.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._free, self._users = list(reversed(range(capacity))), [0] * capacity
        self._slot_of: dict[_Key, int] = {}
        self._key_of: dict[int, _Key] = {}
        # Oldest first. A path is released from its end, so a slot is never evicted before those that follow it.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def spare(self) -> int:
        return len(self._free) + len(self._idle)

    def claim(self, tokens: Iterable[int], scope: str = "") -> list[int]:
        """The slots of the longest known beginning."""
        slots = list[int]()
        for token in tokens:
            if (slot := self._slot_of.get((slots[-1] if slots else scope, token))) is None:
                break
            slots.append(self._use(slot))
        return slots

    def extend(
        self, path: Sequence[int], tokens: Iterable[int], computed_in: Sequence[int] = (), scope: str = ""
    ) -> list[int]:
        """Claim slots for tokens that follow a claimed path. Unless they are computed, the next step must do so."""
        slots, start = list[int](), path[-1] if path else scope
        for index, token in enumerate(tokens):
            key = (slots[-1] if slots else start, token)
            if key in self._slot_of:
                slot = self._use(self._slot_of[key])
            else:
                slot = self._use(computed_in[index]) if computed_in else self.take()
                self._slot_of[key], self._key_of[slot] = slot, key
            slots.append(slot)
        return slots

    def take(self) -> int:
        """A slot that no one else can find."""
        if self._free:
            return self._use(self._free.pop())
        slot, _ = self._idle.popitem(last=False)
        del self._slot_of[self._key_of.pop(slot)]
        return self._use(slot)

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._users[slot] -= 1
            if self._users[slot]:
                continue
            if slot in self._key_of:
                self._idle[slot] = None
            else:
                self._free.append(slot)

    def _use(self, slot: int) -> int:
        self._users[slot] += 1
        self._idle.pop(slot, None)
        return slot
